"""Options: where and how a run is carried out, as opposed to what it learns."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from lockstep.trainers.durations import WallTime, Work, WorkOrWallTime
from lockstep.trainers.fields import fields_of, resolve
from lockstep.trainers.pointers import OptionalPointer


def _ends(value: Any, what: str) -> tuple[int, int]:
    ends = value.split("..") if isinstance(value, str) else value if isinstance(value, tuple | list) else [value]
    if len(ends) not in (1, 2) or not all(str(end).isdecimal() for end in ends):
        raise ValueError(f"give {what}, or a range such as 1..4")
    if int(ends[0]) > int(ends[-1]):
        raise ValueError("a range goes from least to most")
    return int(ends[0]), int(ends[-1])


def _workers(value: Any) -> int | tuple[int, int]:
    least, most = _ends(value, "a number of workers")
    if not least:
        raise ValueError("there must be at least one worker")
    return most if least == most else (least, most)


def _steps(value: Any) -> tuple[int, int] | None:
    return None if value is None else _ends(value, "the number of a step")


def _location(value: Any) -> Any:
    if value == "":
        raise ValueError("give a path or a URI")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Options:
    """The keyword arguments of `ls.fit`."""

    dir: Annotated[
        str | None, BeforeValidator(_location), "the run directory, a path or URI; a new one under runs/ if unset"
    ] = None
    fork: Annotated[OptionalPointer, "a checkpoint whose whole state a new run starts from"] = None
    workers: Annotated[
        int | tuple[int, int], BeforeValidator(_workers), "how many workers, or a range such as 1..4"
    ] = 1
    device: Annotated[Literal["auto", "cpu", "cuda"], "auto takes GPUs where there are any"] = "auto"
    gpu_share: Annotated[float, Field(gt=0, le=1), "the part of a GPU that each worker takes"] = 1.0
    save_every: Annotated[WorkOrWallTime, "how often to save, besides at each evaluation"] = "10min"
    keep: Annotated[PositiveInt, "how many of the best checkpoints to keep, besides the latest"] = 3
    keep_every: Annotated[Work | None, "how often to save a checkpoint that is never deleted"] = None
    keep_initial: Annotated[bool, "keep a checkpoint of the initial weights"] = False
    log_every: Annotated[Work, "how often to log the training metrics"] = "50step"
    max_failures: Annotated[NonNegativeInt, "how often to restart with no new checkpoint, after a worker is lost"] = 3
    hang_after: Annotated[WallTime, "how long Ray workers may make no progress"] = "10min"
    compile: Annotated[bool, "compile step, and on a GPU capture whole steps as a CUDA graph"] = False
    shard: Annotated[bool, "spread the weights and the optimizer's state over the workers, with FSDP2"] = False
    deterministic: Annotated[bool, "use only kernels that give the same bits every time"] = False
    profile: Annotated[
        tuple[int, int] | None, BeforeValidator(_steps), "the steps to trace with torch's profiler, such as 10..15"
    ] = None

    def __init__(self, **given: Any) -> None:
        vars(self).update(resolve(OPTIONS, given, "option"))

    @property
    def worker_range(self) -> tuple[int, int]:
        """The least and the most workers asked for."""
        return self.workers if isinstance(self.workers, tuple) else (self.workers, self.workers)


OPTIONS = fields_of(Options, Options)
