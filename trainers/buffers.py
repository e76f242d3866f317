"""Keeps buffers, such as batch-norm statistics, independent of how the batch is spread.

Every micro-batch sees the buffers as they were when the step began. The step leaves them as
micro-batch 0 did, on every rank, unless it is skipped. Evaluation leaves them as they are.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.trainers.group import Group


class Buffers:
    """The buffers of one dtype that belong in a checkpoint. The others count as constants."""

    def __init__(self, places: list[tuple[nn.Module, str]], group: Group) -> None:
        self._places = places
        self._group = group
        self._before, self._before_parts = self._flat_copy()
        self._after, self._after_parts = self._flat_copy()

    @classmethod
    def of(cls, root: nn.Module, group: Group) -> list[Buffers]:
        by_dtype: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set and buffer.numel():
                    by_dtype.setdefault(buffer.dtype, []).append((module, name))
        return [cls(places, group) for places in by_dtype.values()]

    @torch.no_grad()
    def begin(self) -> None:
        torch._foreach_copy_(self._before_parts, self._live())

    @torch.no_grad()
    def after_micro_batch(self, number: int, last: bool) -> None:
        if number == 0:
            torch._foreach_copy_(self._after_parts, self._live())
        if not last:
            self.put_back()

    @torch.no_grad()
    def put_back(self) -> None:
        """Undo whatever has changed since `begin`."""
        torch._foreach_copy_(self._live(), self._before_parts)

    @torch.no_grad()
    def end(self, updated: bool | Tensor) -> None:
        self._group.broadcast(self._after)
        if isinstance(updated, Tensor):
            torch.where(updated, self._after, self._before, out=self._after)
        torch._foreach_copy_(self._live(), self._before_parts if updated is False else self._after_parts)

    def _live(self) -> list[Tensor]:
        # Looked up each time, since a module may replace a buffer instead of writing into it.
        return [getattr(module, name) for module, name in self._places]

    def _flat_copy(self) -> tuple[Tensor, list[Tensor]]:
        live = self._live()
        flat = torch.cat([buffer.detach().reshape(-1) for buffer in live])
        parts = flat.split([buffer.numel() for buffer in live])
        return flat, [part.view(buffer.shape) for part, buffer in zip(parts, live, strict=True)]


@contextmanager
def one_row_batch_norm(root: nn.Module) -> Iterator[None]:
    """Where batch norm has one value per channel, and would raise, it uses its running statistics."""
    with ExitStack() as undo:

        def switch(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if module.training and inputs[0].numel() == inputs[0].size(1):
                module.training = False
                undo.callback(setattr, module, "training", True)

        for module in root.modules():
            if isinstance(module, _BatchNorm):
                undo.enter_context(module.register_forward_pre_hook(switch))
        yield
