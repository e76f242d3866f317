"""The Trainer for classes: one for each row, or any number."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field as Limits
from pydantic import NonNegativeFloat
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.kinds.confusion import ConfusionMatrix
from lockstep.trainers.kinds.inputs import Batch
from lockstep.trainers.kinds.objectives import Classes, Flags, Objective
from lockstep.trainers.kinds.supervised import Supervised
from lockstep.trainers.kinds.targets import Target
from lockstep.trainers.pools import Collect

_PAIRS = "confusion"


class Classification(Supervised):
    """The model gives a logit for each class."""

    multilabel: Annotated[bool, "a row has any number of classes, as a 0 or 1 for each"] = False
    label_smoothing: Annotated[float, Limits(ge=0, lt=1), "the part of each label that is spread over all classes"] = (
        0.0
    )
    class_weights: Annotated[list[NonNegativeFloat] | None, "each class's weight in the loss"] = None
    class_names: Annotated[list[str] | None, "the names in order of index, if the data has none"] = None
    threshold: Annotated[float, Limits(gt=0, lt=1), "in multilabel, the probability above which a class is given"] = 0.5

    def summarize(self, split: str, results: dict[str, Any]) -> dict[str, Any]:
        summary = super().summarize(split, results)
        for prefix, one in self._prefixed().items():
            if prefix + _PAIRS in results:
                summary[prefix + _PAIRS] = ConfusionMatrix(results[prefix + _PAIRS], self._names(one))
        return summary

    def _objective(
        self, column: Column, target: Target, known: Mapping[Column, str], device: torch.device, predicting: bool
    ) -> Objective:
        target = replace(
            target,
            class_weights=target.class_weights or self.class_weights,
            label_smoothing=target.label_smoothing or self.label_smoothing,
            threshold=self.threshold if target.threshold == Target.threshold else target.threshold,
        )
        return super()._objective(
            column, target, {column: "int"} | dict(known) if predicting else known, device, predicting
        )

    def _judge(self) -> type[Objective]:
        return Flags if self.multilabel else Classes

    def _measure(self, one: Objective, output: Tensor, batch: Batch, evaluating: bool) -> dict[str, Any]:
        entries = super()._measure(one, output, batch, evaluating)
        if evaluating:
            self._class_names(one, output)
        if evaluating and isinstance(one.judge, Classes) and output.ndim == 2:
            logits, y, keep = one.judge.aligned(output, batch[one.column], self._keep(one, batch))
            entries[_PAIRS] = Collect(
                torch.stack([y if keep is None else y.masked_fill(~keep, -1), logits.argmax(1)], 1)
            )
        return entries

    def _class_names(self, one: Objective, output: Tensor) -> list[Any] | None:
        classes = output.shape[one.class_axis(output)] if output.ndim > 1 else 1
        if self.class_names is not None and len(self.class_names) != classes:
            raise Refused(f"class_names has {len(self.class_names)} names, and the model gives {classes} classes.")
        return self._names(one)

    def _names(self, one: Objective) -> list[Any] | None:
        return self.class_names or (self._fitted("classes").get(one.column) if isinstance(one.judge, Classes) else None)
