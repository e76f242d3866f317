"""The driver's side of a group of Ray Train workers."""

import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import ray.train

from lockstep.cluster import mailbox as mail
from lockstep.cluster import ray_internals, train_hooks
from lockstep.cluster.hangs import Watch
from lockstep.cluster.placement import Placement
from lockstep.cluster.session import Log
from lockstep.datasets.errors import LockstepError, NoRoom, RunFailed
from lockstep.datasets.pipeline import Pipeline
from lockstep.trainers.events import Asked, Predicted, Snapshot
from lockstep.trainers.tracebacks import WorkerTraceback
from lockstep.trainers.writer import Writer

_LEAST_SECONDS_TO_START = 120.0


class WorkersLost(RunFailed):
    """A worker died or hung. Unlike an error in user code, this is worth another try."""


class Workers:
    """Ray Train's `fit` runs in a thread, and its workers wait at the mailbox for one job after another."""

    def __init__(self, placement: Placement, leave_cpus: bool, log: Log) -> None:
        """Begin to start the workers."""
        self.placement, self.leave_cpus, self._log = placement, leave_cpus, log
        self._hellos: dict[int, mail.Hello] = {}
        self._busy = False
        self._collecting: Any = None
        self._fit_error: BaseException | None = None
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(mail.Mailbox).remote()
        self._fit = threading.Thread(target=self._run_fit, name="lockstep-ray-train", daemon=True)
        self._fit.start()

    def run(self, job: ray.ObjectRef, writer: Writer, limit: float, pipeline: Pipeline | None) -> Any:
        """Run a `Job` to its end, handing its events to the writer. None means that a stop was requested."""
        if not self._await_hellos(writer, max(limit, _LEAST_SECONDS_TO_START)):
            return None
        self._busy = True
        self._order(mail.Begin(job, self._store()))
        try:
            return self._follow(writer, limit, pipeline)
        finally:
            writer.drain()  # A checkpoint is written out of Ray's memory, so Ray must outlast the write.

    def _follow(self, writer: Writer, limit: float, pipeline: Pipeline | None) -> Any:
        watch = Watch(self.placement.workers, limit, time.monotonic())
        results: list[Any] = []
        stop_sent = False
        while len(results) < self.placement.workers:
            for letter in self._letters():
                if isinstance(letter, mail.Present):
                    watch.answered(letter, time.monotonic())
                elif isinstance(letter, mail.Printed):
                    self._log(f"(rank {letter.rank}) {letter.line}")
                    if letter.rank == 0:
                        writer.display.say(letter.line)
                elif isinstance(letter, mail.Raised):
                    raise self._explain(letter)
                elif isinstance(letter, mail.Done):
                    results.append(letter.result)
                else:
                    writer.send(letter)
                    watch.moved(time.monotonic())
                    if isinstance(letter, Snapshot | Predicted):
                        writer.when_saved(partial(self._confirm_saved, letter.rank))
                    elif isinstance(letter, Asked):
                        self._order(mail.Answer(writer.answer()))
            writer.check()
            if writer.stop_requested() and not stop_sent:
                stop_sent = True
                self._order(mail.STOP)
            # The workers may be waiting for slow storage, or for a pass over their data.
            if writer.is_saving or (pipeline and pipeline.is_moving()):
                watch.moved(time.monotonic())
            if watch.wants_roll_call(time.monotonic()):
                self._order(mail.ROLL_CALL)
            if report := watch.verdict(time.monotonic()):
                raise WorkersLost(report)
        self._busy = False
        return results[0]

    def close(self) -> None:
        """End the workers, and wait until Ray Train has freed what they held."""
        with suppress(ray.exceptions.RayError):
            self._order(mail.QUIT)
            for hello in self._hellos.values() if self._busy else ():
                ray.kill(hello.actor)
        self._fit.join(30)
        with suppress(ray.exceptions.RayError):
            ray.kill(self._mailbox)

    def _store(self) -> tuple[str, int] | str:
        first = self._hellos[0]
        assert first.store
        if any(hello.node != first.node for hello in self._hellos.values()):
            return first.store
        # torch's TCP store would ask DNS for the name of each address, even of loopback.
        [raylet_socket] = [node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == first.node]
        return f"{os.path.dirname(raylet_socket)}/lockstep-{uuid.uuid4().hex}"

    def _await_hellos(self, writer: Writer, limit: float) -> bool:
        deadline = time.monotonic() + limit
        while len(self._hellos) < self.placement.workers:
            if writer.stop_requested():
                return False
            if time.monotonic() > deadline:
                raise NoRoom(f"Only {len(self._hellos)} of {self.placement} started within {limit:.0f} s.")
            self._hellos |= {hello.rank: hello for hello in self._letters()}
        return True

    def _letters(self) -> Iterator[Any]:
        ended = not self._fit.is_alive()
        try:
            for letter in self._collect():
                if isinstance(letter, mail.Died):
                    raise self._deaths(letter.causes)
                try:
                    yield ray.get(letter) if isinstance(letter, ray.ObjectRef) else letter
                except ray.exceptions.ObjectLostError:
                    raise WorkersLost("a worker died while it handed over what it had made.") from None
        except ray.exceptions.RayActorError as error:
            raise WorkersLost(f"the link to the workers broke: {error}") from None
        if ended:
            raise WorkersLost(f"Ray Train ended: {self._fit_error}")

    def _collect(self) -> list[Any]:
        """Waits a moment only, so that signals and failed writes are seen."""
        self._collecting = self._collecting or self._mailbox.collect.remote()
        if not ray.wait([self._collecting], timeout=0.1)[0]:
            return []
        collected, self._collecting = self._collecting, None
        return list(ray.get(collected))

    def _explain(self, raised: mail.Raised) -> BaseException:
        """A rank also raises when another has died under it. Then the death is the cause."""
        causes = {}
        pings = {rank: ray_internals.ping(hello.actor) for rank, hello in self._hellos.items() if rank != raised.rank}
        deadline = time.monotonic() + 10
        for rank, ping in pings.items():
            try:
                ray.get(ping, timeout=max(0, deadline - time.monotonic()))
            except ray.exceptions.RayActorError as error:
                causes[rank] = str(error)
            except ray.exceptions.GetTimeoutError:
                continue
        if causes:
            return self._deaths(causes)
        try:
            error_there: BaseException = pickle.loads(raised.pickled or b"")
        except Exception:
            error_there = RuntimeError(raised.traceback.rstrip().rpartition("\n")[2])
        if not isinstance(error_there, LockstepError):
            error_there.__cause__ = WorkerTraceback(f"On rank {raised.rank}:\n{raised.traceback}")
        return error_there

    def _deaths(self, causes: dict[int, str]) -> WorkersLost:
        for rank, cause in causes.items():
            self._log(f"rank {rank} died: {cause}")
        rank = min(causes)
        out_of_memory = "running low on memory" in causes[rank]
        how = "Ray killed it because its node ran out of memory" if out_of_memory else "it crashed or was killed"
        return WorkersLost(f"the worker of rank {rank} died: {how}.")

    def _confirm_saved(self, rank: int) -> None:
        if ray.is_initialized():  # Otherwise the call would start a new Ray.
            self._order(mail.Saved(rank))

    def _order(self, order: Any) -> None:
        self._mailbox.order.remote(order)

    def _run_fit(self) -> None:
        gpus = self.placement.gpus
        # A Ray pipeline's tasks ask for a CPU each, and would wait for ever if the workers held them all.
        cpu = {"CPU": 0, "memory": 1 << 20} if self.leave_cpus else {"CPU": 1}
        # The controller would report the workers that `close` ends as a failure. Its own files keep every level.
        settings: dict[str, Any] = {"logging_config": ray.train.LoggingConfig("CRITICAL")}
        settings["callbacks"] = [train_hooks.ReportDeaths(self._mailbox)]
        try:
            with tempfile.TemporaryDirectory(prefix="lockstep-") as unused:
                ray_internals.lean_trainer(
                    train_hooks.serve,
                    train_loop_config={"mailbox": self._mailbox},
                    backend_config=train_hooks.OwnProcessGroup(),
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=self.placement.workers,
                        use_gpu=bool(gpus),
                        resources_per_worker={"GPU": gpus} if gpus else cpu,
                        placement_strategy="PACK" if gpus or cpu["CPU"] else "SPREAD",
                    ),
                    run_config=ray.train.RunConfig(storage_path=unused, **settings),
                ).fit()
        except Exception as error:
            self._fit_error = error
