"""Where a run's workers go. Decided without importing Ray, so that a run in the caller's process starts at once."""

from dataclasses import dataclass

import torch

from lockstep.datasets.errors import Refused
from lockstep.datasets.threads import cores
from lockstep.trainers.options import Options

# More workers than cores are of use for trying DDP on a small machine; many more only thrash.
WORKERS_PER_CORE = 2


@dataclass(frozen=True)
class Placement:
    """How many workers there are, and what each takes."""

    workers: int
    gpus: float
    """Of one worker. Zero on CPUs."""
    nodes: tuple[str, ...] = ()
    """The IDs of those that they may go on."""

    @property
    def resources(self) -> dict[str, float]:
        """Of one worker, as Ray counts them."""
        return {"GPU": self.gpus} if self.gpus else {"CPU": 1}

    def __str__(self) -> str:
        return f"{self.workers} {'GPU' if self.gpus else 'CPU'} worker{'s' * (self.workers > 1)}"


class Remote:
    """What any `Processes` on a cluster says of itself."""

    seconds_to_start = 1.0
    least_share = 0.1
    local = False


def on_this_machine(options: Options) -> Placement:
    """The placement where there is no cluster."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    limit = f"this machine has {cores()} CPU cores, each for {WORKERS_PER_CORE} workers at most"
    return place(options, cores() * WORKERS_PER_CORE, gpus, "this machine", limit)


def place(options: Options, cpus: float, gpus: float, where: str, cpu_limit: str | None = None) -> Placement:
    """As many workers as were asked for and fit, or an error that gives both numbers."""
    least, most = options.worker_range
    if options.device == "cuda" or (options.device == "auto" and gpus):
        room = int(gpus) * int(1 / options.gpu_share)
        if room < least:
            way_out = "Lower workers, share GPUs with gpu_share, or set" if gpus else "Set"
            raise Refused(
                f"workers={least} needs {least * options.gpu_share:g} GPU{'s' * (least > 1)}, "
                f"and {where} has {gpus:g}. {way_out} device=cpu."
            )
        return Placement(min(most, room), options.gpu_share)
    if cpus < least:
        raise Refused(f"workers={least} cannot be met: {cpu_limit or f'{where} has {cpus:g} CPUs'}. Lower workers.")
    return Placement(min(most, int(cpus)), 0)
