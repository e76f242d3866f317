"""The driver's side of a group of Ray Train workers."""

import os
import pickle
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from lockstep.cluster import mailbox as mail
from lockstep.cluster import nodes, ray_internals
from lockstep.cluster.assembly import Assembly
from lockstep.cluster.fit_thread import FitThread
from lockstep.cluster.hangs import ANSWER_SECONDS, Watch, format_hosts
from lockstep.cluster.lookout import Lookout, WorkersLost
from lockstep.cluster.placement import Placement
from lockstep.cluster.session import Log
from lockstep.datasets.errors import LockstepError, NoRoom
from lockstep.datasets.pipeline import Pipeline
from lockstep.trainers.events import Advanced, Asked, Predicted, Snapshot
from lockstep.trainers.tracebacks import WorkerTraceback
from lockstep.trainers.writer import Writer

_LEAST_SECONDS_TO_START = 120.0


class Workers:
    """They wait at the mailbox for one job after another."""

    def __init__(self, placement: Placement, leave_cpus: bool, spread: bool, log: Log) -> None:
        """Begin to start the workers."""
        self.placement, self.leave_cpus, self._log = placement, leave_cpus, log
        self.saved_step = 0
        """Of the last checkpoint of the present job."""
        self.made_way = False
        """Whether a job was stopped because the cluster has changed."""
        self._hellos: dict[int, mail.Hello] = {}
        self._ranks: dict[str, list[int]] = {node: [] for node in placement.nodes}
        self._busy = False
        self._collecting: Any = None
        remote: Any = ray.remote(num_cpus=0, label_selector={nodes.NODE_ID: nodes.own_id()})(mail.Mailbox)
        # Each worker has a call waiting for orders, and two that bring letters.
        self._mailbox = remote.options(max_concurrency=3 * placement.workers + 1000).remote(placement.workers)
        self._fit = FitThread(self._mailbox, placement, leave_cpus, spread)
        self._fit.start()

    @property
    def are_up(self) -> bool:
        return len(self._hellos) == self.placement.workers

    @property
    def nodes(self) -> list[str]:
        return [hello.node for hello in list(self._hellos.values())]  # Another thread may be adding to them.

    @property
    def has_ended(self) -> bool:
        return not self._fit.is_alive()

    def are_whole(self) -> bool:
        """Whether none has died since the last job."""
        return not self.has_ended and not self._dead(0.1)

    def run(self, job: ray.ObjectRef, writer: Writer, lookout: Lookout, limit: float, pipeline: Pipeline | None) -> Any:
        """Run a `Job` to its end, handing its events to the writer. None means that it was stopped."""
        self.saved_step, self._lookout, self._assembly = 0, lookout, Assembly()
        if not self._await_hellos(writer, max(limit, _LEAST_SECONDS_TO_START)):
            return None
        self._busy = True
        self._order(mail.Begin(job, self._store()))
        try:
            return self._follow(writer, limit, pipeline)
        finally:
            writer.drain()  # A checkpoint is written out of Ray's memory, so Ray must outlast the write.

    def _follow(self, writer: Writer, limit: float, pipeline: Pipeline | None) -> Any:
        are_here = self._ranks.keys() == {nodes.own_id()}
        watch = Watch(self.placement.workers, limit, time.monotonic(), None if are_here else self._hosts)
        results: list[Any] = []
        stop_sent = is_stepping = False
        while len(results) < self.placement.workers:
            raised = None
            for letter in self._letters():
                if isinstance(letter, mail.Present):
                    watch.answered(letter, time.monotonic())
                elif isinstance(letter, mail.Raised):
                    raised = raised or letter
                elif isinstance(letter, mail.Done):
                    results.append(letter.result)
                elif self._pass_on(letter, writer):
                    watch.moved(time.monotonic())
                    is_stepping = is_stepping or isinstance(letter, Advanced)
            if raised:
                error = self._explain(raised)
                if not isinstance(error, WorkersLost):
                    self._await_checkpoint(writer, time.monotonic() + limit)
                raise error
            writer.check()
            self._lookout.look(self._ranks, may_grow=is_stepping)
            if not stop_sent and (writer.stop_requested() or (self._lookout.change and writer.directory)):
                stop_sent, self.made_way = True, not writer.stop_requested()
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

    def _pass_on(self, letter: Any, writer: Writer) -> bool:
        """Says whether it shows progress."""
        if isinstance(letter, mail.Printed):
            self._log(f"(rank {letter.rank}) {letter.line}")
            if letter.rank == 0:
                writer.display.say(letter.line)
            return False
        for event in self._assembly.add(letter):
            writer.send(event)
            if isinstance(event, Snapshot):
                self.saved_step = event.standing.step
                writer.when_saved(partial(self._confirm_saved, None if event.ranks > 1 else 0))
            elif isinstance(event, Predicted):
                writer.when_saved(partial(self._confirm_saved, event.rank))
            elif isinstance(event, Asked):
                self._order(mail.Answer(writer.answer()))
        return True

    def _await_checkpoint(self, writer: Writer, latest: float) -> None:
        """One rank's error may overtake the checkpoint that rank 0 is sending."""
        with suppress(WorkersLost):
            while time.monotonic() < latest:
                self._order(mail.ROLL_CALL, 0)
                answer, deadline = None, time.monotonic() + ANSWER_SECONDS
                while not answer and time.monotonic() < deadline:
                    for letter in self._letters():
                        if isinstance(letter, mail.Present):
                            answer = letter if letter.rank == 0 else answer
                        elif not isinstance(letter, mail.Raised | mail.Done | Asked):
                            self._pass_on(letter, writer)
                writer.check()
                if not answer or not answer.is_sending:
                    return
                time.sleep(0.05)

    def dismiss(self) -> None:
        """End the workers, and free what they hold."""
        with suppress(ray.exceptions.RayError):
            self._order(mail.QUIT)
            for hello in self._hellos.values() if self._busy else ():
                ray.kill(hello.actor)
            if self._hellos and self._busy:
                ray.util.remove_placement_group(next(iter(self._hellos.values())).placement_group)

    def join(self) -> None:
        """Wait until Ray Train has ended."""
        self._fit.join(30)
        with suppress(ray.exceptions.RayError):
            ray.kill(self._mailbox)

    @property
    def _hosts(self) -> dict[int, str]:
        return {rank: hello.address for rank, hello in self._hellos.items()}

    def _store(self) -> tuple[str, int] | str:
        first = self._hellos[0]
        assert first.store
        if any(hello.node != first.node for hello in self._hellos.values()):
            return first.store
        # torch's TCP store would ask DNS for the name of each address, even of loopback.
        return f"{ray_internals.socket_folder(first.node)}/lockstep-{uuid.uuid4().hex}"

    def _await_hellos(self, writer: Writer, limit: float) -> bool:
        deadline = time.monotonic() + limit
        while len(self._hellos) < self.placement.workers:
            if writer.stop_requested():
                return False
            if time.monotonic() > deadline:
                raise NoRoom(f"Only {len(self._hellos)} of {self.placement} started within {limit:.0f} s.")
            self._hellos |= {hello.rank: hello for hello in self._letters()}
            self._lookout.look(self._ranks)
        if not any(self._ranks.values()):
            self._ranks = {}
            for rank, hello in sorted(self._hellos.items()):
                self._ranks.setdefault(hello.node, []).append(rank)
            self._log(f"The workers are up: {'; '.join(format_hosts(self._hosts))}.")
        return True

    def _letters(self) -> Iterator[Any]:
        ended = not self._fit.is_alive()
        try:
            for letter in self._collect():
                if isinstance(letter, mail.Died):
                    raise self._deaths(letter.causes)
                while isinstance(letter, ray.ObjectRef) and not ray.wait([letter], timeout=0.5)[0]:
                    self._lookout.look(self._ranks)
                try:
                    yield ray.get(letter) if isinstance(letter, ray.ObjectRef) else letter
                except ray.exceptions.ObjectLostError:
                    raise WorkersLost("a worker died while it handed over what it had made.") from None
        except ray.exceptions.RayActorError as error:
            raise WorkersLost(f"the link to the workers broke: {error}") from None
        if ended:
            raise WorkersLost(f"Ray Train ended: {self._fit.error}")

    def _collect(self) -> list[Any]:
        """Waits a moment only, so that signals and failed writes are seen."""
        self._collecting = self._collecting or self._mailbox.collect.remote()
        if not ray.wait([self._collecting], timeout=0.1)[0]:
            return []
        collected, self._collecting = self._collecting, None
        return list(ray.get(collected))

    def _explain(self, raised: mail.Raised) -> BaseException:
        """A rank also raises when another has died under it. Then the death is the cause."""
        if causes := self._dead(10):
            return self._deaths(causes)
        last_line = raised.traceback.rstrip().rpartition("\n")[2]
        if raised.is_of_the_cluster:
            self._log(f"rank {raised.rank} lost touch: {raised.traceback}")
            return WorkersLost(f"rank {raised.rank} lost touch with the others: {last_line:.300}")
        try:
            error_there: BaseException = pickle.loads(raised.pickled or b"")
        except Exception:
            error_there = RuntimeError(last_line)
        if not isinstance(error_there, LockstepError):
            hello = self._hellos[raised.rank]
            host = f", on the host {hello.address}" * (hello.node != nodes.own_id())
            error_there.__cause__ = WorkerTraceback(f"On rank {raised.rank}{host}:\n{raised.traceback}")
            if host and isinstance(error_there, FileNotFoundError) and os.path.exists(error_there.filename or ""):
                error_there.add_note(
                    f"This machine has the file, and {hello.address} has not. Read it in build_data, "
                    "give it as init_from, or copy it to every node."
                )
        return error_there

    def _dead(self, seconds: float) -> dict[int, str]:
        """The cause of each death that shows within the time."""
        causes = {}
        pings = {ray_internals.ping(hello.actor): rank for rank, hello in self._hellos.items()}
        for ping in ray.wait(list(pings), num_returns=len(pings), timeout=seconds)[0] if pings else ():
            try:
                ray.get(ping)
            except ray.exceptions.RayActorError as error:
                causes[pings[ping]] = str(error)
        return causes

    def _deaths(self, causes: dict[int, str]) -> WorkersLost:
        for rank, cause in causes.items():
            self._log(f"rank {rank} died: {cause}")
        rank = min(causes)
        self._lookout.look(self._ranks, at_once=True)
        out_of_memory = "running low on memory" in causes[rank]
        how = "Ray killed it because its node ran out of memory" if out_of_memory else "it crashed or was killed"
        return WorkersLost(f"the worker of rank {rank} died: {how}.")

    def _confirm_saved(self, rank: int | None) -> None:
        if ray.is_initialized():  # Otherwise the call would start a new Ray.
            self._order(mail.SAVED, rank)

    def _order(self, order: Any, rank: int | None = None) -> None:
        self._mailbox.order.remote(order, rank)
