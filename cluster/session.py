"""The connection to Ray: to a cluster that is there, or to an embedded one that lasts as long as the run."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import psutil

from lockstep.cluster import fork_client, fork_server, processes, ray_internals
from lockstep.datasets import importing

Log = Callable[[str], None]

_LOGGERS = ("ray", "ray.data", "ray.train")
_TRAIN_SETTINGS = {"RAY_CHDIR_TO_TRIAL_DIR": "0", **ray_internals.TRAIN_SWITCHES}
_EMBEDDED_SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0", **ray_internals.EMBEDDED_SWITCHES}


@contextmanager
def joined(address: str, log: Log) -> Iterator[None]:
    """Use a running cluster. A connection that the caller made stays open afterwards."""
    with _environment(_TRAIN_SETTINGS), _quiet(log):
        import ray

        if ray.is_initialized():
            yield
            return
        with _output_to(log):
            ray.init(address, configure_logging=False)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def embedded(cpus: int, gpus: int, log: Log) -> Iterator[None]:
    """Run a Ray of one node that listens on loopback only, and leave no process of it behind."""
    with ExitStack() as stack:
        stack.enter_context(_environment(_TRAIN_SETTINGS | _EMBEDDED_SETTINGS))
        server = None
        if sys.platform == "linux":  # Elsewhere, system libraries do not survive a fork.
            server = stack.enter_context(fork_server.running())  # First, so that it imports meanwhile.
            stack.enter_context(_environment({fork_client.ADDRESS_VARIABLE: server.address}))
        head = (fork_client.__file__, server.process_group) if server else (None, 0)
        stack.enter_context(_quiet(log))
        import ray

        others = set(psutil.Process().children())
        try:
            with ray_internals.embedded_head(*head), _output_to(log):
                started = ray.init(
                    "local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, configure_logging=False
                )
        finally:
            stack.callback(_shut_down, set(psutil.Process().children()) - others)
        log(f"Ray's own logs are in {ray_internals.log_folder(started)}")
        yield


def _shut_down(started: set[psutil.Process]) -> None:
    import ray

    family = processes.with_descendants(started)
    try:
        ray.shutdown()
    finally:
        processes.end(family)


@contextmanager
def _quiet(log: Log) -> Iterator[None]:
    """Send what Ray says in this process to the log."""
    importing.quickly("ray.train")  # It sets up the loggers, so it must come before they are changed.

    class ToLog(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log(self.format(record))

    handler = ToLog(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [] if logger.propagate else [handler]
        stack.enter_context(ray_internals.messages_to(log))
        yield


@contextmanager
def _output_to(log: Log) -> Iterator[None]:
    """Catch what Ray's native code writes to standard output and error."""
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as caught:
        originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in originals:
                os.dup2(caught.fileno(), descriptor)
            yield
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            caught.seek(0)
            for line in caught:
                log(line.rstrip())


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
