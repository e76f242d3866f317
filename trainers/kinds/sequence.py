"""The Trainer for inputs of different lengths."""

from typing import Any

from torch import Tensor

from lockstep.datasets.batches import IGNORED_LABEL
from lockstep.datasets.errors import Refused
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.kinds.inputs import Batch
from lockstep.trainers.kinds.objectives import Classes, Objective, may_be_ignored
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
        for name in (f"{one.column}_mask", "mask") if one.target.mask is None else ():
            if name in batch and name != one.column and batch[name].ndim <= y.ndim:
                masks[name] = batch[name]
        may_be_frames = y.ndim > 1 and f"{one.column}_lengths" not in batch
        real = inputs.real(batch) if may_be_frames else None
        if real is not None and real.shape == y.shape[:2]:
            masks["lengths"] = real
        elif real is not None and y.shape[1] > 1:
            raise Refused(
                f"The inputs have {real.shape[1]} frames, and {one.column!r} has {y.shape[1]}. Give it a column "
                f"'{one.column}_lengths' or, if it is one target for the whole sequence, use ls.Supervised."
            )
        if may_be_ignored(y) and not isinstance(one, Classes):
            masks[IGNORED_LABEL] = y != IGNORED_LABEL
        return masks

    def _without_padding(self, one: Objective, written: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        inputs, trained = self._layout.inputs, self._seen.contents
        real = inputs.real(batch)
        if real is None:
            return written
        if f"{one.column}_lengths" in trained and written["prediction"].ndim == 1:  # A single frame lost its axis.
            written = {name: values[:, None] for name, values in written.items()}
        if written["prediction"].shape[:2] != real.shape:
            return written
        sizes = real.sum(1).tolist()
        return {name: list(values[real].split(sizes)) for name, values in written.items()}
