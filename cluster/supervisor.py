"""Sees jobs through on a Ray that is up: finds room, starts workers, keeps them warm, and replaces lost ones."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import ray

from lockstep.cluster import reader
from lockstep.cluster.placement import Placement, place
from lockstep.cluster.session import Log
from lockstep.cluster.shipping import Shipped
from lockstep.cluster.worker import Job
from lockstep.cluster.workers import Workers, WorkersLost
from lockstep.datasets.errors import NoRoom, RunFailed
from lockstep.datasets.splits import Split, pipeline_of, without_rows
from lockstep.trainers.durations import Duration
from lockstep.trainers.options import Options
from lockstep.trainers.tasks import Task
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.writer import Writer


class Supervisor:
    """Its workers stay up from one job to the next, until it is closed."""

    def __init__(self, options: Options, threads: int, log: Log) -> None:
        self._options, self._threads, self._log = options, threads, log
        self._workers: Workers | None = None

    def warm_up(self, placement: Placement) -> None:
        """Begin to start workers for which there is room."""
        self._workers = Workers(placement, False, self._log)

    def run(
        self,
        trainer: Trainer,
        splits: Mapping[str, Split],
        task: Callable[[], Task],
        writer: Writer,
        data: reader.Stored | None = None,
    ) -> Any:
        """`task` is called for each try. `data` is read unless given. None means that a stop was requested."""
        shipped = Shipped.of((trainer, {name: without_rows(split) for name, split in splits.items()}), type(trainer))
        options, pipeline = self._options, pipeline_of(splits)
        leave_cpus = bool(pipeline and pipeline.is_ray)
        if self._workers and leave_cpus and not self._workers.leave_cpus:
            self.close()
        failures = 0
        while True:
            try:
                if not self._workers:
                    if not (placement := self._wait_for_room(writer)):
                        return None
                    self._workers = Workers(placement, leave_cpus, self._log)
                data = data or reader.store(splits, writer.stop_requested)  # While the workers start.
                if data is None:
                    return None
                job = ray.put(Job(shipped, data, task(), self._workers.placement, self._threads))
                return self._workers.run(job, writer, Duration.parse(options.hang_after).seconds, pipeline)
            except WorkersLost as loss:
                self.close()
                failures += 1
                if failures > options.max_failures:
                    raise RunFailed(
                        f"The run ends after {failures} of max_failures={options.max_failures}: {loss}"
                    ) from None
                writer.display.say(f"Restarting{writer.restart_point} ({failures} of {options.max_failures}): {loss}")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def fit_cluster(self) -> Placement:
        """The placement on the cluster if nothing else ran there, or an error if there is none."""
        resources = ray.cluster_resources()
        return place(self._options, resources.get("CPU", 0), resources.get("GPU", 0), "the cluster")

    def room_for(self, wanted: Placement) -> int:
        """How many such workers could start now."""
        free = ray.available_resources().get("GPU" if wanted.gpus else "CPU", 0)
        if 0 < wanted.gpus < 1:  # No worker spans two cards.
            return int(free + 1e-6) * int(1 / wanted.gpus) + int((free + 1e-6) % 1 / wanted.gpus)
        return int(free + 1e-6)

    def _wait_for_room(self, writer: Writer) -> Placement | None:
        """Ray Train would wait for ever. None means that a stop was requested."""
        options, began, told = self._options, time.monotonic(), False
        while not writer.stop_requested():
            wanted = self.fit_cluster()
            room = min(wanted.workers, self.room_for(wanted))
            waited = time.monotonic() - began
            # What the last workers held takes a moment to show as free.
            if room == wanted.workers or (room >= options.worker_range[0] and waited > 2):
                return Placement(room, wanted.gpus)
            busy = f"other jobs leave room for {room} of {wanted}"
            if waited > max(Duration.parse(options.hang_after).seconds, 2):
                raise NoRoom(f"After {waited:.0f} s, {busy}. End those jobs, lower workers, or raise hang_after.")
            if waited > 2 and not told:
                told = True
                writer.display.say(f"Waiting for the cluster: {busy}.")
            time.sleep(0.1)
        return None
