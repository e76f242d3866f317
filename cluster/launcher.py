"""Chooses between the caller's process, an embedded Ray and a cluster, and runs the loop there."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import torch

from lockstep.cluster import placement, session
from lockstep.datasets import spreading
from lockstep.datasets.feed import Here
from lockstep.datasets.splits import Split
from lockstep.trainers.group import Group
from lockstep.trainers.loop import Loop
from lockstep.trainers.options import Options
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer


class Launcher:
    """Made before anything is written or started, so that it refuses early what this machine cannot do."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._address = placement.cluster_address()
        self._local = None if self._address else placement.on_this_machine(options)

    @contextmanager
    def preparing(self, trainer_class: type) -> Iterator[None]:
        """Within this, heavy functions of data run on the cluster if there is one. It is joined only for them."""
        with (
            ExitStack() as stack,
            spreading.using(_Cluster(self._address, trainer_class, stack) if self._address else None),
        ):
            yield

    def train(self, trainer: Trainer, splits: Mapping[str, Split], recorder: Recorder) -> str | None:
        """Returns what `Loop.run` did."""
        local, say = self._local, recorder.display.say
        if local and local.workers == 1:
            say(f"Training on {local}, in this process.")
            device = torch.device("cuda", torch.cuda.current_device()) if local.gpus else torch.device("cpu")
            supply = Here(splits, device)
            return Loop(trainer, self._options, splits, supply, Group(device), recorder).run(recorder.resume())

        with _ray_log(recorder.folder) as log:
            if local:
                say(f"Training on {local} with DDP, on an embedded Ray.")
                cpus = max(placement.cores(), local.workers)
                ray = session.embedded(cpus, torch.cuda.device_count() if local.gpus else 0, log)
            else:
                ray = session.joined(self._address or "auto", log)
            with ray:
                from lockstep.cluster import supervisor

                recorder.signals.install()  # ray.init sets its own handler for SIGTERM.
                if not local:
                    say(f"Training on {supervisor.fit_cluster(self._options)} with DDP, on the Ray cluster.")
                threads = max(1, placement.cores() // local.workers) if local else 1
                return supervisor.supervise(trainer, self._options, splits, recorder, threads, log)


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
def _ray_log(run: Folder) -> Iterator[session.Log]:
    """A file for each start, since an object store cannot append."""
    folder = run / "logs"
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
