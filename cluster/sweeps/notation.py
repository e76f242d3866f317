"""Ranges, lists and grids as a command line or a job file writes them. The shell gives no meaning to any of it."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.trainers.fields import Field
from lockstep.trainers.sweeps.settings import MOST_TRIALS

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}) ?\.\. ?({_NUMBER})(?::(log|linear))?(?::(\d+))?")


@dataclass(frozen=True)
class Choices:
    values: list[Any]
    is_grid: bool = False
    """Each value has its turn, even beside a range. Otherwise one is drawn for each trial."""


@dataclass(frozen=True)
class Range:
    """Both ends are included."""

    low: float
    high: float
    is_log: bool
    is_whole: bool


def parse(text: str, field: Field) -> Choices | Range | None:
    """None if the text is one value."""
    if "..." not in text and (match := _RANGE.fullmatch(text.strip())):
        return _range(text, field, *match.groups())
    listed = text.removeprefix("grid:")
    is_grid = listed != text
    if re.match(r"[-+.\de]*\d ?\.\.", listed) and not _takes(field, text):
        raise Refused(
            f"{field.name}={text} is not a range. Write one like 1e-4..1e-1, 1..9:log or, for a grid, 1..9:5."
        )
    with suppress(ValueError):
        if isinstance(values := json.loads(listed), list) and not _takes(field, values):
            return Choices(list(map(field.check, values)), is_grid)
    if not is_grid and ("," not in text or _is_one_value(text, field)):
        return None
    with suppress(ValueError):
        if any(isinstance(value, list | dict) for value in json.loads(f"[{listed}]")) or '"' in listed:
            return Choices(list(map(field.check, json.loads(f"[{listed}]"))), is_grid)
    return Choices([field.parse(part.strip()) for part in listed.split(",")], is_grid)


def is_grid_search(value: Any) -> bool:
    """Whether it is the mapping that `tune.grid_search` gives."""
    return isinstance(value, dict) and [*value] == ["grid_search"]


def flat(
    given: Mapping[Any, Any], opens: Callable[[str], bool] = lambda _: True, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The entries by their dotted names. A mapping stays one value unless `opens` takes its name."""
    for key, value in given.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and not is_grid_search(value) and opens(name):
            yield from flat(value, opens, f"{name}.")
        else:
            yield name, value


def _is_one_value(text: str, field: Field) -> bool:
    """As `widths=64,32` is for a field that holds a list."""
    with suppress(ValueError):
        json.loads(text)
        return True
    return field.name == "description" or (_takes(field, text.split(",")) and not _takes(field, object()))


def _range(text: str, field: Field, first: str, last: str, scale: str | None, count: str | None) -> Choices | Range:
    low, high = float(first), float(last)
    if not -math.inf < low < high < math.inf:
        raise Refused(f"{field.name}={text} is not valid: a range goes from its lowest to its highest value.")
    if scale == "log" and low <= 0:
        raise Refused(f"{field.name}={text} is not valid: a log scale needs values above zero.")
    is_log = scale == "log" or (scale is None and 0 < 10 * low < high * (1 - 1e-9))
    # Where the field takes any number, how the ends are written decides.
    is_whole = type(field.check(json.loads(first) if first.lstrip("-").isdecimal() else low)) is int and (
        type(field.check(json.loads(last) if last.lstrip("-").isdecimal() else high)) is int
    )
    if count is None:
        return Range(int(low), int(high), is_log, True) if is_whole else Range(low, high, is_log, False)
    if not 2 <= (points := int(count)) <= MOST_TRIALS:
        raise Refused(f"{field.name}={text} is not valid: a grid has from 2 to {MOST_TRIALS:,} points.")
    shares = [number / (points - 1) for number in range(points)]
    values = [low * (high / low) ** share if is_log else low + (high - low) * share for share in shares]
    return Choices(list(dict.fromkeys(round(v) if is_whole else float(f"{v:.10g}") for v in values)), True)


def _takes(field: Field, value: Any) -> bool:
    with suppress(Refused):
        field.check(value)
        return True
    return False
