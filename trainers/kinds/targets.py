"""One output of a model against one column: its loss and its metrics, over the items that count."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import ConfigDict
from torch import Tensor, nn

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.datasets.errors import Refused, suggest
from lockstep.trainers import dotted
from lockstep.trainers.means import Mean
from lockstep.trainers.pools import Score


@dataclass(frozen=True)
class Target:
    """How one output is trained and measured. docs/ready-made.md describes each setting."""

    loss: Any = None
    weight: float = 1.0
    metrics: Any = None
    mask: str | int | None = None
    class_weights: Sequence[float] | None = None
    label_smoothing: float = 0.0
    threshold: float = 0.5
    class_axis: int = -1

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")


def objective(column: str | int, target: Target, holds: str, device: torch.device) -> "Objective":
    """For a column that `holds` "float", "int" or "bool"."""
    loss = target.loss or {"float": "mse", "int": "cross_entropy", "bool": "binary_cross_entropy"}[holds]
    loss = _named(loss)
    if type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss) and loss.reduction != "sum" and holds == "int":
        # Their own mean has a count that they do not tell. Log-probabilities are their own logits.
        weights = target.class_weights if loss.weight is None else loss.weight.tolist()
        smoothing = getattr(loss, "label_smoothing", 0.0) or target.label_smoothing
        return Classes(
            column, replace(target, class_weights=weights, label_smoothing=smoothing), device, loss.ignore_index
        )
    if loss in ("cross_entropy", F.cross_entropy, F.nll_loss) and holds != "float":
        return Classes(column, target, device)
    if loss == "cross_entropy":
        raise Refused(f"cross_entropy needs whole numbers in {column!r}. For soft labels, give loss=F.cross_entropy.")
    if loss in ("binary_cross_entropy", F.binary_cross_entropy_with_logits):
        return Flags(column, target, device)
    if not callable(loss) and loss not in _ERRORS:
        raise Refused(
            f"There is no loss {loss!r}. {suggest(str(loss), [*_ERRORS, 'cross_entropy', 'binary_cross_entropy'])}"
        )
    return (Custom if callable(loss) else Numbers)(column, replace(target, loss=loss), device)


class Objective:
    """A `keep` mask covers the first axes of the target. The built-in losses and metrics never wait for a GPU."""

    default_metrics: tuple[str, ...] = ()
    built_in: tuple[str, ...] = ()

    def __init__(self, column: str | int, target: Target, device: torch.device) -> None:
        self.column, self.target = column, target
        weights = target.class_weights
        self._weights = None if weights is None else torch.tensor(weights, dtype=torch.float64, device=device)
        given = self.default_metrics if target.metrics is None else target.metrics
        given = [given] if isinstance(given, str) or callable(given) or dotted.is_spec(given) else given
        named = given if isinstance(given, Mapping) else {_name_of(metric): metric for metric in map(_named, given)}
        if len(named) < len(given):
            raise Refused(f"Two metrics of {column!r} have one name. Give them as a dict by name.")
        self._metrics = {name: _named(metric) for name, metric in named.items()}
        for metric in self._metrics.values():
            if not callable(metric) and metric not in self.built_in:
                known = (
                    suggest(str(metric), self.built_in)
                    if self.built_in
                    else "Give a function or a torchmetrics object."
                )
                raise Refused(f"The loss of {column!r} has no metric {metric!r}. {known}")

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        """What the loss is a mean over."""
        return y.numel() if keep is None else keep.sum() * y.shape[keep.ndim :].numel()

    def measure(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        """The "loss" and the metrics."""
        output, y, keep = self._aligned(output, y, keep)
        entries = {"loss": Mean(self._total(output, y, keep), self.count(y, keep))}
        for name, metric in self._metrics.items():
            if isinstance(metric, str):
                entries[name] = self._built_in(metric, output.detach(), y, keep)
            elif not hasattr(metric, "compute"):
                entries[name] = Mean(_total_of(metric, output.detach(), y, keep), _items(y, keep))
            elif evaluating and (keep is None or keep.any()):
                entries[name] = Score(metric, *self._scored(metric, *_selected(output, y, keep)))  # type: ignore[assignment]
        return entries

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        """The columns for `ls.predict`."""
        return {"prediction": output[..., 0] if output.ndim > 1 and output.shape[-1] == 1 else output}

    def _aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Nothing is broadcast, since a column against a row would be silently wrong."""
        if output.shape != y.shape:
            if (*y.shape, 1) != output.shape and (*output.shape, 1) != y.shape:
                raise self._misfit(output, y, "They need the same")
            output = output.reshape(y.shape)
        return output, y, keep

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        raise NotImplementedError

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return output.contiguous(), y.contiguous()

    def _misfit(self, output: Tensor, y: Tensor, way_out: str) -> Refused:
        return Refused(
            f"The output for {self.column!r} has the shape {list(output.shape)}, "
            f"and the target {list(y.shape)}. {way_out}."
        )

    def _weights_for(self, output: Tensor, classes: int) -> Tensor | None:
        if self._weights is not None and len(self._weights) != classes:
            raise Refused(f"class_weights has {len(self._weights)} entries, and the model gives {classes} classes.")
        return None if self._weights is None else self._weights.to(torch.promote_types(output.dtype, torch.float32))


_ERRORS = {
    "mse": lambda error: error.square().sum(),
    "mae": lambda error: error.abs().sum(),
    "huber": lambda error: F.huber_loss(error, torch.zeros_like(error), reduction="sum"),
}


class Numbers(Objective):
    default_metrics: tuple[str, ...] = ("mae", "mse")
    built_in = tuple(_ERRORS)

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        total: Tensor = _ERRORS[self.target.loss](_zeroed(_exact(output) - y, keep))
        return total

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if metric not in _ERRORS or output.shape != y.shape:
            raise self._misfit(output, y, f"For {metric} they need the same")
        return Mean(_ERRORS[metric](_zeroed(_exact(output) - y, keep)), Objective.count(self, y, keep))


class Flags(Objective):
    """Each logit says yes or no."""

    default_metrics = built_in = ("accuracy", "precision", "recall", "f1")

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        chances = super().predict(_exact(output))["prediction"].sigmoid()
        return {"prediction": chances > self.target.threshold, "probabilities": chances}

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        output = _zeroed(_exact(output), keep)
        y = _zeroed(y.to(output.dtype), keep)
        y = y + self.target.label_smoothing * (0.5 - y) if self.target.label_smoothing else y
        weights = self._weights_for(output, output.shape[-1] if output.ndim > 1 else 1)
        return _zeroed(F.binary_cross_entropy_with_logits(output, y, pos_weight=weights, reduction="none"), keep).sum()

    def measure(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        self._tally: Any = None
        return super().measure(output, y, keep, evaluating)

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if self._tally is None:
            threshold = self.target.threshold
            said, true = _zeroed(output > math.log(threshold / (1 - threshold)), keep), _zeroed(y > 0.5, keep)
            counts = torch.stack([said & true, said, true]).flatten(1).sum(1)
            self._tally = counts.tolist() if counts.is_cpu else counts
        (hits, said, true), count = self._tally, self.count(y, keep)
        if metric == "accuracy":
            return Mean(count - said - true + 2 * hits, count)
        return Mean(2 * hits, said + true) if metric == "f1" else Mean(hits, said if metric == "precision" else true)

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        # torchmetrics would guess for each micro-batch whether it has logits.
        return _exact(output).sigmoid(), (y > 0.5).long()


class Classes(Objective):
    """The target holds the index of one class, or -100."""

    default_metrics = ("accuracy",)
    built_in = ("accuracy", "top5")

    def __init__(self, column: str | int, target: Target, device: torch.device, ignored: int = IGNORED_LABEL) -> None:
        super().__init__(column, target, device)
        self._ignored = ignored

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        keep = y != self._ignored if keep is None else _spread(keep, y) & (y != self._ignored)
        return (
            keep.sum()
            if self._weights is None
            else (self._weights[y.long().clamp(0, len(self._weights) - 1)] * keep).sum()
        )

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        logits = _exact(output).movedim(self.target.class_axis, -1)
        return {"prediction": logits.argmax(-1), "probabilities": logits.softmax(-1)}

    def _aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """As one row of logits for each item."""
        logits = output.movedim(self.target.class_axis, -1) if output.ndim > 2 else output
        if (y.shape != logits.shape[:-1] and y.shape != (*logits.shape[:-1], 1)) or logits.shape[-1] < 2:
            raise self._misfit(
                output,
                y,
                "cross_entropy needs one more axis, of at least 2 classes, which is the last unless class_axis names "
                "another. For numbers, set loss='mse'; for yes or no, loss='binary_cross_entropy' or multilabel=True",
            )
        y = y.long() if keep is None else y.long().masked_fill(~_spread(keep, y), self._ignored)
        y = y.reshape(-1)
        return logits.reshape(-1, logits.shape[-1]), y, y != self._ignored

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        weights, smoothing = self._weights_for(output, output.shape[1]), self.target.label_smoothing
        try:
            return F.cross_entropy(
                output, y, weights, ignore_index=self._ignored, reduction="sum", label_smoothing=smoothing
            )
        except IndexError as error:
            raise Refused(
                f"The model gives {output.shape[1]} classes, and {self.column!r} has another index: {error} "
                f"Widen the model, or number the classes from 0 with .encode({self.column!r})."
            ) from None

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        assert keep is not None
        if metric == "accuracy":
            return Mean((output.argmax(1) == y) & keep, keep)
        return Mean((output.topk(min(5, output.shape[1]), sorted=False).indices == y[:, None]) & keep[:, None], keep)

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        chances = _exact(output).softmax(1)
        is_binary = chances.shape[1] == 2 and type(metric).__name__.startswith("Binary")
        return chances[:, 1] if is_binary else chances, y


class Custom(Numbers):
    """The user's function, of the items that count."""

    default_metrics = ()
    built_in = (*_ERRORS, "accuracy")

    def __init__(self, column: str | int, target: Target, device: torch.device) -> None:
        super().__init__(column, target, device)
        if getattr(target.loss, "reduction", None) in ("sum", "batchmean"):
            raise Refused(f"The loss of {column!r} has reduction={target.loss.reduction!r}. Use 'mean' or 'none'.")
        if target.class_weights or target.label_smoothing:
            raise Refused(f"class_weights and label_smoothing are for the built-in losses, and {column!r} has its own.")
        if isinstance(target.loss, nn.Module):
            target.loss.to(device)

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        return _items(y, keep)

    def _aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if isinstance(output, Tensor) and ((*y.shape, 1) == output.shape or (*output.shape, 1) == y.shape):
            output = output.reshape(y.shape)
        if keep is not None and output.shape[: keep.ndim] != keep.shape:
            raise self._misfit(output, y, f"Both must begin like the mask, {list(keep.shape)}")
        return output, y.to(_exact(output).dtype) if y.is_floating_point() else y, keep

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        return _total_of(self.target.loss, output, y, keep)

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if metric != "accuracy":
            return super()._built_in(metric, output, y, keep)
        axis = self.target.class_axis
        true = y.argmax(axis) if y.shape == output.shape else y
        return Mean.of(output.argmax(axis) == true, true != IGNORED_LABEL if keep is None else keep)


def _named(given: Any) -> Any:
    """A function or an object that is named by a dotted path."""
    if dotted.is_spec(given):
        return dotted.build(given)
    found = dotted.find(given) if isinstance(given, str) and "." in given else given
    return found() if isinstance(found, type) else found


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    name = getattr(metric, "__name__", type(metric).__name__).lower()
    return name.removeprefix("binary").removeprefix("multiclass").removeprefix("multilabel")


def _exact(output: Tensor) -> Tensor:
    """Half precision cannot sum many values."""
    return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output


def _spread(keep: Tensor, values: Tensor) -> Tensor:
    return keep.reshape(*keep.shape, *[1] * (values.ndim - keep.ndim))


def _zeroed(values: Tensor, keep: Tensor | None) -> Tensor:
    """Whatever a masked place holds, even NaN, reaches neither the sum nor the gradient."""
    return values if keep is None else values.masked_fill(~_spread(keep, values), 0)


def _items(y: Tensor, keep: Tensor | None) -> Any:
    return len(y) if keep is None else keep.sum()


def _selected(output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    return (output, y) if keep is None else (output[keep], y[keep])


def _total_of(function: Any, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
    """Of a function that gives a mean over the items, or a value for each."""
    output, y = _selected(output, y, keep)
    if not len(y):
        return output.sum()
    values = torch.as_tensor(function(output, y))
    return (_exact(values) if values.is_floating_point() else values.double()).mean() * len(y)
