"""`compile=True`: runs `step` through torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import torch._dynamo

from lockstep.datasets.feed import Share
from lockstep.trainers import habits
from lockstep.trainers.group import Group
from lockstep.trainers.learner import Learner
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.stepper import Outcome, Stepper

_runs = count(1)


class Compiled(Stepper):
    """Which code a step runs never depends on the steps before it, or a resumed run would round differently.

    So sizes are symbolic from the start or never, and a short last batch, which would take as long again to
    compile, is not compiled.
    """

    def __init__(self, learner: Learner, group: Group, shapes_vary: bool) -> None:
        super().__init__(learner, group, alone=group.size == 1)  # DDP's work could not be captured.
        self._shapes_vary, self._run = shapes_vary, next(_runs)
        self.habits: habits.Habits | None = None
        """Of `step`, from the first whole batch on."""
        self._step: Callable[..., Any] = learner.trainer.step

    def train(self, step: int, share: Share, wishes: Wishes, outputs: dict[str, Any] | None = None) -> Outcome:
        if not self.is_whole(share):
            return super().train(step, share, wishes, outputs)
        if not self.habits:
            self._compile(self.observe(step, share), partial(self.rehearse, step, share))
        with self._compiled():
            return super().train(step, share, wishes, outputs)

    def is_whole(self, share: Share) -> bool:
        trainer = self._learner.trainer
        return share.batch_rows == min(trainer.batch_size, trainer.progress.order.epoch_rows)

    def observe(self, step: int, share: Share) -> habits.Habits:
        self.habits = habits.observe(self._learner, partial(self.rehearse, step, share))
        return self.habits

    def _compile(self, seen: habits.Habits, rehearse: Callable[[], None]) -> None:
        plain, dynamic = self._step, self._shapes_vary or seen.numbers_vary
        # With the compiler's own random numbers, an option would change what is learned.
        self._step = torch.compile(plain, dynamic=dynamic, options={"fallback_random": True})
        try:
            with self._compiled(), self._learner.rehearsing():
                rehearse()
        except Exception as error:
            if self._learner.shards:  # The other ranks may be waiting inside the pass.
                raise
            self._step = plain
            self._group.say(f"step runs uncompiled, since torch.compile fails on it: {first_line(error)}")

    @contextmanager
    def _compiled(self) -> Iterator[None]:
        config = torch._dynamo.config
        # A warm worker keeps the code of earlier trials, which must not use up this one's allowance.
        limits = {
            name: getattr(config, name) * self._run for name in ("recompile_limit", "accumulated_recompile_limit")
        }
        with config.patch(trace_numpy=False, **limits), self._learner.standing_in(step=self._step):
            yield


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]
