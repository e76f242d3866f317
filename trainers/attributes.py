"""Finds the objects on a Trainer that have state of their own."""

from collections.abc import Iterator, Mapping
from typing import Any


def stateful(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever has `state_dict` and `load_state_dict`, also inside dicts, lists and tuples, by its path."""
    return dict(found for name, value in attributes.items() for found in _search(name, value, set()))


def _search(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, type) and hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict"):
        yield path, value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _search(f"{path}[{key!r}]", item, seen)
