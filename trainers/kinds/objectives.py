"""One output of a model against one column: its loss and its metrics, over the items that count."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.datasets.errors import Refused, suggest
from lockstep.trainers.kinds import segments
from lockstep.trainers.kinds.targets import Target, metrics_by_name, resolved
from lockstep.trainers.means import Mean, count_true
from lockstep.trainers.pools import Score


def objective(
    column: str | int, target: Target, holds: str, device: torch.device, judge: type[Objective] | None = None
) -> Objective:
    """For a column that `holds` "float", "int" or "bool". A classifier gives the kind that measures it, as `judge`."""
    default = {Classes: "cross_entropy", Flags: "binary_cross_entropy"}.get(judge)  # type: ignore[arg-type]
    loss = resolved(
        target.loss or default or {"float": "mse", "int": "cross_entropy", "bool": "binary_cross_entropy"}[holds]
    )
    target, is_mean = replace(target, loss=loss), getattr(loss, "reduction", "mean") != "sum"
    if type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss) and is_mean and holds == "int":
        # Their own mean has a count that they do not tell. Log-probabilities are their own logits.
        weights = target.class_weights if loss.weight is None else loss.weight.tolist()
        smoothing = getattr(loss, "label_smoothing", 0.0) or target.label_smoothing
        return Classes(
            column,
            replace(target, class_weights=weights, label_smoothing=smoothing),
            device,
            bool(judge),
            loss.ignore_index,
        )
    if (
        type(loss) is nn.BCEWithLogitsLoss
        and is_mean
        and loss.weight is None
        and getattr(loss.pos_weight, "ndim", 0) < 2
    ):
        weights = target.class_weights if loss.pos_weight is None else loss.pos_weight.reshape(-1).tolist()
        return Flags(column, replace(target, class_weights=weights), device, bool(judge))
    if loss in ("cross_entropy", F.cross_entropy, F.nll_loss) and holds != "float":
        return Classes(column, target, device, bool(judge))
    if loss == "cross_entropy":
        raise Refused(f"cross_entropy needs whole numbers in {column!r}. For soft labels, give loss=F.cross_entropy.")
    if loss in ("binary_cross_entropy", F.binary_cross_entropy_with_logits):
        return Flags(column, target, device, bool(judge))
    if callable(loss):
        return Custom(column, target, device, judge(column, target, device, True) if judge else None)
    if loss not in _ERRORS:
        known = suggest(str(loss), [*_ERRORS, "cross_entropy", "binary_cross_entropy"])
        raise Refused(f"There is no loss {loss!r}. {known}")
    return Numbers(column, target, device)


class Objective:
    """A `keep` mask covers the first axes of the target. The built-in losses and metrics never wait for a GPU."""

    default_metrics: tuple[str, ...] = ()
    built_in: tuple[str, ...] = ()

    def __init__(self, column: str | int, target: Target, device: torch.device, all_metrics: bool = False) -> None:
        self.column, self.target = column, target
        self.judge: Objective = self
        """What measures and predicts."""
        weights = target.class_weights
        self._weights = None if weights is None else torch.tensor(weights, dtype=torch.float64, device=device)
        given = metrics_by_name(self.default_metrics if target.metrics is None else target.metrics)
        self._metrics = {name: name for name in self.built_in if all_metrics} | given
        self._of_maps: dict[str, Any] = {}
        if isinstance(self, Classes | Flags):
            for name in [name for name, metric in self._metrics.items() if segments.takes_maps(metric)]:
                self._of_maps[name] = segments.for_one_hot(self._metrics.pop(name))
        for metric in self._metrics.values():
            if not callable(metric) and metric not in self.built_in:
                raise Refused(f"The loss of {column!r} has no metric {metric!r}. {suggest(str(metric), self.built_in)}")

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        """What the loss is a mean over."""
        return y.numel() if keep is None else count_true(keep) * y.shape[keep.ndim :].numel()

    def measure(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        """The "loss" and the metrics."""
        aligned = self.aligned(output, y, keep)
        loss = Mean(self._total(*aligned), self._aligned_count(*aligned[1:]))
        aligned = aligned if self.judge is self else self.judge.aligned(output, y, keep)
        entries = {"loss": loss, **self.judge._measures(aligned[0].detach(), *aligned[1:], evaluating)}
        if evaluating and self.judge._of_maps:
            maps = self.judge._maps(output.shape, *aligned)
            entries |= {name: Score(metric, *maps) for name, metric in self.judge._of_maps.items()}
        return entries

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        """The columns for `ls.predict`."""
        return {"prediction": output[..., 0] if output.ndim > 1 and output.shape[-1] == 1 else output}

    def aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Nothing is broadcast, since a column against a row would be silently wrong."""
        if output.shape != y.shape:
            if not _same_but_for_a_unit_axis(output, y):
                raise self._misfit(output, y, "They need the same")
            output = output.reshape(y.shape)
        return output, y, keep

    def _aligned_count(self, y: Tensor, keep: Tensor | None) -> Any:
        return self.count(y, keep)

    def _measures(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, str):
                entries[name] = self._built_in(metric, output, y, keep)
            elif not hasattr(metric, "compute"):
                entries[name] = Mean(_total_of(metric, output, y, keep), _items(y, keep))
            elif evaluating and (keep is None or keep.any()):
                entries[name] = Score(metric, *self._scored(metric, *_selected(output, y, keep)))
        return entries

    def class_axis(self, output: Tensor) -> int:
        """Pictures have their channels second, and sequences theirs last."""
        return self._axis_of_classes(output.shape)

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        raise NotImplementedError

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return output.contiguous(), y.contiguous()

    def _maps(self, shape: torch.Size, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        """Where each class is given and where it is due, as rows by classes by places. `shape` is the model's own."""
        raise NotImplementedError

    def _axis_of_classes(self, shape: torch.Size) -> int:
        return (1 if len(shape) > 3 else -1) if self.target.class_axis is None else self.target.class_axis

    def _misfit(self, output: Tensor, y: Tensor, way_out: str) -> Refused:
        return Refused(
            f"The output for {self.column!r} has the shape {list(output.shape)}, "
            f"and the target {list(y.shape)}. {way_out}."
        )

    def _weights_for(self, output: Tensor, classes: int) -> Tensor | None:
        if self._weights is not None and len(self._weights) != classes:
            raise Refused(f"class_weights has {len(self._weights)} entries, and the model gives {classes} classes.")
        return None if self._weights is None else self._weights.to(torch.promote_types(output.dtype, torch.float32))


_ERRORS: dict[str, Any] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}


class Numbers(Objective):
    default_metrics = ("mae", "mse")
    built_in = tuple(_ERRORS)

    def measure(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        output, y, keep = self.aligned(_exact(output), y, keep)
        output, y, count = _zeroed(output, keep), _zeroed(y, keep).to(output.dtype), self.count(y, keep)
        self._known = {self.target.loss: Mean(_ERRORS[self.target.loss](output, y, reduction="sum"), count)}
        return {"loss": self._known[self.target.loss], **self._measures(output.detach(), y, keep, evaluating)}

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        count = self._known[self.target.loss].count
        return self._known.get(metric) or Mean(_ERRORS[metric](output, y, reduction="sum"), count)


class Flags(Objective):
    """Each logit says yes or no."""

    default_metrics = built_in = ("accuracy", "precision", "recall", "f1")
    _is_checked = False

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        chances = super().predict(_exact(output))["prediction"].sigmoid()
        return {"prediction": chances > self.target.threshold, "probabilities": chances}

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        output = _zeroed(_exact(output), keep)
        y = _zeroed(y.to(output.dtype), keep)
        if not self._is_checked:  # Only once, since it waits for a GPU.
            self._check_range(torch.func.debug_unwrap(y))
        y = y + self.target.label_smoothing * (0.5 - y) if self.target.label_smoothing else y
        is_one = output.ndim == 1 or len(self.target.class_weights or ()) == 1
        weights = self._weights_for(output, 1 if is_one else output.shape[self.class_axis(output)])
        if weights is not None:
            weights = weights.view(-1, *[1] * (output.ndim - 1 - self.class_axis(output) % output.ndim))
        return _zeroed(F.binary_cross_entropy_with_logits(output, y, pos_weight=weights, reduction="none"), keep).sum()

    def _check_range(self, y: Tensor) -> None:
        if len(outside := y[(y < 0) | (y > 1)]):
            raise Refused(
                f"binary_cross_entropy needs targets from 0 to 1, and {self.column!r} has {outside[0].item():g}. "
                "Convert them in .map or, in pictures of masks, with mask_values={255: 1}."
            )
        self._is_checked = True

    def _measures(self, output: Tensor, y: Tensor, keep: Tensor | None, evaluating: bool) -> dict[str, Any]:
        self._tally: Any = None
        return super()._measures(output, y, keep, evaluating)

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if self._tally is None:
            threshold = self.target.threshold
            said, true = (
                _zeroed(output > math.log(threshold / (1 - threshold)), keep),
                _zeroed(y if y.dtype == torch.bool else y > 0.5, keep),
            )
            self._tally = *map(count_true, (said & true, said, true)), self.count(y, keep)
        hits, said, true, count = self._tally
        if metric == "accuracy":
            return Mean(count - said - true + 2 * hits, count)
        return Mean(2 * hits, said + true) if metric == "f1" else Mean(hits, said if metric == "precision" else true)

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        # torchmetrics would guess for each micro-batch whether it has logits.
        return _exact(output).sigmoid(), (y > 0.5).long()

    def _maps(self, shape: torch.Size, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        said, true = (
            _zeroed(flags, keep).reshape(shape).long()
            for flags in (_exact(output).sigmoid() > self.target.threshold, y > 0.5)
        )
        if len(shape) < 4 and self.target.class_axis is None:
            return said[:, None], true[:, None]
        return said.movedim(self._axis_of_classes(shape), 1), true.movedim(self._axis_of_classes(shape), 1)


class Classes(Objective):
    """The target holds the index of one class, or -100."""

    default_metrics = ("accuracy",)
    built_in = ("accuracy", "top5")

    def __init__(
        self,
        column: str | int,
        target: Target,
        device: torch.device,
        all_metrics: bool = False,
        ignored: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(column, target, device, all_metrics)
        self._ignored = ignored

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        y = y.long()
        keep = y != self._ignored if keep is None else _spread(keep, y) & (y != self._ignored)
        return keep.sum() if self._weights is None else (self._weights[y.clamp(0, len(self._weights) - 1)] * keep).sum()

    def predict(self, output: Tensor) -> dict[str, Tensor]:
        logits = _exact(output).movedim(self.class_axis(output), -1)
        return {"prediction": logits.argmax(-1), "probabilities": logits.softmax(-1)}

    def aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """As one row of logits for each item."""
        logits = output.movedim(self.class_axis(output), -1) if output.ndim > 2 else output
        if y.is_floating_point() and y.shape == output.shape:  # Soft labels, under a loss of the user's.
            y = y.argmax(self.class_axis(output))
        if (y.shape != logits.shape[:-1] and not _same_but_for_a_unit_axis(y, logits[..., 0])) or logits.shape[-1] < 2:
            raise self._misfit(
                output,
                y,
                "cross_entropy needs one more axis, of at least 2 classes, where class_axis says (the last, or the "
                "second of 4 or more). For numbers, set loss='mse'; "
                "for yes or no, loss='binary_cross_entropy' or multilabel=True",
            )
        y = y.long() if keep is None else torch.where(_spread(keep, y), y.long(), self._ignored)
        logits, y = logits.flatten(0, -2), y.flatten()
        keep = y != self._ignored
        return logits, y, None if keep.is_cpu and count_true(keep) == len(y) else keep

    def _aligned_count(self, y: Tensor, keep: Tensor | None) -> Any:
        return _items(y, keep) if self._weights is None else self.count(y, keep)

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        weights, smoothing = self._weights_for(output, output.shape[1]), self.target.label_smoothing
        try:
            return F.cross_entropy(
                _exact(output), y, weights, ignore_index=self._ignored, reduction="sum", label_smoothing=smoothing
            )
        except IndexError as error:
            raise Refused(
                f"The model gives {output.shape[1]} classes, and {self.column!r} has another index: {error} "
                f"Widen the model, or number the classes from 0 with .encode({self.column!r}) or, in pictures of "
                "masks, with mask_values=."
            ) from None

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if metric == "accuracy":
            right = output.argmax(1) == y
        else:
            right = output.topk(min(5, output.shape[1]), sorted=False).indices == y[:, None]
        return Mean(right if self._ignored < 0 else _zeroed(right, keep), _items(y, keep))

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        chances = _exact(output).softmax(1)
        is_binary = chances.shape[1] == 2 and type(metric).__name__.startswith("Binary")
        return chances[:, 1] if is_binary else chances, y

    def _maps(self, shape: torch.Size, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        places = list(shape)
        classes = torch.arange(places.pop(self._axis_of_classes(shape)), device=y.device)
        said, true = (
            _zeroed(indices[:, None] == classes, keep).reshape(*places, -1).movedim(-1, 1).long()
            for indices in (output.argmax(1), y)
        )
        return said, true


class Custom(Objective):
    """The user's function, of the items that count."""

    built_in = (*_ERRORS, "accuracy")

    def __init__(self, column: str | int, target: Target, device: torch.device, judge: Objective | None) -> None:
        super().__init__(column, replace(target, metrics=()) if judge else target, device)
        self.judge = judge or self
        if getattr(target.loss, "reduction", None) in ("sum", "batchmean"):
            raise Refused(f"The loss of {column!r} has reduction={target.loss.reduction!r}. Use 'mean' or 'none'.")
        if target.class_weights or target.label_smoothing:
            raise Refused(f"class_weights and label_smoothing are for the built-in losses, and {column!r} has its own.")
        if isinstance(target.loss, nn.Module):
            target.loss.to(device)

    def count(self, y: Tensor, keep: Tensor | None) -> Any:
        has_labels = keep is None and may_be_ignored(y) and not isinstance(self.judge, Flags)
        return count_true(y != IGNORED_LABEL) if has_labels else _items(y, keep)

    def aligned(self, output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if isinstance(output, Tensor) and _same_but_for_a_last_axis(output, y):
            output = output.reshape(y.shape)
        if keep is not None and output.shape[: keep.ndim] != keep.shape:
            raise self._misfit(output, y, f"Both must begin like the mask, {list(keep.shape)}")
        return output, y.to(_exact(output).dtype) if y.is_floating_point() or isinstance(self.judge, Flags) else y, keep

    def _total(self, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        if keep is not None or not may_be_ignored(y):
            return _total_of(self.target.loss, output, y, keep)
        # It gets the whole shapes, and passes over -100 as torch's losses do.
        if not (count := self.count(y, keep)):
            return output[:0].sum()
        values = _exact(self.target.loss(output, y))
        total: Tensor = _zeroed(values, y != IGNORED_LABEL).sum() if values.shape == y.shape else values.mean() * count
        return total

    def _built_in(self, metric: str, output: Tensor, y: Tensor, keep: Tensor | None) -> Mean:
        if metric != "accuracy":
            if output.shape != y.shape:
                raise self._misfit(output, y, f"For {metric} they need the same")
            total = _ERRORS[metric](_zeroed(_exact(output), keep), _zeroed(y, keep), reduction="sum")
            return Mean(total, super().count(y, keep))
        axis = self.class_axis(output)
        if output.ndim == 1 or output.shape[axis] < 2 or (y.shape == output.shape and not _are_shares(y, axis, keep)):
            raise self._misfit(
                output, y, "This accuracy is of one class in many. Use ls.Classification with multilabel"
            )
        true = y.argmax(axis) if y.shape == output.shape else y
        return Mean.of(output.argmax(axis) == true, true != IGNORED_LABEL if keep is None else keep)

    def _scored(self, metric: Any, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if ".classification." in type(metric).__module__ and not 0 <= output.min() <= output.max() <= 1:
            raise Refused(
                f"{type(metric).__name__} would guess for each micro-batch whether the outputs for {self.column!r} are "
                "logits. Use ls.Classification, which gives it probabilities under any loss."
            )
        return super()._scored(metric, output, y)


def may_be_ignored(y: Tensor) -> bool:
    """Whether its dtype can hold the label -100."""
    return y.is_signed() and not y.is_floating_point()


def _same_but_for_a_last_axis(output: Tensor, y: Tensor) -> bool:
    return (*y.shape, 1) == output.shape or (*output.shape, 1) == y.shape


def _same_but_for_a_unit_axis(output: Tensor, y: Tensor) -> bool:
    """The last of either or, if the first is a picture, its one channel."""
    is_one_channel = output.ndim > 3 and output.shape == (len(y), 1, *y.shape[1:])
    return is_one_channel or _same_but_for_a_last_axis(output, y)


def _are_shares(y: Tensor, axis: int, keep: Tensor | None) -> bool:
    """Whether they are soft labels, and not several classes each."""
    return bool(_zeroed((y.sum(axis) - 1).abs() > 1e-2, keep).sum() == 0)


def _exact(output: Tensor) -> Tensor:
    """Half precision cannot sum many values."""
    return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output


def _spread(keep: Tensor, values: Tensor) -> Tensor:
    return keep if keep.ndim == values.ndim else keep.reshape(*keep.shape, *[1] * (values.ndim - keep.ndim))


def _zeroed(values: Tensor, keep: Tensor | None) -> Tensor:
    """Whatever a masked place holds, even NaN, reaches neither the sum nor the gradient."""
    return values if keep is None else torch.where(_spread(keep, values), values, False)


def _items(y: Tensor, keep: Tensor | None) -> Any:
    return len(y) if keep is None else count_true(keep)


def _selected(output: Tensor, y: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    return (output, y) if keep is None else (output[keep], y[keep])


def _total_of(function: Any, output: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
    """Of a function that gives a mean over the items, or a value for each."""
    output, y = _selected(output, y, keep)
    if not len(y):
        return output.sum()
    values = torch.as_tensor(function(output, y))
    return (_exact(values) if values.is_floating_point() else values.double()).mean() * len(y)
