"""Values as the cells of a report show them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.reports.page import Cell
from lockstep.trainers.display import format_time

_LONGEST = 60


def metric(value: float | None) -> str:
    """To four digits, as the terminal has it."""
    return "" if value is None else f"{value:#.4g}".removesuffix(".")


def duration(seconds: float) -> str:
    """With tenths while they matter."""
    return f"{seconds:.{2 if seconds < 10 else 1}f} s" if seconds < 60 else format_time(seconds)


def number(text: str | int, leads: bool = False) -> Cell:
    """Set to the right, and in bold if it `leads`."""
    return Cell(text if isinstance(text, str) else f"{text:,}", "lead" if leads else "number")


def text_of(value: Any) -> str:
    """A field's value in full."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def field(value: Any, digits: int = 12) -> str | Cell:
    """A long value opens on a click."""
    return shortened(f"{value:.{digits}g}" if isinstance(value, float) else text_of(value))


def shortened(text: str, more: str = "") -> str | Cell:
    """Its beginning, which opens to the whole and to `more`."""
    if len(text) <= _LONGEST and "\n" not in text:
        return Cell(text, "", more) if more else text
    return Cell(text.partition("\n")[0][:_LONGEST] + "\N{HORIZONTAL ELLIPSIS}", "", f"{text}\n\n{more}".strip())


def flat(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With the entries of mappings named as on the command line: `model.width`."""
    found: dict[str, Any] = {}
    for name, value in fields.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return found


def some(texts: Sequence[str], most: int = 8) -> str:
    """The first few."""
    return ", ".join(texts[:most]) + f", and {len(texts) - most:,} more" * (len(texts) > most)
