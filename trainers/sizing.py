"""`micro_batch="auto"`: the largest that fits on every worker."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from lockstep.datasets.feed import Feed, MicroBatch, Share
from lockstep.trainers import memory
from lockstep.trainers.group import Group
from lockstep.trainers.learner import Learner
from lockstep.trainers.options import Options
from lockstep.trainers.pieces import local
from lockstep.trainers.stepper import Stepper
from lockstep.trainers.trainer import pass_rows

_USABLE = 0.85
"""Of the free memory. The rest is for fragments, and for batches that take more than those tried."""
_CANDIDATES = 16
"""Of padded micro-batches, the largest of so many is tried."""


def largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest size that fits and cuts `most` rows evenly, or else 1. It never tries twice what was seen to fit."""
    sizes = sorted({-(-most // passes) for passes in range(1, most + 1)})
    good = 0
    while good < len(sizes) - 1:
        place = bisect_left(sizes, 2 * sizes[good] + 1) - 1
        if not fits(sizes[place]):
            return sizes[bisect_left(sizes, True, good + 1, place, key=lambda size: not fits(size)) - 1]
        good = place
    return most


def expected(taken: Mapping[int, int], size: int) -> float:
    """The bytes for a size, in line with the two largest that were measured."""
    if len(taken) < 2:
        return 0
    (small, less), (large, more) = sorted(taken.items())[-2:]
    return more + (more - less) * (size - large) / (large - small)


def search(learner: Learner, feed: Feed, group: Group, options: Options) -> int:
    """Every rank must call it. It works upwards, since a CPU and a sharded model do not survive running out."""
    stepper, trainer = Stepper(learner, group, alone=True), learner.trainer
    trained = sum(local(parameter).nbytes for parameter in learner.parameters if parameter.requires_grad)
    still_to_come = 2 + bool(learner.average) + (group.distributed and not learner.shards)  # Moments, a copy, buckets.
    room = _USABLE * memory.free(group, options) - still_to_come * trained
    taken: dict[int, int] = {}

    def passes(share: Share) -> None:
        with learner.rehearsing():
            for _ in range(2):  # The second has the gradients of the first to hold.
                stepper.rehearse(trainer.progress.step, share)

    def fits(size: int) -> bool:
        if group.any(expected(taken, size) > room):
            return False
        try:
            with closing(feed.once(size)) as micro_batches:
                sample = sorted(islice(micro_batches, _CANDIDATES if feed.shapes_vary else 1), key=_bytes)[-1:]
            share = Share(min(trainer.batch_size, trainer.progress.order.epoch_rows), sample)
            taken[size] = memory.taken_by(lambda: passes(share), learner.parameters, group.device)
        except RuntimeError as error:
            if learner.shards or not memory.ran_out(error):
                raise
        return not group.any(size not in taken or taken[size] > room)

    return largest(pass_rows(trainer), fits)


def _bytes(micro_batch: MicroBatch) -> int:
    columns: Any = micro_batch.columns
    parts = columns.values() if isinstance(columns, Mapping) else columns if isinstance(columns, list | tuple) else ()
    return sum(getattr(part, "nbytes", 0) for part in parts)
