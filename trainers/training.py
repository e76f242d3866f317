"""The task of a run: what a worker is given, and how it sets up the loop."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.datasets import importing
from lockstep.trainers import memory, sizing
from lockstep.trainers.loop import Loop, Rollback
from lockstep.trainers.options import Options
from lockstep.trainers.standing import Standing
from lockstep.trainers.tasks import Rank
from lockstep.trainers.trainer import Progress, plan


@dataclass(frozen=True)
class Resume:
    """A checkpoint to start from."""

    standing: Standing
    files: dict[str, Any]
    is_fork: bool = False
    skip_to: int | None = None
    """After a divergence, the step to carry on with."""


@dataclass(frozen=True)
class Cutting:
    """The micro-batch of a run, which its workers may have found after its Trainer was sent to them."""

    rows: int
    searches: bool
    """Whether they are to find the largest that fits, up to `rows`."""


@dataclass(frozen=True)
class Rehearsal:
    """Cuts a run short, with its schedule as it would be."""

    last_step: int
    eval_micro_batches: int | None


@dataclass(frozen=True)
class Training:
    """The `Task` of a run."""

    options: Options
    dir: str
    cutting: Cutting
    resume: Resume | None
    initial: dict[str, Any] | None = None
    """The state of `init_from`."""
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What `build_data` set, for checkpoints to hold."""
    rehearsal: Rehearsal | None = None

    def run(self, rank: Rank, goes_on: Callable[[], bool] = lambda: True) -> str | Rollback | None:
        """Train to the end, and say what ended it. None means that a stop was requested, or that `goes_on`, which
        is asked at the start and after each evaluation, said no."""
        importing.quickly("torch._dynamo")  # Any optimizer would import it, more slowly.
        order, total = plan(rank.trainer, rank.splits["train"])
        vars(rank.trainer)["micro_batch"] = self.cutting.rows
        with rank.working(Progress(0, total, order), self.options) as feeds, torch.enable_grad():
            loop = Loop(self, rank, feeds)
            memory.keep_data_on_card(feeds, rank.group, self.options)
            if self.cutting.searches:
                rows = sizing.search(loop.learner, feeds["train"], rank.group, self.options)
                vars(rank.trainer)["micro_batch"] = rows
                rank.group.say(f"Chose micro_batch={rows}.")
                for feed in feeds.values():
                    feed.cut_into(rows)
            return loop.run(goes_on)
