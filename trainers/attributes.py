"""The objects on a Trainer that have state of their own."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lockstep.trainers.pieces import Pieces


def stateful(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever has `state_dict` and `load_state_dict`, also inside dicts, lists and tuples, by its path."""
    return dict(found for name, value in attributes.items() for found in _search(name, value, set()))


def is_users_object(part: Any) -> bool:
    """Whether something with state is neither a module nor Lockstep's own, so that `step` may change it in any way."""
    return not isinstance(part, torch.nn.Module) and not type(part).__module__.startswith("lockstep.")


def placed_like(saved: Any, fresh: Any, device: torch.device) -> Any:
    """A saved state with each tensor where a fresh object keeps it or, if that has none yet, on the device."""
    return matched(saved, fresh, lambda tensor, twin: tensor.to(getattr(twin, "device", device)))


def matched(saved: Any, fresh: Any, convert: Callable[[Any, torch.Tensor | None], Any]) -> Any:
    """A saved state with each tensor converted, given the one in its place in a fresh state."""
    if isinstance(saved, torch.Tensor | Pieces):
        return convert(saved, fresh if isinstance(fresh, torch.Tensor) else None)
    if type(saved) is dict:
        twins = fresh if isinstance(fresh, Mapping) else {}
        return {key: matched(value, twins.get(key), convert) for key, value in saved.items()}
    if isinstance(saved, list | tuple | deque):
        twins = dict(enumerate(fresh)) if isinstance(fresh, list | tuple | deque) else {}
        values = [matched(value, twins.get(i), convert) for i, value in enumerate(saved)]
        return deque(values, saved.maxlen) if isinstance(saved, deque) else type(saved)(values)
    return saved


def _search(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, type) and hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict"):
        yield path, value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _search(f"{path}[{key!r}]", item, seen)
