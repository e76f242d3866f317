"""How a sweep searches, and for how long."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from lockstep.trainers.durations import WallTime
from lockstep.trainers.fields import fields_of, resolve

MOST_TRIALS = 100_000


def _repeats(given: Any) -> dict[str, list[Any]]:
    def values(some: Any) -> list[Any]:
        if isinstance(some, str) and (ends := re.fullmatch(r"(\d+)\.\.(\d+)", some)):
            some = range(int(ends[1]), int(ends[2]) + 1)
        if isinstance(some, str | dict) or not hasattr(some, "__len__") or not 0 < len(some) <= 1000:
            raise ValueError("give each field from 1 to 1,000 values, like {'seed': range(5)} or repeat.seed=0..4")
        return list(some)

    if not isinstance(given, dict):
        raise ValueError("name a field and its values, like {'seed': range(5)} or repeat.seed=0..4")
    return {name: values(some) for name, some in given.items()}


class Settings:
    """The keyword arguments of `ls.sweep`, besides the options of `ls.fit`."""

    trials: Annotated[
        Annotated[int, Field(gt=0, le=MOST_TRIALS)] | None, "how many settings to try; a whole grid, or 16, if unset"
    ] = None
    time_limit: Annotated[WallTime | None, "the wall time of all starts together"] = None
    search: Annotated[Any, "random, grid or tpe"] = "random"
    stopping: Annotated[Any, "asha, median, pbt or none"] = "asha"
    grace: Annotated[PositiveInt | None, "evaluations before a trial can be stopped, or between rounds of pbt"] = None
    repeat: Annotated[
        dict[str, list[Any]], BeforeValidator(_repeats), "rank by the mean over these, like repeat.seed=0..4"
    ] = {}  # noqa: RUF012
    pack: Annotated[Annotated[int, Field(gt=0, le=1024)], "how many trials may train as one batched model"] = 1
    parallel: Annotated[PositiveInt | None, "the most trials or packs at a time; as many as fit if unset"] = None
    max_gb: Annotated[float, Field(ge=0), "beyond this size, the worst trials' checkpoints are deleted"] = 10.0

    def __init__(self, **given: Any) -> None:
        vars(self).update(resolve(SETTINGS, given, "setting"))
        self.stopping = "none" if self.stopping is None else self.stopping


SETTINGS = fields_of(Settings, Settings)
