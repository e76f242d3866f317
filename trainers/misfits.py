"""Adds to an error from the user's code what that code was given, since torch names no column."""

from collections.abc import Mapping
from typing import Any

from torch import OutOfMemoryError, Tensor

from lockstep.datasets.errors import LockstepError, suggest

ERRORS = (RuntimeError, ValueError, TypeError, LookupError)
"""Those that a wrong shape, dtype or name may raise."""

_MOST_COLUMNS = 12


def outline(name: Any, value: Any) -> str:
    """Like `'x' as float32 [16, 5]`."""
    if isinstance(value, Tensor):
        return f"{name!r:.200} as {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"{name!r:.200} as a {type(value).__name__}"


def note(error: Exception, text: str) -> None:
    """The innermost note is the most exact, and Lockstep's own errors and a full memory need none."""
    if not isinstance(error, LockstepError | OutOfMemoryError) and not getattr(error, "__notes__", None):
        error.add_note(text)


def note_batch(error: Exception, batch: Any) -> None:
    """For an error in a method of the Trainer that was given this batch."""
    named = (
        batch if isinstance(batch, Mapping) else dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))
    )
    if isinstance(error, KeyError):
        if isinstance(key := next(iter(error.args), None), str) and key not in named:
            note(error, f"The batch has no column {key!r}. {suggest(key, map(str, named))}")
        return
    found = [outline(name, value) for name, value in named.items()]
    found[_MOST_COLUMNS:] = [f"{len(found) - _MOST_COLUMNS} more"] * (len(found) > _MOST_COLUMNS)
    note(error, f"The batch has {', '.join(found)}. If the model or the loss expects others, change it or the data.")
