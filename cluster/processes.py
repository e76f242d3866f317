"""Ends processes that Lockstep started."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil


def with_descendants(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            found += [root, *root.children(recursive=True)]
    return found


def end(roots: Iterable[psutil.Process]) -> None:
    """Kill processes and their descendants, and wait until they have gone."""
    doomed = with_descendants(roots)
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    # psutil.wait_procs would wait for zombies too, which a container's init may never collect.
    deadline = time.monotonic() + 10
    while any(map(is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.005)


def is_alive(process: psutil.Process) -> bool:
    """A zombie is not."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
