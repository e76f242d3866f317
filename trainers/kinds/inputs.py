"""How the columns of a batch become the arguments of a model, and where they are padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.trainers import declarations, misfits
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column

Batch = Mapping[Any, Any]
Entry = Column | list[Column]
"""One argument: a column, or several side by side."""


class Inputs:
    """Entries go by name if the model has a parameter for each, and otherwise by position."""

    def __init__(
        self, entries: Sequence[Entry], parameters: list[str], batch: Batch, floats: set[str], indices: set[str]
    ) -> None:
        """`floats` names the columns that held floats in training, which a text file may lose, and `indices` those
        that the model looks up. Both are in lower case."""
        self._floats, self._indices = floats, indices
        self.entries: list[Entry] = [
            [columns.spelled(c, batch, "inputs") for c in entry]
            if isinstance(entry, list)
            else columns.spelled(entry, batch, "inputs")
            for entry in entries
        ]
        self._by_name = (
            all(isinstance(entry, str) and entry in parameters for entry in entries)
            and list(entries) != parameters[: len(entries)]
        )
        names: Sequence[Any] = entries if self._by_name else parameters
        self._roles: dict[str, Any] = dict(zip(names, self.entries, strict=False))
        self._open = [name for name in ("lengths", "attention_mask") if name in parameters and name not in self._roles]
        self._dtype: torch.dtype | None = None

    def call(self, model: Any, batch: Batch) -> Any:
        dtype = self._dtype = self._dtype or columns.model_dtype(model)
        arguments = [self._argument(entry, batch, dtype) for entry in self.entries]
        keywords = dict(zip(self._roles, arguments, strict=True)) if self._by_name else {}
        real = self.real(batch) if self._open else None
        if "attention_mask" in self._open and real is not None:
            keywords["attention_mask"] = real.long()
        if "lengths" in self._open:
            timed = batch[self._timed(batch)]
            keywords["lengths"] = (timed.new_ones(timed.shape[:2], dtype=torch.bool) if real is None else real).sum(1)
        try:
            return model(*() if self._by_name else arguments, **keywords)
        except misfits.ERRORS as error:
            given = ", ".join(map(misfits.outline, self.entries, arguments, strict=False))
            misfits.note(error, f"The model was given {given}. If it expects others, change it or the field inputs.")
            raise

    def real(self, batch: Batch) -> Tensor | None:
        """The mask of the frames that are not padding, if the batch tells."""
        lengths, mask = (self._roles.get(name, name) for name in ("lengths", "attention_mask"))
        if not isinstance(mask, list) and mask in batch:
            found: Tensor = batch[mask].bool()
            return found
        for name in self._candidates(batch):
            if f"{name}_lengths" in batch:
                return within(batch[f"{name}_lengths"], batch[name])
        has_lengths = not isinstance(lengths, list) and lengths in batch
        return within(batch[lengths], batch[self._timed(batch)]) if has_lengths else None

    def _argument(self, entry: Entry, batch: Batch, dtype: torch.dtype) -> Any:
        if not isinstance(entry, list):
            was_float = isinstance(batch[entry], Tensor) and str(entry).casefold() in self._floats
            return batch[entry].to(dtype) if was_float else columns.as_input(batch[entry], dtype)
        if texts := [name for name in entry if not isinstance(batch[name], Tensor)]:
            raise Refused(f"The input {texts[0]!r} holds no numbers. Add .encode({texts[0]!r}), or leave it out.")
        if self._indices and all(str(name).casefold() in self._indices for name in entry):
            dtype = torch.int64
        return torch.cat([batch[name].reshape(len(batch[name]), -1).to(dtype) for name in entry], 1)

    def _candidates(self, batch: Batch) -> list[Column]:
        """All columns, where the user's own `forward` chooses among them."""
        return [entry for entry in self.entries if not isinstance(entry, list)] or list(batch)

    def _timed(self, batch: Batch) -> Column:
        """The first of the inputs with the most axes."""
        return max(self._candidates(batch), key=lambda name: getattr(batch[name], "ndim", 0))


def parameters_of(model: Any) -> list[str]:
    """Those of its `forward` that can be given by position or by name."""
    if isinstance(model, torch.jit.ScriptModule):
        return [argument.name for argument in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    parameters = declarations.signature(getattr(model, "_orig_mod", model).forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def within(lengths: Tensor, padded: Tensor) -> Tensor:
    return torch.arange(padded.shape[1], device=padded.device) < lengths.reshape(-1, 1)
