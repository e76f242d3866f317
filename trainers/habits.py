"""Watches `step` in a rehearsal, to learn whether it does the same at every step.

Compiled code and CUDA graphs hold what Python decided when they were made. A dispatch mode, which torch documents but
keeps in a private module, shows each operation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.datasets import generators
from lockstep.trainers.network import Network
from lockstep.trainers.python_state import python_state
from lockstep.trainers.trainer import Progress

_METHODS = ("step", "augment_batch")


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
        methods = {name: partial(watched, getattr(trainer, name)) for name in _METHODS}
        # The user's own compiled functions would otherwise stay uncompiled, having met a dispatch mode.
        with network.standing_in(**methods), torch.compiler.set_stance("force_eager"):
            try:
                rehearse()
            except Exception:
                habits.note("uses an operation that cannot be watched, such as torch.cond", numbers_vary=False)
        after = python_state(network)
    if changed := next((path for path in before | after if before.get(path) != after.get(path)), None):
        habits.note(f"changes {changed}")
    return habits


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
