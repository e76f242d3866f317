"""Chooses between the caller's process, an embedded Ray and a cluster, and runs the loop there."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from lockstep.cluster import placement, session
from lockstep.datasets.source import Source, read_here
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

    def train(self, trainer: Trainer, sources: Mapping[str, Source], recorder: Recorder) -> str | None:
        """Returns what `Loop.run` did."""
        local, say = self._local, recorder.display.say
        if local and local.workers == 1:
            say(f"Training on {local}, in this process.")
            device = torch.device("cuda", torch.cuda.current_device()) if local.gpus else torch.device("cpu")
            data = {name: read_here(source) for name, source in sources.items()}
            return Loop(trainer, self._options, data, Group(device), recorder).run(recorder.resume())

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
                return supervisor.supervise(trainer, self._options, sources, recorder, threads, log)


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
