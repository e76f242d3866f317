"""Tracebacks cut down to what the user wrote and called."""

import os
import traceback
from collections.abc import Sequence

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class WorkerTraceback(Exception):
    """The cause of an exception that was raised on a worker and again in the caller's process."""


def users_part(frames: Sequence[traceback.FrameSummary]) -> str:
    """The frames below Lockstep's last one. If the last is Lockstep's own, all of them."""
    ours = [i for i, frame in enumerate(frames) if frame.filename.startswith(_OURS)]
    return "".join(traceback.format_list(list(frames[max(ours, default=-1) + 1 :] or frames)))


def describe(error: BaseException) -> str:
    """An exception as Python would print it, less the frames that led into the user's code."""
    if isinstance(error.__cause__, WorkerTraceback):
        return str(error.__cause__)
    summary = traceback.TracebackException.from_exception(error)
    whole = "".join(summary.format())
    return whole.replace("".join(summary.stack.format()), users_part(summary.stack), 1)
