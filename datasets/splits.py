"""Checks what `build_data` returned, and makes data sets of it."""

from collections.abc import Mapping
from typing import Any

import psutil

from lockstep.datasets.arrays import Arrays
from lockstep.datasets.errors import Refused
from lockstep.datasets.source import Source


def as_sources(data: Any) -> dict[str, Source]:
    """The data sets by name: "train", and those to evaluate on."""
    if not isinstance(data, Mapping) or "train" not in data:
        found = f"the keys {list(data)}" if isinstance(data, Mapping) else f"a {type(data).__name__}"
        raise Refused(f'build_data returned {found}. Return {{"train": ..., "val": ...}}.')
    sources = {name: _as_source(name, value) for name, value in data.items()}
    _check_memory(sources)
    return sources


def _as_source(name: Any, value: Any) -> Source:
    if not isinstance(name, str) or "/" in name:
        raise Refused(f"build_data named a data set {name!r}. Use a string with no '/'.")
    if isinstance(value, Mapping):
        value = Arrays(value, f"the {name!r} data")
    if not isinstance(value, Source):
        raise Refused(f"The {name!r} data is a {type(value).__name__}. Give ls.read(path) or a dict of arrays.")
    if not value.rows:
        raise Refused(f"The {name!r} data has no rows.")
    return value


def _check_memory(sources: dict[str, Source]) -> None:
    parts = [source.parts() for source in sources.values()]
    size = sum(piece.size for pieces in parts if isinstance(pieces, list) for piece in pieces)
    memory = psutil.virtual_memory().total
    if size > memory / 2:
        raise Refused(
            f"The data takes about {size / 1e9:.1f} GB in memory, and the limit is half of this machine's "
            f"{memory / 1e9:.1f} GB. Read fewer files, or fewer columns with ls.read(path, columns=[...])."
        )
