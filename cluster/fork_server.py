"""Imports torch and Ray's libraries once, and forks the embedded Ray's worker processes from there.

A run needs about ten of them, and their imports would otherwise be most of its start.
"""

import atexit
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

import psutil

from lockstep.cluster import processes, ray_internals

# Importing these starts no CUDA context and no thread pool that a fork would break.
_PRELOAD = (
    "ray.train",
    "torch",
    "torch._dynamo",
    "lockstep.cluster.worker",
    "lockstep.trainers.loop",
    "lockstep.datasets.formats.parquet",
)


class Server(NamedTuple):
    address: str
    process_group: int
    """If this process is killed, the server kills that whole group."""


@contextmanager
def running() -> Iterator[Server]:
    """Run a server. It can be called at once, and answers when it has imported."""
    with tempfile.TemporaryDirectory(dir="/tmp") as private, socket.socket(socket.AF_UNIX) as listener:
        address = os.path.join(private, "socket")
        listener.bind(address)
        listener.listen(128)
        settings = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            # An import that asks whether there is a GPU must not initialise CUDA, which no child could then use.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            process_group=0,
        )
        listener.close()
        with server:
            try:
                yield Server(address, server.pid)
            finally:
                processes.end([psutil.Process(server.pid)])


def _serve(listener: socket.socket) -> dict | None:
    """Returns in each child with its request, and in the server with None once its owner has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        client = listener.accept()[0]
        # Python warns of any other thread. Those here are the idle pools of BLAS and of Arrow's
        # allocator, which prepare for a fork themselves.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            in_child = os.fork() == 0
        if in_child:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            outputs = socket.recv_fds(client, 1, 2)[1]
            for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
                os.dup2(source, target)
                os.close(source)
            with client.makefile("rb") as lines:
                request: dict = json.loads(lines.readline())
            client.detach()  # Left open, so that the client waits for as long as this process lives.
            return request
        client.close()
    return None


def _main() -> None:
    # Registered first, so it runs last. Tearing torch down would cost each ending worker half a second of CPU.
    atexit.register(os._exit, 0)
    gc.disable()
    for name in _PRELOAD:
        import_module(name)
    gc.freeze()  # The collector would otherwise touch, and so copy, every shared page in every child.
    gc.enable()
    listener = socket.socket(fileno=int(sys.argv[1]))
    address = listener.getsockname()
    request = _serve(listener)
    if request is None:  # The owner was killed, and could not clean up.
        os.remove(address)
        os.rmdir(os.path.dirname(address))
        os.killpg(0, signal.SIGKILL)
        return
    os.environ.clear()
    os.environ.update(request["environ"])
    ray_internals.become_worker(request["argv"])


if __name__ == "__main__":
    _main()
