"""Sees a run through on a Ray that is up: finds room, starts workers, and restarts them when they are lost."""

import time
from collections.abc import Mapping
from contextlib import closing

import ray

from lockstep.cluster import reader
from lockstep.cluster.placement import Placement, place
from lockstep.cluster.session import Log
from lockstep.cluster.shipping import Shipped
from lockstep.cluster.worker import Job
from lockstep.cluster.workers import Workers, WorkersLost
from lockstep.datasets.errors import RunFailed
from lockstep.datasets.splits import Split, without_rows
from lockstep.trainers.durations import Duration
from lockstep.trainers.options import Options
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.trainer import Trainer


def supervise(
    trainer: Trainer, options: Options, splits: Mapping[str, Split], recorder: Recorder, threads: int, log: Log
) -> str | None:
    """Returns what `Loop.run` did."""
    shipped = Shipped.of((trainer, {name: without_rows(split) for name, split in splits.items()}), type(trainer))
    pipeline = splits["train"].source.pipeline
    data = None
    failures = 0
    while placement := _wait_for_room(options, recorder):
        try:
            with closing(Workers(placement, pipeline, log)) as workers:
                data = data or reader.store(splits, recorder.stop_requested)  # While the workers start.
                if data is None:
                    return None
                return workers.run(Job(shipped, options, data, recorder.resume(), placement, threads), recorder)
        except WorkersLost as loss:
            failures += 1
            if failures > options.max_failures:
                raise RunFailed(
                    f"The run ends after {failures} of max_failures={options.max_failures}: {loss}"
                ) from None
            recorder.display.say(
                f"Restarting from the latest checkpoint ({failures} of {options.max_failures}): {loss}"
            )
    return None


def fit_cluster(options: Options) -> Placement:
    """The placement on the cluster if nothing else ran there, or an error if there is none."""
    return _place(options, ray.cluster_resources())


def _place(options: Options, resources: Mapping[str, float]) -> Placement:
    return place(options, resources.get("CPU", 0), resources.get("GPU", 0), "the cluster")


def _wait_for_room(options: Options, recorder: Recorder) -> Placement | None:
    """Ray Train would wait for ever. None means that a stop was requested."""
    began, told = time.monotonic(), False
    while not recorder.stop_requested():
        wanted = fit_cluster(options)
        free = ray.available_resources().get("GPU" if wanted.gpus else "CPU", 0)
        room = min(wanted.workers, int(free / (wanted.gpus or 1) + 1e-6))
        waited = time.monotonic() - began
        # What the last workers held takes a moment to show as free.
        if room == wanted.workers or (room >= options.worker_range[0] and waited > 2):
            return Placement(room, wanted.gpus)
        busy = f"other jobs leave room for {room} of {wanted}"
        if waited > max(Duration.parse(options.hang_after).seconds, 2):
            raise RunFailed(f"After {waited:.0f} s, {busy}. End those jobs, lower workers, or raise hang_after.")
        if waited > 2 and not told:
            told = True
            recorder.display.say(f"Waiting for the cluster: {busy}.")
        time.sleep(0.1)
    return None
