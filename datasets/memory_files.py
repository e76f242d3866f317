"""Files in memory that have no name, on Linux. Unlike those in /dev/shm, which containers keep small, any size fits."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """Gives its descriptor. Standalone builds of Python may lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
