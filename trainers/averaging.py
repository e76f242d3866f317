"""A moving average of the weights, which evaluations use and checkpoints hold as the model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep.trainers.pieces import local
from lockstep.trainers.weights import plain_name


class Average:
    """Of trained parameters and norm statistics. An update weighs `decay` times the next, and the start nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._updates: int | torch.Tensor = 0
        named = model.named_parameters(remove_duplicate=False)
        self._named: dict[str, torch.Tensor] = {plain_name(name): p for name, p in named if p.requires_grad}
        saved = model.state_dict()
        for name, buffer in model.named_buffers(remove_duplicate=False):  # They must fit the averaged weights.
            if name.endswith(("running_mean", "running_var")) and name in saved:
                self._named[plain_name(name)] = buffer
        self._trained = list(dict.fromkeys(self._named.values()))
        self._means = [p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in self._trained]

    @torch.no_grad()
    def update(self, updated: bool | torch.Tensor) -> None:
        """With a tensor, only the card knows whether there was an update, and so keeps the count."""
        means = list(map(local, self._means))
        now = [local(parameter).to(mean.dtype) for parameter, mean in zip(self._trained, means, strict=True)]
        self._updates += updated.double() if isinstance(updated, torch.Tensor) else 1
        if isinstance(self._updates, torch.Tensor):
            weight = ((self._decay - 1) / (self._updates * math.log(self._decay)).expm1()) * updated
            weights = {dtype: weight.nan_to_num().to(dtype) for dtype in {mean.dtype for mean in self._means}}
            for mean, value in zip(means, now, strict=True):
                mean.lerp_(value, weights[mean.dtype])
        elif self._means:
            torch._foreach_lerp_(means, now, (1 - self._decay) / (1 - self._decay**self._updates))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this, the model has the averaged weights."""
        aside = [parameter.detach().clone() for parameter in self._trained]
        self._put(self._means)
        try:
            yield
        finally:
            self._put(aside)

    def weights(self) -> dict[str, torch.Tensor]:
        means = dict(zip(self._trained, self._means, strict=True))
        return {name: means[parameter].to(parameter.dtype) for name, parameter in self._named.items()}

    def state_dict(self) -> dict[str, Any]:
        """With `weights`, the whole state. Those lose digits only in a model of half precision."""
        means = dict(zip(self._trained, self._means, strict=True))
        exact = {name: means[p] for name, p in self._named.items() if means[p].dtype != p.dtype}
        return {"updates": int(self._updates), "trained": self._named, "exact": exact}

    def restore(self, state: dict[str, Any]) -> None:
        """From a whole checkpoint, which need not have an average."""
        own = state.get("average", {"updates": 0, "exact": {}})
        self._updates = own["updates"]
        means = dict(zip(self._trained, self._means, strict=True))
        for name, parameter in self._named.items():
            means[parameter].copy_(own["exact"].get(name, state["model"][name]))

    def _put(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self._trained, values, strict=True):
            parameter.detach().copy_(value)
