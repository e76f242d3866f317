"""Lets a program outlive the SSH connection that started it."""

import errno
import os
import signal
import stat
import sys
import threading
from typing import Any

NAME = "lockstep.out"


def outlive_ssh() -> None:
    """From now on, a terminal that hangs up only sends the output to a file in the working directory."""
    is_at_risk = "SSH_CONNECTION" in os.environ and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    if is_at_risk and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGHUP, lambda *_: _leave_terminal())
        sys.stdout, sys.stderr = _Undaunted(sys.stdout), _Undaunted(sys.stderr)


class _Undaunted:
    """Writing to a terminal that has hung up fails, and may do so before the signal comes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Any, *arguments: Any) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            _leave_terminal()
            self._stream.flush()


def _leave_terminal() -> None:
    try:
        file = os.open(NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        file = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):  # A pipe's reader has had the signal too.
            os.dup2(file, descriptor)
    os.close(file)
