"""Sees jobs through on a Ray that is up: starts workers, keeps them warm, and replaces them as the cluster changes."""

from collections.abc import Callable, Mapping
from typing import Any

import ray

from lockstep.cluster import reader
from lockstep.cluster.lookout import Lookout, WorkersLost
from lockstep.cluster.placement import Placement
from lockstep.cluster.room import Room
from lockstep.cluster.session import Log
from lockstep.cluster.shipping import Shipped
from lockstep.cluster.worker import Job
from lockstep.cluster.workers import Workers
from lockstep.datasets.errors import RunFailed
from lockstep.datasets.splits import Split, pipeline_of, without_rows
from lockstep.trainers import inbox
from lockstep.trainers.durations import Duration
from lockstep.trainers.options import Options
from lockstep.trainers.tasks import Task
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.writer import Writer


class Supervisor:
    """Its workers stay up from one job to the next, until it is closed."""

    def __init__(
        self, options: Options, room: Room, threads: int, log: Log, has_peers: Callable[[], bool] | None = None
    ) -> None:
        """In a sweep, `has_peers` says whether other groups have workers, and so could take over its trials."""
        self._options, self._room, self._threads, self._log, self._has_peers = options, room, threads, log, has_peers
        self._workers: Workers | None = None
        self._ending: list[Workers] = []
        self.is_closed = False

    @property
    def is_warm(self) -> bool:
        return bool((workers := self._workers) and workers.are_up)

    @property
    def nodes(self) -> list[str]:
        """Of each worker that is up."""
        return workers.nodes if (workers := self._workers) else []

    def warm_up(self, placement: Placement, leave_cpus: bool = False) -> Workers:
        """Begin to start workers for which there is room."""
        self._room.has_begun = True
        if leave_cpus and not placement.gpus:
            self._room.unreserved[self] = placement.workers
        self._workers = Workers(placement, leave_cpus, not self._has_peers, self._log)
        return self._workers

    def run(
        self,
        trainer: Trainer,
        splits: Mapping[str, Split],
        task: Callable[[], Task],
        writer: Writer,
        data: reader.Stored | None = None,
        placed: Callable[[Placement], None] = lambda _: None,
    ) -> Any:
        """`task` is called for each try. `data` is read unless given. None means that a stop was requested."""
        shipped = Shipped.of((trainer, {name: without_rows(split) for name, split in splits.items()}), type(trainer))
        options, pipeline = self._options, pipeline_of(splits)
        leave_cpus = bool(pipeline and pipeline.is_ray)
        if self._workers and (not self._workers.are_whole() or (leave_cpus and not self._workers.leave_cpus)):
            self._dismiss()
        failures, furthest, size = 0, 0, 0
        while True:
            if not (workers := self._workers):
                if not (placement := self._room.wait(writer, self._has_peers or bool)):
                    return None
                workers = self.warm_up(placement, leave_cpus)
            if workers.placement.workers != size:
                if size:
                    writer.announce(f"Going on with {workers.placement}.")
                else:
                    placed(workers.placement)
                size = workers.placement.workers
            lookout = Lookout(self._room, size, options.worker_range[1], writer.display.say)
            try:
                data = data or reader.store(splits, writer.stop_requested)  # While the workers start.
                if data is None:
                    return None
                with inbox.opened(writer.directory) as opened:
                    job = ray.put(Job(shipped, data, ray.put(task()), workers.placement, self._threads, opened))
                    result = workers.run(job, writer, lookout, Duration.parse(options.hang_after).seconds, pipeline)
                if not workers.made_way:
                    return result
                self._dismiss()
                if result is not None or writer.stop_requested() or not writer.has_work:
                    return result
                writer.announce(f"Saved, to change workers: {lookout.change}.")
            except WorkersLost as loss:
                self._dismiss()
                self._room.after_loss()
                failures = 1 if workers.saved_step > furthest else failures + 1
                furthest = max(furthest, workers.saved_step)
                if failures > options.max_failures:
                    raise RunFailed(
                        f"The run ends after {failures} of max_failures={options.max_failures}: {loss}"
                    ) from None
                writer.announce(f"Restarting{writer.restart_point} ({failures} of {options.max_failures}): {loss}")
            except BaseException:
                self._dismiss()
                raise

    def close(self) -> None:
        self.is_closed = True
        self._dismiss()
        while self._ending:
            self._ending.pop().join()

    def _dismiss(self) -> None:
        """Ray Train may wait long for workers on a lost host, and their successors need not."""
        workers, self._workers = self._workers, None
        self._room.unreserved.pop(self, None)
        if workers:
            workers.dismiss()
            for ended in [other for other in self._ending if other.has_ended]:
                self._ending.remove(ended)
                ended.join()
            self._ending.append(workers)
