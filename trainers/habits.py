"""Watches `step` in a rehearsal, to learn whether it does the same at every step.

Compiled code and CUDA graphs hold what Python decided when they were made. A dispatch mode, which torch documents but
keeps in a private module, shows each operation.
"""

import logging
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.datasets import generators
from lockstep.datasets.identity import is_installed
from lockstep.trainers.kinds.objectives import Objective
from lockstep.trainers.network import Network
from lockstep.trainers.schedules import Following
from lockstep.trainers.trainer import Progress
from lockstep.trainers.user_code import file_of

_METHODS = ("step", "augment_batch")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# An Objective keeps values only from one metric to the next.
_OPAQUE = (Objective, Optimizer, LRScheduler, Following, Progress, types.ModuleType, logging.Logger)
_MOST_ITEMS, _MOST_BYTES = 1000, 1 << 20


@dataclass
class Habits:
    why_python: str | None = None
    """What `step` does that needs Python to run in every step."""
    numbers_vary: bool = False
    """Whether Python may hand its operations other numbers or shapes in another step."""
    reads_epoch: bool = False
    draws_on_images: bool = False
    """Such random numbers follow the layout in memory."""

    def note(self, what: str, numbers_vary: bool = True) -> None:
        self.why_python = self.why_python or what
        self.numbers_vary |= numbers_vary


def observe(network: Network, rehearse: Callable[[], None]) -> Habits:
    """Those of the passes that `rehearse` makes. It calls that twice, since a first pass may fill caches."""
    habits, trainer = Habits(), network.trainer

    def watched(method: Callable[..., Any], *arguments: Any) -> Any:
        progress, undrawn = trainer.progress, generators.states()[:2]
        vars(trainer)["_progress"] = _Read(progress, habits)
        try:
            with _Operations(habits, on_card=not network.parameters[0].is_cpu):
                return method(*arguments)
        finally:
            vars(trainer)["_progress"] = progress
            if generators.states()[:2] != undrawn:
                habits.note("draws from Python's or NumPy's random generator")

    with network.rehearsing():
        with network.standing_in():
            rehearse()
        before = python_state(network)
        with network.standing_in(**{name: partial(watched, getattr(trainer, name)) for name in _METHODS}):
            rehearse()
        after = python_state(network)
    if changed := next((path for path in before | after if before.get(path) != after.get(path)), None):
        habits.note(f"changes {changed}")
    return habits


def python_state(network: Network) -> dict[str, Any]:
    """By path, the values that `step` can reach without the card: it does the same while these stay equal."""
    seen: set[int] = set()
    state = dict(_walk("model", network.model, seen)) | dict(_walk("self", network.trainer, seen))
    for updater in network.updaters:
        for number, group in enumerate(updater.optimizer.param_groups):
            left_out = ("params", "lr") if updater.pacer.schedule else ("params",)
            state |= {f"{name} of group {number}": repr(v) for name, v in group.items() if name not in left_out}
    return state


def _walk(path: str, value: Any, seen: set[int], depth: int = 40) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | str | None | np.generic):
        yield path, value if isinstance(value, str) else repr(value)  # NaN equals nothing.
    elif isinstance(value, Tensor):
        yield path, _Held(value)
    elif isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES):
        yield path, pickle.dumps(value)
    elif depth and id(value) not in seen and not isinstance(value, _OPAQUE):
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set | deque):
            yield f"the length of {path}", len(value)
        for name, part in _parts(value):
            yield from _walk(path + name, part, seen, depth - 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", part) for key, part in value.items()] if len(value) <= _MOST_ITEMS else []
    if isinstance(value, list | tuple | deque):
        return [(f"[{number}]", part) for number, part in enumerate(value)] if len(value) <= _MOST_ITEMS else []
    if isinstance(value, types.FunctionType):
        if not _is_users(value):
            return []
        code, cells = value.__code__, value.__closure__ or ()
        named = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
        named |= {
            name: c.cell_contents for name, c in zip(code.co_freevars, cells, strict=True) if c != types.CellType()
        }
        return [(f"'s {name}", part) for name, part in named.items()]
    if isinstance(value, type):
        classes = [cls for cls in value.__mro__ if _is_users(cls)]
        return [(f".{name}", part) for cls in classes for name, part in vars(cls).items() if name[:2] != "__"]
    return [("", type(value)), *((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())]


def _is_users(definition: Any) -> bool:
    """The classes and functions of installed packages are taken to have no state."""
    name = str(definition.__module__)
    path = file_of(sys.modules.get(name))
    return name.partition(".")[0] not in ("builtins", "lockstep", "torch") and not is_installed(path)


class _Held:
    """Equal while a graph would read the right memory. It keeps the tensor, so that no other can take its place."""

    def __init__(self, tensor: Tensor) -> None:
        place = tensor.data_ptr() if tensor.layout == torch.strided else 0
        self._tensor, self._marks = tensor, (id(tensor), place, tensor.requires_grad)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self._marks == other._marks


class _Read:
    """Stands in for `self.progress`."""

    def __init__(self, progress: Progress, habits: Habits) -> None:
        self._progress, self._habits = progress, habits

    def __getattr__(self, name: str) -> Any:
        if name == "epoch":
            self._habits.reads_epoch = self._habits.numbers_vary = True
        if name in ("step", "fraction"):
            self._habits.note(f"reads self.progress.{name}")
        return getattr(self._progress, name)


class _Operations(TorchDispatchMode):
    def __init__(self, habits: Habits, on_card: bool) -> None:
        super().__init__()
        self._habits, self._on_card = habits, on_card

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = [t for arg in args for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, Tensor)]
        habits, tags, name = self._habits, func.tags, func.__name__.partition(".")[0]
        has_mask = any(tensor.dtype == torch.bool for tensor in given[1:])
        if torch.Tag.data_dependent_output in tags:
            habits.note("reads a tensor's value in Python, as .item() and if do", not isinstance(result, bool))
        elif torch.Tag.dynamic_output_shape in tags and (name != "index" or has_mask):
            habits.note(f"makes a tensor whose shape depends on values ({name})")
        elif self._on_card and not func.is_view and any(t.is_cpu for t in (*given, result) if isinstance(t, Tensor)):
            habits.note(f"uses a tensor on the CPU ({name})", numbers_vary=False)
        if torch.Tag.nondeterministic_seeded in tags and given and given[0].ndim == 4:
            habits.draws_on_images |= given[0].shape[2:].numel() > 1
        return result
