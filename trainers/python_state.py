"""All that `step` can reach without the card. It does the same for as long as this stays equal."""

import io
import logging
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lockstep.datasets.identity import is_installed
from lockstep.trainers.kinds.objectives import Objective
from lockstep.trainers.network import Network
from lockstep.trainers.schedules import Following
from lockstep.trainers.trainer import Progress
from lockstep.trainers.user_code import file_of

_PLAIN = (int, float, complex, bytes, type(None), np.generic, torch.dtype, torch.device, range, slice)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# An Objective keeps values only from one metric to the next.
_PASSED_OVER = (Objective, Optimizer, LRScheduler, Following, Progress, logging.Logger, io.IOBase)
_MOST_ITEMS, _MOST_BYTES, _DEPTH = 1000, 1 << 20, 60


def python_state(network: Network) -> dict[str, Any]:
    """By path."""
    seen: set[int] = set()
    state = dict(_walk("model", network.model, seen)) | dict(_walk("self", network.trainer, seen))
    for updater in network.updaters:
        left_out = ("params", "lr") if updater.pacer.schedule else ("params",)
        for number, group in enumerate(updater.optimizer.param_groups):
            state |= {f"{name} of group {number}": repr(v) for name, v in group.items() if name not in left_out}
    return state


def _walk(path: str, value: Any, seen: set[int], depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _PASSED_OVER):
        return
    if isinstance(value, (str, *_PLAIN)):
        yield path, value if isinstance(value, str | bytes) else repr(value)  # NaN equals nothing.
    elif isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES):
        yield path, pickle.dumps(value)
    elif isinstance(value, Iterator):  # Its position cannot be read, so it counts as moved.
        yield path, object()
    else:
        is_container = isinstance(value, dict | list | tuple | set | frozenset | deque)
        yield path, len(value) if is_container else _Same(value)
        if depth and id(value) not in seen and not isinstance(value, Tensor):
            seen.add(id(value))
            for name, part in _items(value) if is_container else _attributes(value):
                yield from _walk(path + name, part, seen, depth - 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    entries = value.values() if isinstance(value, dict) else value
    if len(value) > _MOST_ITEMS:
        return [("[:]", hash(tuple(map(id, entries))))]
    return [(f"[{key!r}]", part) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    named: dict[str, Any]
    if isinstance(value, types.FunctionType | types.ModuleType | type):
        named = _definitions(value)
    elif isinstance(value, partial):
        named = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, types.MethodType):
        named = {"__func__": value.__func__, "__self__": value.__self__}
    else:
        slots = [
            n for cls in type(value).__mro__ for n, v in vars(cls).items() if type(v) is types.MemberDescriptorType
        ]
        own = {name: getattr(value, name, None) for name in slots if name[:2] != "__"} | getattr(value, "__dict__", {})
        return [("'s class", type(value)), *((f".{name}", part) for name, part in own.items())]
    return [(f".{name}", part) for name, part in named.items()]


def _definitions(value: Any) -> dict[str, Any]:
    """What the user's own module, class or function refers to. Installed ones are taken to have no state."""
    if isinstance(value, types.FunctionType):
        if not _is_users(value.__module__):
            return {}
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        named = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        named |= {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith("empty>")}
        return named | {"__defaults__": value.__defaults__}
    if isinstance(value, type):
        owners: list[Any] = [cls for cls in reversed(value.__mro__) if _is_users(cls.__module__)]
    else:
        owners = [value] if file_of(value) and _is_users(value.__name__) else []
    named = {name: part for owner in owners for name, part in vars(owner).items() if not name.startswith("__annotat")}
    return {name: part for name, part in named.items() if name[:2] != "__" or callable(part)}


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_known = package in ("lockstep", "torch") or (package in sys.stdlib_module_names and package != "__main__")
    return not is_known and not is_installed(file_of(sys.modules.get(str(module))))


class _Same:
    """Equal for the same object, and a tensor in the same memory. It holds it, so that no other can take its place."""

    def __init__(self, value: Any) -> None:
        is_tensor = isinstance(value, Tensor) and value.layout == torch.strided
        self._value, self._place = value, (value.data_ptr(), value.requires_grad) if is_tensor else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value and self._place == other._place
