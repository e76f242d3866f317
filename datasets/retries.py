"""Sits out the errors of an object store that pass: throttling, an outage, a broken connection."""

import random
import re
import sys
import time
from collections.abc import Callable
from contextvars import Context, ContextVar

from lockstep.datasets.errors import Refused

PATIENCE_SECONDS = 300.0
_LONGEST_PAUSE = 10.0
# pyarrow has one exception class for all of these, and names the kind in its text.
_PASSING = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT|NETWORK_CONNECTION"
    r"|UNKNOWN \(HTTP status (5\d\d|429)\))"
)
_has_answered = False
guard: ContextVar[Callable[[], None] | None] = ContextVar("guard", default=None)
"""Raises if this thread may write no longer. A lease can pass to another start during an outage."""


class Patience:
    """For the tries of one operation."""

    def __init__(self, has_answered: bool = True) -> None:
        """A store that has never answered, and cannot be reached, more likely has a wrong address."""
        self._has_answered = has_answered
        self._pause, self._until = 0.25, 0.0

    def outlast(self, error: Exception) -> None:
        """Wait for the next try, or raise the error."""
        kind = _PASSING.search(str(error))
        if not kind or (kind[1] == "NETWORK_CONNECTION" and not self._has_answered):
            raise error
        if not self._until:
            self._until = time.monotonic() + PATIENCE_SECONDS
            print(f"The object store failed with {kind[1]}. Trying again.", file=sys.stderr, flush=True)
        if time.monotonic() > self._until:
            raise error
        time.sleep(self._pause * random.SystemRandom().uniform(0.5, 1))  # The global generator is the run's.
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if check := guard.get():
            Context().run(check)  # Its own tries are not guarded.


def patiently[T](operation: Callable[[], T]) -> T:
    """The result of an operation on an object store that does no harm when it is repeated."""
    global _has_answered
    patience = Patience(_has_answered)
    while True:
        try:
            result = operation()
        except (OSError, Refused) as error:
            patience.outlast(error)
        else:
            _has_answered = True
            return result
