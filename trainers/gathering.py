"""`ls.gather`: the whole batch's values inside `step`."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.trainers.group import Group


class NeedsWholeBatches(BaseException):
    """An evaluation met `ls.gather`, and must start again with a whole batch for each forward pass."""


sharers: ContextVar[Group | BaseException | None] = ContextVar("sharers", default=None)
"""The ranks that have rows of the batch at hand, or why they cannot meet."""


def gather(values: Tensor) -> Tensor:
    """The values of all workers' rows of this batch, joined in row order. Gradients flow back to each."""
    group = sharers.get()
    if isinstance(group, BaseException):
        raise group
    if not isinstance(values, Tensor) or not values.ndim:
        raise Refused("ls.gather takes a tensor whose first axis is the rows.")
    if group is None or group.size == 1:
        return values
    gathered: Tensor = _Gather.apply(values, group)
    return gathered


def accumulation_error(batch_size: int, micro_batch: int, workers: int) -> Refused:
    return Refused(
        f"ls.gather needs the whole batch at once, and with micro_batch={micro_batch}, {workers} "
        f"worker{'s' * (workers > 1)} must accumulate a batch of {batch_size}. Use more workers, or start a run with "
        f"micro_batch={-(-batch_size // workers)}."
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group) -> Tensor:
        shapes = torch.zeros(group.size, 2, dtype=torch.int64, device="cpu")
        shapes[group.rank] = torch.tensor([len(values), values.shape[1:].numel()], device="cpu")
        rows, widths = group.start_sum(shapes.view(-1)).wait().view(-1, 2).T.tolist()
        if len(set(widths)) > 1:
            raise Refused(
                f"ls.gather needs rows of one shape, and the workers' have {widths} values. Pool or pad them."
            )
        ctx.group, ctx.own = group, slice(start := sum(rows[: group.rank]), start + len(values))
        whole = values.new_zeros(sum(rows), *values.shape[1:])
        whole[ctx.own] = values
        group.start_sum(whole.view(-1).view(torch.uint8)).wait()
        return whole

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        whole = gradients[0].clone(memory_format=torch.contiguous_format)
        ctx.group.start_sum(whole.view(-1)).wait()
        return whole[ctx.own], None
