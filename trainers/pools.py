"""What an evaluation keeps besides means: collected values, and the states of torchmetrics metrics."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.datasets.batches import to_device
from lockstep.datasets.errors import Refused
from lockstep.datasets.generators import CPU
from lockstep.datasets.rows import copied
from lockstep.trainers.group import Group


@dataclass(frozen=True)
class Collect:
    """A tensor or a list, of which `summarize` gets those of the whole evaluation set, joined in row order."""

    values: Any


class Score:
    """A torchmetrics metric, with the arguments of its `update`. Each evaluation updates a copy of it."""

    def __init__(self, metric: Any, *arguments: Any, **keywords: Any) -> None:
        if not hasattr(metric, "update") or not hasattr(metric, "compute") or isinstance(metric, type):
            raise Refused(f"ls.Score takes a torchmetrics object, like BinaryAUROC(), and got {metric!r:.80}.")
        self.metric, self.arguments, self.keywords = metric, arguments, keywords


class Pool:
    """Of one rank, in one evaluation of one set."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._collected: list[tuple[str, Any]] = []
        self._metrics: dict[str, Any] = {}

    def add(self, outputs: Mapping[str, Any], prefix: str) -> None:
        for name, value in outputs.items():
            if isinstance(value, Collect):
                self._collected.append((prefix + name, _kept(value.values, name)))
            elif isinstance(value, Score):
                if prefix + name not in self._metrics:
                    self._metrics[prefix + name] = _fresh(value.metric).to(self._group.device)
                self._metrics[prefix + name].update(*value.arguments, **value.keywords)

    def share(self) -> None:
        """Bring all that the ranks hold to rank 0. Every rank must call it."""
        self._parts: list[Any] = []
        if self._group.any(bool(self._collected or self._metrics)):
            metrics = {name: metric.to(CPU) for name, metric in self._metrics.items()}
            self._parts = self._group.gather_on_first((self._collected, metrics))

    def collected(self) -> dict[str, Any]:
        by_name: dict[str, list[Any]] = {}
        for name, values in (entry for own, _ in self._parts for entry in own):  # Ranks have consecutive rows.
            by_name.setdefault(name, []).append(values)
        return {name: joined(parts) for name, parts in by_name.items()}

    def scores(self) -> dict[str, Any]:
        scores = {}
        for name in dict.fromkeys(name for _, metrics in self._parts for name in metrics):
            first, *others = (metrics[name] for _, metrics in self._parts if name in metrics)
            try:
                # All are read before any is changed, since a wrapper may show the states of what it wraps.
                states = [[part.metric_state for part in _parts(metric)] for metric in (first, *others)]
                for part, *own in zip(_parts(first), *states, strict=True) if others else ():
                    _merge(part, own)
                scores[name] = first.compute()
            except Exception as error:
                error.add_note(f"This was in computing {name!r} from the states of {1 + len(others)} workers.")
                raise
        return scores


def numbers_in(name: str, value: Any) -> dict[str, float]:
    """A score as metrics. One with several values gives `name_key` or `name_0`; a matrix or a curve gives none."""
    if isinstance(value, Mapping):
        return {k: v for key, entry in value.items() for k, v in numbers_in(f"{name}_{key}", entry).items()}
    if isinstance(value, Tensor) and value.ndim == 1 and len(value) > 1:
        return {f"{name}_{i}": float(entry) for i, entry in enumerate(value.tolist())}
    return {name: float(value)} if isinstance(value, int | float) or getattr(value, "shape", 0) in ((), (1,)) else {}


def _kept(values: Any, name: str) -> Any:
    if isinstance(values, Tensor):
        return torch.atleast_1d(values.detach().to(CPU, copy=True))
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values.copy())
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise Refused(f"ls.Collect got a {type(values).__name__} for {name!r}. Give a tensor, an array or a list.")
    return copied(to_device(list(values), CPU))


def joined(parts: list[Any]) -> Any:
    """One tensor or array if the rows have one shape, and otherwise a list."""
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray) and all(
        type(p) is type(first) and p.shape[1:] == first.shape[1:] for p in parts
    ):
        return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    return [row for part in parts for row in part]


def _parts(metric: Any) -> list[Any]:
    """Wrappers and collections hold other metrics."""
    return [module for module in metric.modules() if hasattr(module, "_reductions")]


def _fresh(metric: Any) -> Any:
    metric = copy.deepcopy(metric)
    metric.reset()
    for module in metric.modules():
        if hasattr(module, "_enable_compute_groups"):  # A collection would guess from one micro-batch which are alike.
            module._enable_compute_groups = False
    for part in _parts(metric):
        part.distributed_available_fn = lambda: False  # Its own way would wait for ranks that have no rows.
    return metric


def _merge(metric: Any, states: Sequence[Mapping[str, Any]]) -> None:
    """By the rule that each state was declared with."""
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged: Any = [item for own in values for item in own]
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":
            merged = reduce(values)
        else:
            merged = reduce(torch.stack(values)) if reduce else torch.stack(values)
        setattr(metric, name, merged)
