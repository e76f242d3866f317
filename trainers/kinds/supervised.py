"""Trainers that fit a model's outputs to columns of the data."""

import inspect
import math
from collections import abc
from dataclasses import replace
from types import MethodType
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.datasets.errors import Refused
from lockstep.trainers import declarations
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.kinds.inputs import Batch, Inputs, parameters_of, within
from lockstep.trainers.kinds.objectives import Classes, Custom, Flags, Objective, may_be_ignored, objective
from lockstep.trainers.kinds.targets import Target
from lockstep.trainers.trainer import Trainer


class Layout(NamedTuple):
    """What the fields come to for the model and the data at hand."""

    inputs: Inputs
    objectives: list[Objective]


class _Seen:
    """What the training columns hold. It is saved, since data to predict has no targets to tell their kind by."""

    def __init__(self) -> None:
        self.contents: dict[Column, str] = {}
        self.layout: Layout | None = None
        self.is_from_training = False
        """Of the layout. Otherwise the first evaluation made it, whose columns may have other dtypes."""

    def state_dict(self) -> dict[Column, str]:
        return self.contents

    def load_state_dict(self, state: dict[Column, str]) -> None:
        self.contents, self.layout, self.is_from_training = state, None, False


class Supervised(Trainer):
    """Gives the model the `inputs`, and fits each of its outputs to one of the `targets`."""

    inputs: Annotated[
        Column | list[Column | list[Column]] | None, "the model's arguments; a list in it is one tensor"
    ] = None
    targets: Annotated[Column | list[Column] | dict[Column, Target] | None, "the columns to predict"] = None
    loss: Annotated[Any, "mse, mae, huber, cross_entropy, binary_cross_entropy or a function"] = None
    metrics: Annotated[Any, "names of metrics, functions or torchmetrics objects"] = None

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._seen = _Seen()

    def forward(self, model: Any, batch: Any) -> Any:
        """Calls the model, and gives its outputs: a tensor, or a tuple or dict with one for each target."""
        self._begin(model, named := columns.by_name(batch))
        return self._layout.inputs.call(model, named)

    def step(self, model: Any, batch: Any) -> dict[str, Any]:
        named = columns.by_name(batch)
        objectives = self._begin(model, named)
        entries: dict[str, Any] = {"loss": 0}
        for one, output in zip(objectives, self._matched(self.forward(model, batch), objectives), strict=True):
            own = self._measure(one, output, named, not torch.is_grad_enabled())
            weight = one.target.weight
            entries["loss"] += own["loss"] if weight == 1 else weight * own["loss"]
            entries |= (
                {f"{one.column}_{n}": v for n, v in own.items()}
                if len(objectives) > 1
                else {n: v for n, v in own.items() if n != "loss"}
            )
        return entries

    def predict_step(self, model: Any, batch: Any) -> dict[str, Any]:
        named = columns.by_name(batch)
        objectives = self._begin(model, named, predicting=True)
        written: dict[str, Any] = {}
        for one, output in zip(objectives, self._matched(self.forward(model, batch), objectives), strict=True):
            own: dict[str, Any] = one.judge.predict(output)
            if scale := self._fitted("scales").get(one.column):
                shape = (-1, *[1] * (own["prediction"].ndim - 2))
                mean, std = (
                    torch.tensor(scale[key], dtype=torch.float64, device=output.device).view(shape)
                    for key in ("mean", "std")
                )
                own["prediction"] = own["prediction"] * std + mean
            own = self._without_padding(one, own, named)
            if isinstance(one.judge, Classes | Flags) and (names := self._class_names(one, output)):
                own = {"prediction": own["prediction"], "class": _names_of(own["prediction"], names), **own}
            written |= {(f"{one.column}_{n}" if len(objectives) > 1 else n): v for n, v in own.items()}
        return written

    def summarize(self, split: str, results: dict[str, Any]) -> dict[str, Any]:
        """Where no class was given, or none was due, these are 0 and not the mean of nothing."""
        names = [prefix + name for prefix in self._prefixed() for name in ("precision", "recall", "f1")]
        return {name: 0.0 for name in names if isinstance(results.get(name), float) and math.isnan(results[name])}

    def _prefixed(self) -> dict[str, Objective]:
        """By what the names of its metrics begin with."""
        objectives = self._seen.layout.objectives if self._seen.layout else []
        return {f"{one.column}_" if len(objectives) > 1 else "": one for one in objectives}

    def _count_losses(self, batch: Any) -> list[Any] | None:
        if type(self).step is not Supervised.step:
            return None
        named = columns.by_name(batch)
        return [one.count(named[one.column], self._keep(one, named)) for one in self._layout.objectives]

    def _unneeded_to_predict(self, names: list[str]) -> list[str]:
        if any(
            not getattr(type(self), name).__module__.startswith("lockstep.") for name in ("forward", "predict_step")
        ):
            return []
        given = [self.targets] if isinstance(self.targets, Column) else self.targets or ()
        listed = self.inputs if isinstance(self.inputs, list) else [self.inputs]
        inputs = {c for entry in listed for c in (entry if isinstance(entry, list) else [entry])}
        targets = {str(column).casefold() for column in given or columns.TARGETS if column not in inputs}
        return [name for name in names if name.casefold() in targets]

    @property
    def _layout(self) -> Layout:
        assert self._seen.layout
        return self._seen.layout

    def _begin(self, model: Any, batch: Batch, predicting: bool = False) -> list[Objective]:
        seen = self._seen
        if torch.is_grad_enabled() and not seen.is_from_training:
            seen.contents, seen.layout, seen.is_from_training = {}, None, True
        seen.layout = seen.layout or self._lay_out(model, batch, predicting)
        return seen.layout.objectives

    def _lay_out(self, model: Any, batch: Batch, predicting: bool) -> Layout:
        seen, parameters = self._seen, parameters_of(model)
        found = columns.contents(batch)
        seen.contents = seen.contents or found
        trained = {str(name).casefold(): holds for name, holds in seen.contents.items()}
        known = (
            seen.contents
            if predicting
            else {name: trained.get(str(name).casefold(), holds) for name, holds in found.items()}
        )
        device = next((values.device for values in batch.values() if isinstance(values, Tensor)), torch.device("cpu"))
        objectives = [
            self._objective(column, target, known, device, predicting)
            for column, target in self._targets(known).items()
        ]
        entries: Any = [self.inputs] if isinstance(self.inputs, Column) else self.inputs
        if entries is None and type(self).forward is Supervised.forward:
            taken = [name for one in objectives for name in (one.column, one.target.mask) if name is not None]
            entries = columns.default_inputs(known, taken, parameters)
        floats = {str(name).casefold() for name, holds in known.items() if holds == "float"}
        embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in model.modules())
        indices = {str(name).casefold() for name in self._fitted("classes")} if embeds else set()
        return Layout(Inputs(entries or [], parameters, batch, floats, indices), objectives)

    def _targets(self, known: abc.Mapping[Column, str]) -> dict[Column, Target]:
        given = columns.default_target(known, self._seen.contents) if self.targets is None else self.targets
        targets = (
            given if isinstance(given, dict) else dict.fromkeys(given if isinstance(given, list) else [given], Target())
        )
        if not targets:
            raise Refused("targets is empty. Name at least one column.")
        # A loss may be written as a method.
        is_method = inspect.isfunction(self.loss) and [*declarations.signature(self.loss).parameters][:1] == ["self"]
        loss = MethodType(self.loss, self) if is_method else self.loss
        return {
            c: replace(
                t, loss=loss if t.loss is None else t.loss, metrics=self.metrics if t.metrics is None else t.metrics
            )
            for c, t in targets.items()
        }

    def _objective(
        self, column: Column, target: Target, known: abc.Mapping[Column, str], device: torch.device, predicting: bool
    ) -> Objective:
        column = column if predicting and column not in known else columns.spelled(column, known, "targets")
        if known.get(column) == "other":
            raise Refused(
                f"The target {column!r} holds no numbers. If it has the names of classes, add .encode({column!r})."
            )
        holds = known.get(column) or ("int" if column in self._fitted("classes") else "float")
        return objective(column, target, holds, device, self._judge())

    def _judge(self) -> type[Objective] | None:
        """The kind of metrics, if it does not follow from the loss."""
        return None

    def _matched(self, outputs: Any, objectives: list[Objective]) -> list[Tensor]:
        wanted = [one.column for one in objectives]
        if isinstance(outputs, abc.Mapping):
            if len(wanted) == 1 and wanted[0] not in outputs and "logits" in outputs:  # As from Hugging Face.
                return [outputs["logits"]]
            if set(outputs) != set(wanted):
                raise Refused(f"The model returned the outputs {list(outputs)}, and the targets are {wanted}.")
            outputs = [outputs[column] for column in wanted]
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        if len(outputs) != len(wanted):
            raise Refused(
                f"The model returned {len(outputs)} output{'s' * (len(outputs) != 1)}, and there "
                f"{'is 1 target' if len(wanted) == 1 else f'are {len(wanted)} targets'}: {wanted}. Return one for each."
            )
        for output in outputs:
            if not isinstance(output, Tensor):
                raise Refused(f"The model returned a {type(output).__name__}. Return a tensor for each target.")
        return list(outputs)

    def _measure(self, one: Objective, output: Tensor, batch: Batch, evaluating: bool) -> dict[str, Any]:
        if one.column not in batch:
            raise Refused(f"One data set has the target {one.column!r}, and another has only {list(batch)}.")
        return one.measure(output, batch[one.column], self._keep(one, batch), evaluating)

    def _keep(self, one: Objective, batch: Batch) -> Tensor | None:
        """Where the target counts."""
        y, keep = batch[one.column], None
        for name, mask in self._masks(one, batch).items():
            mask = mask[..., 0] if mask.shape == (*y.shape, 1) else mask
            if mask.shape != y.shape[: mask.ndim]:
                raise Refused(
                    f"{name!r} has the shape {list(mask.shape)}, which does not fit {one.column!r}, {list(y.shape)}."
                )
            if keep is not None:
                axes = max(keep.ndim, mask.ndim)
                mask, keep = (m.reshape(*m.shape, *[1] * (axes - m.ndim)) for m in (mask, keep))
            keep = mask.bool() if keep is None else keep & mask.bool()
        return keep

    def _masks(self, one: Objective, batch: Batch) -> dict[Column, Tensor]:
        masks = (
            {} if one.target.mask is None else {one.target.mask: batch[columns.spelled(one.target.mask, batch, "mask")]}
        )
        if (name := f"{one.column}_lengths") in batch:
            masks[name] = within(batch[name], batch[one.column])
        # A function that has no mask keeps its shapes, and cross-entropy sees to -100 itself.
        if may_be_ignored(y := batch[one.column]) and (isinstance(one, Flags) or (masks and isinstance(one, Custom))):
            masks[IGNORED_LABEL] = y != IGNORED_LABEL
        return masks

    def _without_padding(self, one: Objective, written: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        return written

    def _class_names(self, one: Objective, output: Tensor) -> list[Any] | None:
        return self._fitted("classes").get(one.column) if isinstance(one.judge, Classes) else None

    def _fitted(self, name: str) -> abc.Mapping[Any, Any]:
        fitted = getattr(self, name, None)  # A subclass may have its own use for the name.
        return fitted if isinstance(fitted, abc.Mapping) else {}


class Masked(Supervised):
    """Each target counts only where its mask is not zero: its own `mask`, the column `NAME_mask`, or `mask`."""

    def _objective(
        self, column: Column, target: Target, known: abc.Mapping[Column, str], device: torch.device, predicting: bool
    ) -> Objective:
        masks = [name for name in (f"{column}_mask", "mask") if name in known]
        if target.mask is None and not masks and not predicting:
            raise Refused(
                f"The target {column!r} has no mask. Add the column '{column}_mask', or name one in its ls.Target."
            )
        mask = next(iter(masks), None) if target.mask is None else target.mask
        return super()._objective(column, replace(target, mask=mask), known, device, predicting)


def _names_of(predicted: Any, names: list[Any]) -> Any:
    """Of indices, or of the classes that are flagged, in any nesting."""
    if isinstance(predicted, list) or predicted.ndim > 1 + (predicted.dtype == torch.bool):
        return [_names_of(row, names) for row in predicted]
    if predicted.dtype != torch.bool:
        return [names[index] if index < len(names) else None for index in predicted.tolist()]
    rows = predicted.reshape(len(predicted), -1).tolist()
    return [[name for name, flag in zip(names, row, strict=False) if flag] for row in rows]
