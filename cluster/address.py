"""Finds the cluster that is there, without importing Ray or torch."""

import os
import socket
import sys

from lockstep.cluster import ray_internals
from lockstep.datasets.errors import Refused


def cluster_address() -> str | None:
    """The cluster that is there: the one already joined, named in RAY_ADDRESS, or begun by `ray start`."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    named = os.environ.get("RAY_ADDRESS")
    if named == "local":
        return None
    if named and named != "auto":
        if "://" not in named and not _answers(named):
            raise Refused(f"No Ray cluster answers at RAY_ADDRESS={named}. Start it, or unset RAY_ADDRESS.")
        return named
    if not (started := started_here()) and named:
        raise Refused(
            "RAY_ADDRESS=auto, and no Ray cluster runs on this machine. Start it with `ray up` or `ray start`."
        )
    return started


def started_here() -> str | None:
    """The address of the cluster that `ray start` made this machine part of, if it still answers."""
    try:
        started = ray_internals.address_file().read_text().strip()
    except OSError:
        return None
    return started if _answers(started) else None  # The file outlives a cluster that was killed.


def _answers(address: str) -> bool:
    # ray.init would keep trying for minutes.
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError, ValueError:
        return False
    return True
