"""The errors that Lockstep raises. They live in the lowest layer so that every layer can use them."""

import difflib
from collections.abc import Iterable


class LockstepError(Exception):
    """An error whose message gives the cause and the way out, with no need for a traceback."""


class Refused(LockstepError, ValueError):
    """A Trainer, an option, some data or a directory cannot be used as given."""


class RunFailed(LockstepError, RuntimeError):
    """A run cannot go on: it diverged, lost its workers, or could not write."""


class NoRoom(RunFailed):
    """The cluster has no place for the workers."""


def fill_advice(column: str) -> str:
    """The ways out of a gap among numbers."""
    return (
        f"Give fill={{{column!r}: 0}} or another value; or fill={{{column!r}: math.nan}} and then "
        ".standardize(..., missing='mean') or .encode; or leave the column out with columns=[...]."
    )


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There is: {', '.join(names)}."
