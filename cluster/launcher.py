"""Chooses between the caller's process, an embedded Ray and a cluster, and runs jobs there."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lockstep.cluster import address, placement, session, sources
from lockstep.datasets import spreading
from lockstep.datasets.feed import Here
from lockstep.datasets.splits import Split
from lockstep.trainers import hangups
from lockstep.trainers.group import Group
from lockstep.trainers.options import Options
from lockstep.trainers.storage import CannotWrite, Folder
from lockstep.trainers.tasks import Rank, Task
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.writer import Writer

if TYPE_CHECKING:
    from lockstep.cluster.groups import Groups
    from lockstep.cluster.nodes import Versions
    from lockstep.cluster.room import Room
    from lockstep.cluster.supervisor import Supervisor


class Launcher(ExitStack):
    """Made before anything is written or started, so that it refuses early what this machine cannot do.

    Ray and its workers start with the first job that needs them, and stay until this is closed.
    """

    def __init__(self, options: Options, versions: Versions | None = None) -> None:
        """`versions` is given if the cluster's nodes have been asked already."""
        super().__init__()
        self._options, self._versions = options, versions
        self._supervisor: Supervisor | None = None
        self._log: session.Log | None = None
        self._locate()
        hangups.outlive_ssh()
        sources.forget()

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
            where = f"{writer.method}, on {'an embedded Ray' if local else 'the Ray cluster'}"
            if local:
                say(f"{doing} on {local}{where}.")
            if not self._supervisor:
                self._supervisor = self._supervisors(self._start_ray(), 1)(None)
                self.callback(self._supervisor.close)
            if writer.signals:
                writer.signals.install()  # ray.init sets its own handler for SIGTERM.
            placed = (lambda _: None) if local else lambda placed: say(f"{doing} on {placed}{where}.")
            return self._supervisor.run(trainer, splits, task, writer, placed=placed)

    def groups(self, most: int, logs: Folder) -> Groups:
        """For a sweep that can keep up to `most` groups of workers busy."""
        self.enter_context(self._logging_to(logs))
        if local := self.local:
            fitting = torch.cuda.device_count() * int(1 / local.gpus) if local.gpus else placement.cores()
            most = max(1, min(most, fitting // local.workers))
        room = self._start_ray()
        from lockstep.cluster.groups import Groups

        return Groups(room, most, self._supervisors(room, most))

    def _locate(self) -> None:
        self._address = address.cluster_address()
        self.local = None if self._address else placement.on_this_machine(self._options)
        """The placement, where there is no cluster."""

    def _start_ray(self) -> Room:
        if local := self.local:
            gpus = torch.cuda.device_count() if local.gpus else 0
            self.enter_context(session.embedded(max(placement.cores(), local.workers), gpus, self._write_log))
        else:
            self.enter_context(session.joined(self._address or "auto", self._write_log))
        from lockstep.cluster.room import Room

        return self.enter_context(closing(Room(self._options, is_embedded=bool(local), versions=self._versions)))

    def _supervisors(self, room: Room, groups: int) -> Callable[[Callable[[], bool] | None], Supervisor]:
        from lockstep.cluster.supervisor import Supervisor

        threads = max(1, placement.cores() // self.local.workers // groups) if self.local else 1
        return partial(Supervisor, self._options, room, threads, self._write_log)

    def _write_log(self, line: str) -> None:
        if current := self._log:
            current(line)

    @contextmanager
    def _logging_to(self, folder: Folder | None) -> Iterator[None]:
        with ExitStack() as stack:
            self._log = stack.enter_context(_ray_log(folder)) if folder else None
            stack.callback(setattr, self, "_log", None)
            yield


class _Cluster(placement.Remote):
    """A `Processes` that joins the cluster when it is first needed."""

    at_home = None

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
        with writing, suppress(OSError, CannotWrite):
            stream.close()
