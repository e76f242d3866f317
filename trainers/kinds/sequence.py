"""The Trainer for inputs of different lengths."""

from typing import Any

import torch
from torch import Tensor

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.datasets.errors import Refused
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.kinds.inputs import Batch
from lockstep.trainers.kinds.objectives import Classes, Objective
from lockstep.trainers.kinds.supervised import Layout, Supervised


class Sequence(Supervised):
    """For inputs of different lengths, with a target for each frame or token. Padding counts nowhere."""

    def real(self, batch: Any) -> Tensor | None:
        """The mask of the frames that are not padding, if there is any padding."""
        return self._layout.inputs.real(columns.by_name(batch))

    def _lay_out(self, model: Any, batch: Batch, predicting: bool) -> Layout:
        layout = super()._lay_out(model, batch, predicting)
        if not predicting and hasattr(model, "generate") and "input_ids" in batch:
            for one in layout.objectives:
                tokens, y = batch["input_ids"], batch[one.column]
                if (
                    y.shape == tokens.shape
                    and (counted := y != IGNORED_LABEL).any()
                    and y[counted].equal(tokens[counted])
                ):
                    raise Refused(
                        f"{one.column!r} equals input_ids, so the model would learn to copy its input. "
                        "ls.Sequence shifts nothing: give each token the next one as its target."
                    )
        return layout

    def _masks(self, one: Objective, batch: Batch) -> dict[Column, Tensor]:
        masks, y, inputs = super()._masks(one, batch), batch[one.column], self._layout.inputs
        if y.ndim == 1 or y.shape[1] == 1:
            return masks
        for name in (f"{one.column}_mask", "mask") if one.target.mask is None else ():
            if name in batch and name != one.column:
                masks[name] = batch[name]
        # Where Lockstep pads, a target for each frame has lengths of its own.
        if (
            f"{one.column}_lengths" not in batch
            and inputs.padded_here(batch) is None
            and (real := inputs.real(batch)) is not None
        ):
            if real.shape != y.shape[:2]:
                raise Refused(
                    f"The inputs have {real.shape[1]} frames, and {one.column!r} has {y.shape[1]}. Give it a column "
                    f"'{one.column}_lengths' or, if it is one target for the whole sequence, use ls.Supervised."
                )
            masks["lengths"] = real
        if y.dtype == torch.int64 and not isinstance(one, Classes):
            masks[IGNORED_LABEL] = y != IGNORED_LABEL
        return masks

    def _without_padding(self, one: Objective, written: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        inputs, trained = self._layout.inputs, self._seen.contents
        is_whole = (
            one.column in trained and f"{one.column}_lengths" not in trained and inputs.padded_here(batch) is not None
        )
        real = inputs.real(batch)
        if is_whole or real is None or written["prediction"].shape[:2] != real.shape:
            return written
        sizes = real.sum(1).tolist()
        return {name: list(values[real].split(sizes)) for name, values in written.items()}
