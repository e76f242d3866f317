"""The Trainer for inputs of different lengths."""

import inspect
from typing import Any

import torch
from torch import Tensor

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.kinds.supervised import Batch, Supervised, within
from lockstep.trainers.kinds.targets import Classes, Objective


class Sequence(Supervised):
    """For inputs of different lengths, with a target for each frame or token. Padding counts nowhere.

    If the model's `forward` has a parameter `lengths` or `attention_mask`, it is given that.
    """

    def forward(self, model: Any, batch: Any) -> Any:
        named = columns.by_name(batch)
        arguments, given = self._arguments(model, named), self._layout(named).inputs
        if "_unfilled" not in vars(self):
            vars(self)["_unfilled"] = _parameters(model)[len(given) :]
        unfilled, keywords = vars(self)["_unfilled"], {}
        if "lengths" in unfilled:
            lengths, first = self._lengths(named), arguments[0]
            keywords["lengths"] = (
                first.new_full([len(first)], first.shape[1], dtype=torch.int64) if lengths is None else lengths
            )
        if "attention_mask" in unfilled and (real := self.real(named)) is not None:
            keywords["attention_mask"] = real.long()
        return model(*arguments, **keywords)

    def _first_input(self, batch: Batch) -> Any:
        """With a `forward` of the user's and no `inputs`, the first column that has a time axis."""
        timed = [name for name, values in batch.items() if getattr(values, "ndim", 0) > 1]
        first: Any = next(name for name in (*self._layout(batch).inputs, *timed, None) if not isinstance(name, list))
        return first

    def _lengths(self, batch: Batch) -> Tensor | None:
        for name in (f"{self._first_input(batch)}_lengths", "lengths", "attention_mask"):
            if name in batch:
                lengths: Tensor = batch[name].sum(1) if name == "attention_mask" else batch[name]
                return lengths
        return None

    def real(self, batch: Batch) -> Tensor | None:
        """The mask of the frames that are not padding, if there is any padding."""
        batch = columns.by_name(batch)
        if "attention_mask" in batch:
            mask: Tensor = batch["attention_mask"].bool()
            return mask
        if (lengths := self._lengths(batch)) is None:
            return None
        first = self._first_input(batch)
        return within(lengths, batch[first])

    def _masks(self, one: Objective, batch: Batch) -> dict[Column, Tensor]:
        masks, y = super()._masks(one, batch), batch[one.column]
        real = self.real(batch) if y.ndim > 1 and f"{one.column}_lengths" not in batch else None
        if real is not None and real.shape == y.shape[:2]:  # Otherwise the target is one for the whole sequence.
            masks["lengths"] = real
        if y.ndim > 1 and y.dtype == torch.int64 and not isinstance(one, Classes):
            masks[IGNORED_LABEL] = y != IGNORED_LABEL
        return masks

    def _without_padding(self, written: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        real = self.real(batch)
        if real is None or written["prediction"].shape[:2] != real.shape:
            return written
        sizes = real.sum(1).tolist()
        return {name: list(values[real].split(sizes)) for name, values in written.items()}


def _parameters(model: Any) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        return [argument.name for argument in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    return list(inspect.signature(getattr(model, "_orig_mod", model).forward).parameters)
