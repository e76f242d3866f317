"""Which columns of a batch are the inputs and which the targets, where the user has not said."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.datasets.errors import Refused, suggest

Column = str | int
"""A name or, in a batch that is a tuple, a place."""

TARGETS = ("label", "labels", "target", "targets", "y")


def by_name(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    return dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))


def contents(batch: Mapping[Any, Any]) -> dict[Column, str]:
    """What each column holds: "float", "int", "bool" or "other"."""
    return {name: _holds(values) for name, values in batch.items()}


def spelled(column: Column, known: Mapping[Column, Any], role: str) -> Column:
    """The column as the batch has it, whose letter case may be a spreadsheet's."""
    alike = [name for name in known if str(name).casefold() == str(column).casefold()]
    if column not in known and len(alike) != 1:
        raise Refused(f"The data has no column {column!r} for the {role}. {suggest(str(column), map(str, known))}")
    return column if column in known else alike[0]


def default_target(known: Mapping[Column, str], trained: Mapping[Column, str] = {}) -> Column:
    """Data that lacks it gets that of the training data, so that the error can name what is missing."""
    if all(isinstance(name, int) for name in known):
        return len(known) - 1
    own, usual = ([name for name in names if str(name).lower() in TARGETS] for names in (known, trained))
    found = own or usual
    if len(found) != 1:
        raise Refused(f"Which of the columns {list(known)} is to be predicted? Name it in the field targets.")
    return found[0]


def default_inputs(
    known: Mapping[Column, str], taken: Sequence[Column], parameters: Sequence[str] = ()
) -> list[Column]:
    """All the rest of a tuple. Of named columns the only one left, or those that the model names: an id is no input."""
    rest = [name for name, holds in known.items() if name not in taken and (holds != "other" or isinstance(name, int))]
    rest = [name for name in rest if not str(name).endswith(("_lengths", "_mask")) and name not in ("lengths", "mask")]
    if not rest or (len(rest) > 1 and isinstance(rest[0], str) and not set(rest) <= set(parameters)):
        raise Refused(
            f"Which of the columns {[name for name in known if name not in taken]} does the model take? Name them in "
            "the field inputs: ['a', 'b'] gives it two arguments, and [['a', 'b']] one with both side by side."
        )
    return rest


def model_dtype(model: torch.nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def as_input(values: Any, dtype: torch.dtype) -> Any:
    """Floats get the model's dtype, since NumPy and text files give float64."""
    return values.to(dtype) if isinstance(values, Tensor) and values.is_floating_point() else values


def _holds(values: Any) -> str:
    if isinstance(values, Tensor):
        return "float" if values.is_floating_point() else "bool" if values.dtype == torch.bool else "int"
    kind = np.asarray(values).dtype.kind if isinstance(values, np.ndarray | np.generic | int | float) else ""
    return {"f": "float", "i": "int", "u": "int", "b": "bool"}.get(kind, "other")
