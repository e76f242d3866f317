"""`compile=True` on a GPU: replays a whole step, from the forward pass to the update, as one CUDA graph."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from lockstep.datasets.feed import Share
from lockstep.datasets.generators import seed_torch
from lockstep.datasets.order import count_cuts
from lockstep.datasets.rows import copied
from lockstep.trainers import graphs
from lockstep.trainers.compiling import Compiled, first_line
from lockstep.trainers.forecast import MOST_STEPS_AHEAD
from lockstep.trainers.group import Group
from lockstep.trainers.habits import python_state
from lockstep.trainers.learner import Learner
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.stepper import Outcome

_WARM_UPS = 3
_LEAST_REPLAYS, _MOST_WASTED = 10, 5
"""A graph that is outdated sooner was wasted, and after so many in a row no more are made."""


class Captured(Compiled):
    """A graph stands for `step` only while all that its Python code could read is as it was at the capture."""

    def __init__(self, learner: Learner, group: Group, shapes_vary: bool, watches_steps: bool) -> None:
        super().__init__(learner, group, shapes_vary)
        self._graph: graphs.Graph | None = None
        self._replay: _Replay | None = None
        self._warm_ups = self._wasted = 0
        reasons = {
            "there are several workers": group.size > 1,
            "a step has several micro-batches": count_cuts(learner.trainer.batch_size, self._micro_batch) > 1,
            "padded or collated batches differ in shape": shapes_vary,
            "a hook has after_step": watches_steps,
            learner.updaters[0].why_host_waits or "": learner.updaters[0].why_host_waits,
        }
        self._tries = True
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            self._give_up(reason)

    def train(self, step: int, share: Share, wishes: Wishes, outputs: dict[str, Any] | None = None) -> Outcome:
        if (replay := self._replay) and replay.is_outdated():
            self._wasted = self._wasted + 1 if replay.count < _LEAST_REPLAYS else 0
            self._replay = self._graph = None
            if self._wasted == _MOST_WASTED:
                self._give_up("what step reads changes every few steps")
        if self._replay and self._replay.takes(share):
            self._group.passes += 1
            return self._replay.run(step, share, wishes)
        run = partial(super().train, step, share, wishes, outputs)
        if self._replay or not self._tries or not self.habits or not self.is_whole(share):
            self._learner.interludes += 1  # Another shape may replace a cache.
            return run()
        return self._work_towards_a_graph(step, share, wishes, run)

    def _work_towards_a_graph(self, step: int, share: Share, wishes: Wishes, run: Callable[[], Outcome]) -> Outcome:
        if not self._graph:
            self._graph, self._warm_ups = graphs.Graph(self._group.device), 0
        if self._warm_ups < _WARM_UPS:
            self._warm_ups += 1
            outcome, self._has_waited = self._graph.warm_up(run)
            return outcome
        seen = self.observe(step, share)
        if _tensors(share.micro_batches[0].columns) is None:
            self._give_up("the batch holds more than tensors")
        elif seen.why_python:
            self._give_up(f"step {seen.why_python}")
        elif self._has_waited:
            self._give_up("step makes the host wait for the card")
        else:
            try:
                train = partial(super().train, step, wishes=wishes)
                self._replay = _Replay(self._learner, self._graph, share, train, seen.reads_epoch)
                return self._replay.run(step, share, wishes)
            except RuntimeError as error:
                self._learner.set_step(step)
                self._give_up(f"capturing it fails with {first_line(error)}")
        return run()

    def _give_up(self, reason: str) -> None:
        self._tries, self._graph, self._replay = False, None, None
        self._group.say(f"Steps are not captured as a CUDA graph, since {reason.rstrip('.')}.")


class _Replay:
    """One capture. Each replay overwrites its numbers, so they are copied into a ring until the host has read them."""

    def __init__(
        self, learner: Learner, graph: graphs.Graph, share: Share, train: Callable[[Share], Outcome], by_epoch: bool
    ) -> None:
        self._learner, self._graph, self.count = learner, graph, 0
        self._epoch = learner.trainer.progress.epoch if by_epoch else None
        [micro_batch] = share.micro_batches
        self._like = micro_batch._replace(columns=copied(micro_batch.columns))
        self._inputs = _tensors(self._like.columns) or {}  # Taken now, since step may replace entries.
        self._form = _form(self._inputs)

        def work() -> tuple[Outcome, Tensor]:
            outcome = train(Share(share.batch_rows, [self._like]))
            numbers = [outcome.updated, *(number for pair in outcome.sums.values() for number in pair)]
            return outcome, torch.stack([number.double() for number in numbers if isinstance(number, Tensor)])

        outcome, self._numbers = graph.capture(work)
        ring = self._numbers.new_empty(MOST_STEPS_AHEAD, len(self._numbers))
        self._slots = cycle((row, _outcome_in(row, outcome)) for row in ring)
        self._state, self._checked_at = python_state(learner), learner.interludes

    def is_outdated(self) -> bool:
        learner = self._learner
        if self._epoch is not None and self._epoch != learner.trainer.progress.epoch:
            return True
        checked_at, self._checked_at = self._checked_at, learner.interludes
        return checked_at != learner.interludes and python_state(learner) != self._state

    def takes(self, share: Share) -> bool:
        [micro_batch] = share.micro_batches
        return _form(_tensors(micro_batch.columns) or {}) == self._form and micro_batch.padding == self._like.padding

    def run(self, step: int, share: Share, wishes: Wishes) -> Outcome:
        given = _tensors(share.micro_batches[0].columns) or {}
        torch._foreach_copy_(list(self._inputs.values()), list(given.values()))
        seed_torch(self._learner.pass_seed(step, 0), self._numbers.device)
        self._graph.replay()
        self._learner.set_step(step + 1)
        self.count += 1
        row, outcome = next(self._slots)
        row.copy_(self._numbers)
        return Outcome(outcome.updated, outcome.sums, wishes)


def _outcome_in(row: Tensor, outcome: Outcome) -> Outcome:
    updated, *numbers = row.unbind()
    rest = iter(numbers)

    def place(number: Any) -> Any:
        return next(rest) if isinstance(number, Tensor) else number

    return Outcome(updated, {name: (place(t), place(c)) for name, (t, c) in outcome.sums.items()}, outcome.wishes)


def _tensors(batch: Any) -> dict[Any, Tensor] | None:
    """By their places in it. None if it holds anything else."""
    if isinstance(batch, Tensor):
        return {(): batch}
    if not isinstance(batch, dict | list | tuple):
        return None
    found = {}
    for key, part in batch.items() if isinstance(batch, dict) else enumerate(batch):
        if (inner := _tensors(part)) is None:
            return None
        for place, tensor in inner.items():
            found[key, place] = tensor
    return found


def _form(tensors: dict[Any, Tensor]) -> list[Any]:
    return [(place, tensor.shape, tensor.dtype) for place, tensor in tensors.items()]
