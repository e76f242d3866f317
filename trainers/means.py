"""Losses and metrics as totals and counts, so that any way of splitting the rows gives one mean."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.trainers.pools import Collect, Score

Number = float | Tensor
"""A float on the CPU. On a GPU a scalar tensor, since reading it would make the host wait."""

Sums = dict[str, tuple[Number, Number]]
"""The total and the count of each metric."""


# Between a metric's name and the number of one of its terms.
_TERM = "\0"


class _Addable:
    def __add__(self, other: Any) -> Terms:
        return Terms((*terms_of(self), *terms_of(other)))

    def __radd__(self, other: Any) -> Any:
        return self if type(other) is int and not other else Terms((*terms_of(other), *terms_of(self)))

    def __sub__(self, other: Any) -> Terms:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return other + self * -1

    def __neg__(self) -> Any:
        return self * -1

    def __float__(self) -> float:
        """Its value for this micro-batch alone."""
        return means(read_back([add_outputs({}, {"": self}, 1, "step")]))[""]

    def __mul__(self, weight: Any) -> Any:
        raise NotImplementedError

    def __rmul__(self, weight: Any) -> Any:
        return self * weight

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)


@dataclass(frozen=True)
class Terms(_Addable):
    """A sum of means, each with a count of its own."""

    terms: tuple[Any, ...]

    def __mul__(self, weight: Any) -> Terms:
        return Terms(tuple(term * weight for term in self.terms))


def terms_of(value: Any) -> tuple[Any, ...]:
    return value.terms if isinstance(value, Terms) else (value,)


@dataclass(frozen=True)
class Mean(_Addable):
    """A mean given outright as a total and a count. Both are summed over the batch before dividing.

    Means can be weighted and added, and each is still divided by its own count.
    """

    total: Any
    count: Any
    weight: float = 1.0
    """Of the total. It is kept apart, since each operation in a graph costs a small model a hundredth of its step."""

    def __mul__(self, weight: Any) -> Mean:
        if isinstance(weight, Tensor):
            return Mean(self.total * weight, self.count, self.weight)
        return Mean(self.total, self.count, self.weight * weight)

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> Mean:
        """The mean of the values where `mask` is not zero. A mask of fewer dimensions covers the first ones."""
        if mask is None:
            return cls(values, values.numel())
        if mask.ndim > values.ndim or any(m not in (1, v) for m, v in zip(mask.shape, values.shape, strict=False)):
            raise Refused(f"A mask of shape {list(mask.shape)} does not fit values of shape {list(values.shape)}.")
        keep = mask.bool().reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)).expand_as(values)
        return cls(values.masked_fill(~keep, 0), keep)


def add_outputs(
    sums: Sums, outputs: Any, rows: int, method: str, prefix: str = "", number: Callable[[Any], Number] | None = None
) -> Sums:
    """Add the means among what `step` or `eval_step` returned for a micro-batch. Gives that micro-batch's own.

    `number` takes the place of `as_number`.
    """
    number = number or as_number
    if not isinstance(outputs, Mapping):
        raise Refused(f'{method} returned a {type(outputs).__name__}. Return a dict, like {{"loss": loss}}.')
    own: Sums = {}
    for name, value in outputs.items():
        if not isinstance(name, str):
            raise Refused(f"{method} returned an entry under {name!r}. Each needs a string for a name.")
        if isinstance(value, Terms):
            own |= {f"{name}{_TERM}{i}": _pair(term, rows, method, name, number) for i, term in enumerate(value.terms)}
        elif not isinstance(value, Collect | Score):
            own[name] = _pair(value, rows, method, name, number)
    for name, pair in own.items():
        before = sums.get(prefix + name)
        sums[prefix + name] = pair if before is None else (before[0] + pair[0], before[1] + pair[1])
    return own


def metric_name(key: str) -> str:
    """Of an entry of `Sums`, which may be one of its terms."""
    return key.partition(_TERM)[0]


def term_counts(loss: Terms, rows: int) -> list[Number]:
    return [as_number(t.count) if isinstance(t, Mean) else _pair(t, rows, "step", "loss")[1] for t in loss.terms]


def share_of_loss(terms: Iterable[Any], divisors: Iterable[Number], rows: int) -> Tensor | None:
    """The sum of a micro-batch's totals of the loss's terms, each over its divisor. None if all are constants."""
    share = None
    for term, divisor in zip(terms, divisors, strict=True):
        loss = term.total if isinstance(term, Mean) else term
        if isinstance(loss, Tensor) and loss.requires_grad:
            factor = (term.weight if isinstance(term, Mean) else 1 if loss.ndim else rows) / divisor
            exact = torch.promote_types(loss.dtype, torch.float32)
            loss = loss.sum(dtype=exact) if loss.ndim else loss if loss.dtype == exact else loss.to(exact)
            if isinstance(factor, Tensor):
                loss, factor = loss * factor.to(exact), 1
            share = (loss if factor == 1 else loss * factor) if share is None else share.add(loss, alpha=factor)
    return share


def as_divisor(count: Number) -> Number:
    """So that a term which counted nothing adds nothing."""
    return count.where(count > 0, math.inf) if isinstance(count, Tensor) else count or math.inf


def refuse_bare_loss(outputs: Mapping[str, Any], padding: str) -> None:
    """A mean over tokens that is taken for a mean over rows would be silently wrong."""
    loss = outputs.get("loss")
    if loss is not None and not any(isinstance(term, Mean) or getattr(term, "ndim", 0) for term in terms_of(loss)):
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


def means(totals: Mapping[str, tuple[float, float]], *, of_nothing: float | None = math.nan) -> dict[str, float]:
    """Each total over its count, and for a sum of terms the sum of those that counted anything.

    A metric that counted nothing is `of_nothing`, or is left out if that is None.
    """
    values: dict[str, float | None] = {}
    for key, (total, count) in totals.items():
        before = values.setdefault(name := metric_name(key), None)
        if count:
            values[name] = total / count if before is None else before + total / count
    filled = {name: of_nothing if value is None else value for name, value in values.items()}
    return {name: value for name, value in filled.items() if value is not None}


def total_loss(values: Mapping[str, float], prefixes: Iterable[str]) -> dict[str, float]:
    """The sum of the losses of a step's phases, if it has any."""
    losses = [values[f"{prefix}loss"] for prefix in prefixes if f"{prefix}loss" in values]
    return {"loss": sum(losses)} if losses else {}


def as_number(value: Any) -> Number:
    """The sum of a tensor's values, or a number as it is."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.is_cpu and not value.ndim:
        return value.item()
    if value.dtype == torch.bool and value.is_cpu:
        return float(count_true(value))
    total = value.detach().sum(dtype=torch.float64)
    return total.item() if total.is_cpu else total


def count_true(flags: Tensor) -> Any:
    """A number on the CPU, where NumPy counts several times faster, and a tensor on a GPU, under vmap or compiled."""
    is_plain = flags.is_cpu and not torch.compiler.is_compiling() and torch.func.debug_unwrap(flags) is flags
    return int(np.count_nonzero(flags.numpy())) if is_plain else flags.sum()


def _pair(
    value: Any, rows: int, method: str, name: str, number: Callable[[Any], Number] = as_number
) -> tuple[Number, Number]:
    if isinstance(value, Mean):
        total = number(value.total)
        return total if value.weight == 1 else total * value.weight, number(value.count)
    if isinstance(value, np.ndarray | np.generic):
        value = torch.as_tensor(value)
    if not isinstance(value, Tensor | int | float):
        raise Refused(
            f"{method} returned a {type(value).__name__} under {name!r}. Each entry is a number, a tensor, an "
            "ls.Mean, an ls.Collect(values), or for a torchmetrics metric an ls.Score(metric, predictions, targets)."
        )
    if isinstance(value, Tensor) and value.ndim:
        return number(value), value.numel()
    return number(value) * rows, rows
