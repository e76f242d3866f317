"""One training step."""

import math
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import MicroBatch, Share
from lockstep.datasets.order import count_cuts
from lockstep.datasets.rows import copied
from lockstep.trainers import gathering, means
from lockstep.trainers.buffers import one_row_batch_norm
from lockstep.trainers.group import Group
from lockstep.trainers.learner import Learner
from lockstep.trainers.means import Number, Sums, Terms
from lockstep.trainers.replicas import Alone, Replicas, ShardedReplicas, Wishes
from lockstep.trainers.trainer import pass_rows
from lockstep.trainers.updater import Updater


class Outcome(NamedTuple):
    """What a step came to."""

    updated: bool | Tensor
    sums: Sums
    """Of this rank's rows."""
    wishes: Wishes


class Stepper:
    """Runs the user's `step`, once for each optimizer."""

    def __init__(self, learner: Learner, group: Group, alone: bool = False) -> None:
        """With `alone`, it sets up nothing to sum gradients with."""
        self._learner, self._group = learner, group
        trainer = learner.trainer
        self._micro_batch = pass_rows(trainer)
        self._trainable = [parameter.requires_grad for parameter in learner.parameters]
        self._phases = [_Phase(learner, updater, group, alone) for updater in learner.updaters]
        learner.updaters[0].run_ahead()
        self._accumulation = None
        if count_cuts(trainer.batch_size, self._micro_batch) > group.size:
            self._accumulation = gathering.accumulation_error(trainer.batch_size, self._micro_batch, group.size)

    def train(self, step: int, share: Share, wishes: Wishes, outputs: dict[str, Any] | None = None) -> Outcome:
        """Take step number `step`. Every rank must, even one with no rows. `outputs` gets micro-batch 0's."""
        learner, updates = self._learner, []
        sums: Sums = {}
        updated: bool | Tensor
        sharers = self._group.first(min(self._group.size, count_cuts(share.batch_rows, self._micro_batch)))
        gathering.sharers.set(self._accumulation or sharers)
        for phase in self._phases:
            learner.drop_gradients()
            for buffers in learner.buffers:
                buffers.begin()
            with one_row_batch_norm(learner.modules) if share.batch_rows == 1 else nullcontext():
                phase.accumulate(step, share, sharers, wishes, sums, outputs)
            self._check_trainable()
            agreed = phase.replicas.agree()
            if step == 0:
                phase.check_gradients(agreed.loss_total)
            learner.set_step(step + 1)  # A schedule that reads the progress sets the rate of the next step.
            if phase.updater.phase is not None and agreed.loss_count == 0:
                phase.updater.pacer.advance(updated := False)  # It rests.
            else:
                updated = phase.updater.apply(correction(share.batch_rows, agreed.loss_count), agreed.loss_total)
                updates.append(updated)
            for buffers in learner.buffers:
                buffers.end(updated)
            if phase is not self._phases[-1]:
                learner.set_step(step)
        gathering.sharers.set(None)

        updated = updates[0] if len(updates) == 1 else all(updates)
        if learner.follows_updates and (isinstance(updated, Tensor) or any(updates)):
            learner.after_update(step, updated)
        return Outcome(updated, sums, agreed.wishes)

    def rehearse(self, step: int, share: Share) -> None:
        """The passes of this rank's first micro-batch, with no update. Call it within `Network.rehearsing`."""
        for phase in self._phases:
            first = [one._replace(columns=copied(one.columns)) for one in share.micro_batches[:1]]
            with one_row_batch_norm(self._learner.modules) if share.batch_rows == 1 else nullcontext():
                phase.accumulate(step, Share(share.batch_rows, first), None, Wishes(), {}, None)

    def _check_trainable(self) -> None:
        if [parameter.requires_grad for parameter in self._learner.parameters] != self._trainable:
            raise Refused(
                "requires_grad changed during training, which workers and resumed runs would not follow. Set it in "
                "build_model, and use ls.Stages to change it; or run the part under torch.no_grad() for a while."
            )


class _Phase:
    """The forward and backward passes of one optimizer."""

    def __init__(self, learner: Learner, updater: Updater, group: Group, alone: bool) -> None:
        self._learner, self.updater = learner, updater
        self._name = () if updater.phase is None else (updater.phase,)
        trained = [p for p in (updater.parameters if self._name else learner.parameters) if p.requires_grad]
        self.replicas = Alone(trained if self._name else None)
        if learner.shards:
            self.replicas = ShardedReplicas(trained, group, learner.shards)
        elif group.distributed and not alone:
            self.replicas = Replicas(trained, group, bool(self._name))
        self._has_terms = False

    def accumulate(
        self, step: int, share: Share, sharers: Group | None, wishes: Wishes, sums: Sums, outputs: dict[str, Any] | None
    ) -> None:
        """With no `sharers`, the gradients stay on this rank."""
        if self._learner.shards:
            share = share._replace(micro_batches=list(self._learner.evenly(share.micro_batches)))
        self._step, self._share, self._sharers, self._sums, self._outputs = step, share, sharers, sums, outputs
        self._counts: list[Number] | None = None
        self.replicas.begin(wishes)
        for micro_batch in share.micro_batches:
            last = micro_batch is share.micro_batches[-1]
            self.replicas.accumulate(partial(self._forward, micro_batch), last and bool(sharers))
            if step == 0:  # Later changes are rare, and are found when saving.
                self._learner.check_shapes()
            for buffers in self._learner.buffers:
                buffers.after_micro_batch(micro_batch.number, last)

    def check_gradients(self, loss: Number) -> None:
        if all(parameter.grad is None for parameter in self.updater.parameters) and loss != 0 and math.isfinite(loss):
            raise Refused(
                'The "loss" depends on none of the optimizer\'s parameters. Use the model that step and '
                "build_optimizer are given, and no other copy of it."
            )

    def _forward(self, micro_batch: MicroBatch) -> Tensor:
        """Its total loss over the rows of the batch, which the true count corrects later, or over each term's count."""
        is_first, accumulates = micro_batch is self._share.micro_batches[0], len(self._share.micro_batches) > 1
        if self._has_terms and accumulates and is_first:
            self._agree_on_counts(list(map(self._count, self._share.micro_batches)))
        outputs = self._call(micro_batch)
        if outputs is None and self._name:  # This optimizer rests in this step.
            return torch.zeros((), requires_grad=True)
        loss, rows = outputs.get("loss") if hasattr(outputs, "get") else None, micro_batch.rows
        if isinstance(loss, Terms) and accumulates and not self._has_terms and is_first:
            self._has_terms = True
            self._learner.put_buffers_back()
            return self._forward(micro_batch)
        if not rows:  # A filler, which only takes part in the collective calls of the backward pass.
            nothing = means.share_of_loss(terms := means.terms_of(loss), [math.inf] * len(terms), 1)
            return _constant(0) if nothing is None else nothing
        if isinstance(loss, Terms) and not accumulates:
            self._agree_on_counts([means.term_counts(loss, rows)])

        own = means.add_outputs(self._sums, outputs, rows, "step", self.updater.prefix)
        if loss is None:
            raise Refused(f'step returned {list(outputs)} and no "loss", which is what training minimises.')
        if micro_batch.padding:
            means.refuse_bare_loss(outputs, micro_batch.padding)
        if self._outputs is not None and micro_batch.number == 0:
            self._outputs |= {self.updater.prefix + name: value for name, value in outputs.items()}
        if self._counts is None and not isinstance(loss, Terms):
            total, count = own["loss"]
            divisors: list[Number] = [self._share.batch_rows]
        elif self._counts is not None and len(self._counts) == len(means.terms_of(loss)):
            total, count = sum(total for name, (total, _) in own.items() if means.metric_name(name) == "loss"), rows
            divisors = list(map(means.as_divisor, self._counts))
        else:
            raise Refused(
                'The "loss" must have the same terms in each micro-batch of a step. Give an empty one a count of 0.'
            )
        self.replicas.count(total, count)
        share = means.share_of_loss(means.terms_of(loss), divisors, rows)
        if share is None:
            return _constant(total)
        return share if (scale := self.updater.loss_scale) is None else share * scale

    def _call(self, micro_batch: MicroBatch) -> Any:
        columns = self._learner.begin_pass(self._step, micro_batch.number, micro_batch.columns, *self._name)
        return self._learner.call("step", columns, *self._name)

    def _count(self, micro_batch: MicroBatch) -> list[Number]:
        """The counts of the loss's terms, by a forward pass of its own if the Trainer cannot tell them."""
        counts = None if self._learner.augments else self._learner.trainer._count_losses(micro_batch.columns)
        if counts is not None:
            return list(map(means.as_number, counts)) if micro_batch.rows else []
        with torch.no_grad():
            loss = (self._call(micro_batch._replace(columns=copied(micro_batch.columns))) or {}).get("loss")
        self._learner.put_buffers_back()
        return means.term_counts(loss, micro_batch.rows) if isinstance(loss, Terms) and micro_batch.rows else []

    def _agree_on_counts(self, micro_batches: list[list[Number]]) -> None:
        own: list[Number] = [sum(counts) for counts in zip_longest(*micro_batches, fillvalue=0.0)]
        if own and self._sharers and self._sharers.size > 1:
            totals = self._sharers.sum_totals({str(i): (0.0, count) for i, count in enumerate(means.to_floats(own))})
            own = [count for _, count in totals.values()]
        self._counts = own or self._counts


def _constant(total: Number) -> Tensor:
    if total != 0 and math.isfinite(total):
        raise Refused(
            'The "loss" has no gradient. Return the tensor that the model\'s output leads to, '
            "with no .item(), .detach() or torch.no_grad() on the way."
        )
    return torch.zeros((), requires_grad=True)


def correction(batch_rows: int, count: Number) -> Number:
    """The factor that turns a total over the batch's rows into a mean over its counted items."""
    if isinstance(count, Tensor):
        return torch.where(count > 0, batch_rows / count, 0.0)
    return batch_rows / count if count else 0.0
