"""Ctrl-C and SIGTERM as requests to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

NOTICE = "Stopping after this step, to save. Ctrl-C now ends the run without saving."
_CAUGHT = (signal.SIGINT, signal.SIGTERM)


class Signals:
    """Remembers the first signal. A second Ctrl-C ends the run without saving."""

    def __init__(self, quiet: bool = False) -> None:
        """If it is `quiet`, the caller shows `NOTICE`."""
        self._quiet = quiet
        self.received: int | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in _CAUGHT}
        self.install()
        try:
            yield
        finally:
            if _in_main_thread():
                for number, handler in before.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """Set the handlers, again if a library has replaced them."""
        if _in_main_thread():
            for number in _CAUGHT:
                signal.signal(number, self._handle)

    def request_stop(self) -> None:
        """As SIGTERM does, from any thread."""
        self._handle(signal.SIGTERM, None)

    def leave(self) -> NoReturn:
        """End the program as the signal would have."""
        raise SystemExit(128 + signal.SIGTERM) if self.received == signal.SIGTERM else KeyboardInterrupt

    def _handle(self, number: int, _: FrameType | None) -> None:
        # SIGTERM often comes twice, to the process and to its group, and SIGKILL follows it anyway.
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is None:
            self.received = number
            if not self._quiet:  # Not by print, whose buffer the interrupted code may be using.
                with suppress(OSError):
                    os.write(2, f"\n{NOTICE}\n".encode())


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
