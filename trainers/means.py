"""Losses and metrics as totals and counts, so that any way of splitting the rows gives one mean."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.datasets.errors import Refused

Number = float | Tensor
"""A float on the CPU. On a GPU a scalar tensor, since reading it would make the host wait."""

Sums = dict[str, tuple[Number, Number]]
"""The total and the count of each metric."""


@dataclass(frozen=True)
class Mean:
    """A mean given outright as a total and a count. Both are summed over the batch before dividing."""

    total: Any
    count: Any

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> "Mean":
        """The mean of the values where `mask` is not zero. A mask of fewer dimensions covers the first ones."""
        if mask is None:
            return cls(values, values.numel())
        if mask.ndim > values.ndim or any(m not in (1, v) for m, v in zip(mask.shape, values.shape, strict=False)):
            raise Refused(f"A mask of shape {list(mask.shape)} does not fit values of shape {list(values.shape)}.")
        keep = mask.bool().reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)).expand_as(values)
        return cls(values.masked_fill(~keep, 0), keep)


def add_outputs(sums: Sums, outputs: Any, rows: int, method: str) -> None:
    """Add what `step` or `eval_step` returned for a micro-batch of `rows` rows."""
    if not isinstance(outputs, Mapping):
        raise Refused(f'{method} returned a {type(outputs).__name__}. Return a dict, like {{"loss": loss}}.')
    for name, value in outputs.items():
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(value)
        if not isinstance(name, str) or not isinstance(value, Tensor | Mean | int | float):
            raise Refused(
                f"{method} returned a {type(value).__name__} under {name!r}. "
                "Each entry needs a string for a name, and a number, a tensor or an ls.Mean."
            )
        if isinstance(value, Mean):
            total, count = _sum(value.total), _sum(value.count)
        elif isinstance(value, Tensor) and value.ndim:
            total, count = _sum(value), value.numel()
        else:
            total, count = _sum(value) * rows, rows
        before = sums.get(name)
        sums[name] = (total, count) if before is None else (before[0] + total, before[1] + count)


def loss_to_minimise(outputs: Mapping[str, Any], rows: int, batch_rows: int) -> Tensor:
    """This micro-batch's total loss over the rows of the batch. The true count corrects the divisor later."""
    if "loss" not in outputs:
        raise Refused(f'step returned {list(outputs)} and no "loss", which is what training minimises.')
    value = outputs["loss"]
    loss = value.total if isinstance(value, Mean) else value
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        if _sum(loss) != 0 and math.isfinite(_sum(loss)):
            raise Refused(
                'The "loss" has no gradient. Return the tensor that the model\'s output leads to, '
                "with no .item(), .detach() or torch.no_grad() on the way."
            )
        return torch.zeros((), requires_grad=True)
    if loss.ndim or isinstance(value, Mean):
        return loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32)) / batch_rows
    return loss if rows == batch_rows else loss * (rows / batch_rows)


def refuse_bare_loss(outputs: Mapping[str, Any], padding: str) -> None:
    """A mean over tokens that is taken for a mean over rows would be silently wrong."""
    loss = outputs.get("loss")
    if loss is not None and not isinstance(loss, Mean) and not getattr(loss, "ndim", 0):
        raise Refused(
            f'The batch is padded (it has {padding}), so a bare scalar "loss" does not say how many items '
            "it is the mean of. Write one of:\n"
            '    "loss": F.cross_entropy(logits, labels, reduction="none")  # one for each row\n'
            '    "loss": ls.Mean.of(F.cross_entropy(logits, labels, reduction="none"), mask=labels != -100)\n'
            '    "loss": ls.Mean(loss * count, count)  # loss is a mean over count items'
        )


def read_back(steps: Iterable[Mapping[str, tuple[Number, Number]]]) -> dict[str, tuple[float, float]]:
    """Add up sums on the host. Whatever is on a GPU comes over in one transfer."""
    entries = [(name, pair) for sums in steps for name, pair in sums.items()]
    numbers = iter(to_floats([number for _, pair in entries for number in pair]))
    totals: dict[str, tuple[float, float]] = {}
    for name, _ in entries:
        total, count = totals.get(name, (0.0, 0.0))
        totals[name] = (total + next(numbers), count + next(numbers))
    return totals


def to_floats(numbers: list[Number]) -> list[float]:
    """The numbers on the host, in one transfer."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(values) if isinstance(number, Tensor) else number for number in numbers]


def means(totals: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """Each total over its count. The mean of nothing is NaN."""
    return {name: total / count if count else math.nan for name, (total, count) in totals.items()}


def _sum(value: Any) -> Number:
    if not isinstance(value, Tensor):
        return float(value)
    if value.is_cpu and not value.ndim:
        return value.item()
    total = value.detach().sum(dtype=torch.float64)
    return total.item() if total.is_cpu else total
