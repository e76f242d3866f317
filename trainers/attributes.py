"""The objects on a Trainer that have state of their own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def stateful(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever has `state_dict` and `load_state_dict`, also inside dicts, lists and tuples, by its path."""
    return dict(found for name, value in attributes.items() for found in _search(name, value, set()))


def placed_like(saved: Any, fresh: Any, device: torch.device) -> Any:
    """A saved state with each tensor where a fresh object keeps it or, if that has none yet, on the device."""
    if isinstance(saved, torch.Tensor):
        return saved.to(fresh.device if isinstance(fresh, torch.Tensor) else device)
    if type(saved) is dict:
        twins = fresh if isinstance(fresh, Mapping) else {}
        return {key: placed_like(value, twins.get(key), device) for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        twins = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
        return type(saved)(placed_like(value, twins.get(i), device) for i, value in enumerate(saved))
    return saved


def _search(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, type) and hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict"):
        yield path, value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _search(f"{path}[{key!r}]", item, seen)
