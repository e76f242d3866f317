"""Chooses between the caller's process, an embedded Ray and a cluster, and runs jobs there."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from lockstep.cluster import placement, session
from lockstep.datasets import spreading
from lockstep.datasets.feed import Here
from lockstep.datasets.splits import Split
from lockstep.trainers.group import Group
from lockstep.trainers.options import Options
from lockstep.trainers.storage import Folder
from lockstep.trainers.tasks import Rank, Task
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.writer import Writer

if TYPE_CHECKING:
    from lockstep.cluster.supervisor import Supervisor


class Launcher(ExitStack):
    """Made before anything is written or started, so that it refuses early what this machine cannot do.

    Ray and its workers start with the first job that needs them, and stay until this is closed.
    """

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._supervisor: Supervisor | None = None
        self._log: session.Log | None = None
        self._locate()

    @contextmanager
    def preparing(self, trainer_class: type) -> Iterator[None]:
        """Within this, heavy functions of data run on the cluster if there is one. It is joined only for them."""
        with (
            ExitStack() as stack,
            spreading.using(_Cluster(self._address, trainer_class, stack) if self._address else None),
        ):
            yield
        if not self._supervisor:
            self._locate()  # build_data may have started Ray.

    def run(
        self,
        doing: str,
        trainer: Trainer,
        splits: Mapping[str, Split],
        task: Callable[[], Task],
        writer: Writer,
        logs: Folder | None = None,
    ) -> Any:
        """What the task returns, or None if a stop was requested. `doing` begins the line that says where."""
        local, say = self.local, writer.display.say
        if local and local.workers == 1:
            say(f"{doing} on {local}, in this process.")
            device = torch.device("cuda", torch.cuda.current_device()) if local.gpus else torch.device("cpu")
            return task().run(Rank(copy.copy(trainer), splits, Here(splits, device), Group(device), writer))

        with self._logging_to(logs):
            ddp = " with DDP" * (doing == "Training")
            if local:
                say(f"{doing} on {local}{ddp}, on an embedded Ray.")
            supervisor = self._supervisor or self._start_ray()
            if writer.signals:
                writer.signals.install()  # ray.init sets its own handler for SIGTERM.
            if not local:
                say(f"{doing} on {supervisor.fit_cluster()}{ddp}, on the Ray cluster.")
            return supervisor.run(trainer, splits, task, writer)

    def groups(self, most: int, logs: Folder) -> tuple[placement.Placement, list["Supervisor"]]:
        """A supervisor for each group of workers that there is room for now, up to `most`. The caller closes them."""
        self.enter_context(self._logging_to(logs))
        if local := self.local:
            room = torch.cuda.device_count() * int(1 / local.gpus) if local.gpus else placement.cores()
            most = max(1, min(most, room // local.workers))
        first = self._start_ray(most)
        wanted = first.fit_cluster()
        room = most if local else first.room_for(wanted) // wanted.workers
        supervisors = [first, *(copy.copy(first) for _ in range(1, min(most, room)))]
        for supervisor in supervisors[:room]:
            supervisor.warm_up(wanted)
        return wanted, supervisors

    def _locate(self) -> None:
        self._address = placement.cluster_address()
        self.local = None if self._address else placement.on_this_machine(self._options)
        """The placement, where there is no cluster."""

    def _start_ray(self, groups: int = 1) -> "Supervisor":
        local, cores = self.local, placement.cores()

        def log(line: str) -> None:
            if current := self._log:
                current(line)

        if local:
            gpus = torch.cuda.device_count() if local.gpus else 0
            self.enter_context(session.embedded(max(cores, local.workers), gpus, log))
        else:
            self.enter_context(session.joined(self._address or "auto", log))
        from lockstep.cluster.supervisor import Supervisor

        self._supervisor = Supervisor(self._options, max(1, cores // local.workers // groups) if local else 1, log)
        self.callback(self._supervisor.close)
        return self._supervisor

    @contextmanager
    def _logging_to(self, folder: Folder | None) -> Iterator[None]:
        with ExitStack() as stack:
            self._log = stack.enter_context(_ray_log(folder)) if folder else None
            stack.callback(setattr, self, "_log", None)
            yield


class _Cluster:
    """A `Processes` that joins the cluster when it is first needed."""

    seconds_to_start = 1.0
    least_share = 0.1
    local = False

    def __init__(self, address: str, trainer_class: type, stack: ExitStack) -> None:
        self._address, self._trainer_class, self._stack = address, trainer_class, stack

    def start(self, function: spreading.Function) -> spreading.Crew | None:
        self._stack.enter_context(session.joined(self._address, lambda line: None))
        from lockstep.cluster.crews import Actors

        return Actors(self._trainer_class).start(function)


@contextmanager
def _ray_log(folder: Folder) -> Iterator[session.Log]:
    """A file for each start, since an object store cannot append."""
    writing = threading.Lock()
    stream = folder.stream(f"ray-{len(folder.entries()) + 1:03d}.log")

    def log(line: str) -> None:
        # A line that cannot be written is no reason to stop: the run's own writes report what is wrong.
        with writing, suppress(OSError, ValueError):
            stream.write(f"{line}\n".encode(errors="replace"))

    try:
        yield log
    finally:
        with writing, suppress(OSError):
            stream.close()
