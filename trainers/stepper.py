"""One training step, and one evaluation of a micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import MicroBatch, Share
from lockstep.datasets.generators import seed_all
from lockstep.datasets.seeds import derive
from lockstep.trainers.buffers import Buffers, one_row_batch_norm
from lockstep.trainers.group import Group
from lockstep.trainers.learner import Learner
from lockstep.trainers.means import Number, Sums, add_outputs, loss_to_minimise, refuse_bare_loss
from lockstep.trainers.precision import autocast
from lockstep.trainers.replicas import Alone, Replicas, Wishes
from lockstep.trainers.trainer import overrides


class Outcome(NamedTuple):
    """What a step came to."""

    updated: bool | Tensor
    sums: Sums
    """Of this rank's rows."""
    wishes: Wishes


class Stepper:
    """Runs the user's `step` and `eval_step`."""

    def __init__(self, learner: Learner, group: Group) -> None:
        self._learner = learner
        self._trainer = learner.trainer
        self._device = group.device
        self._trainable = [parameter.requires_grad for parameter in learner.parameters]
        trained = [parameter for parameter in learner.parameters if parameter.requires_grad]
        self._replicas = Replicas(trained, group) if group.distributed else Alone()
        self._buffers = Buffers.of(learner.modules, group)
        self._has_after_update = overrides(self._trainer, "after_update")
        self.passes = 0
        """Forward passes so far, which shows that the worker has not hung."""

    def train(self, step: int, share: Share, wishes: Wishes) -> Outcome:
        """Take step number `step`. Every rank must, even one with no rows."""
        sums: Sums = {}
        for parameter in self._learner.parameters:
            parameter.grad = None
        for buffers in self._buffers:
            buffers.begin()
        self._replicas.begin(sums, wishes)

        with one_row_batch_norm(self._learner.modules) if share.batch_rows == 1 else nullcontext():
            for micro_batch in share.micro_batches:
                last = micro_batch is share.micro_batches[-1]
                seed_all(derive(self._trainer.seed, "train", step, micro_batch.number), self._device)
                self._replicas.accumulate(partial(self._forward, micro_batch, share.batch_rows, sums), last)
                if step == 0:  # Later changes are rare, and are found when saving.
                    self._learner.check_shapes()
                for buffers in self._buffers:
                    buffers.after_micro_batch(micro_batch.number, last)

        self._check_trainable()
        agreed = self._replicas.agree()
        self._learner.set_step(step + 1)  # A schedule that reads the progress sets the rate of the next step.
        updated = self._learner.updater.apply(_correction(share.batch_rows, agreed.loss_count), agreed.loss_total)
        for buffers in self._buffers:
            buffers.end(updated)
        if self._has_after_update and updated:
            seed_all(derive(self._trainer.seed, "after_update", step), self._device)
            with torch.no_grad():
                self._trainer.after_update(self._learner.model)
        return Outcome(updated, sums, agreed.wishes)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for the model and for the Trainer's other modules. Each gets its own mode back."""
        modules = self._learner.modules
        modes = [(module, module.training) for module in modules.modules()]
        modules.eval()
        for buffers in self._buffers:
            buffers.begin()
        with torch.no_grad():
            yield
        modules.train()
        for module, training in modes:
            module.training = training

    def evaluate(self, split: str, micro_batch: MicroBatch, sums: Sums) -> None:
        """Add one micro-batch's metrics to `sums`. Its random numbers are the same at every evaluation."""
        seed_all(derive(self._trainer.seed, f"evaluate {split}", micro_batch.number), self._device)
        self._call("eval_step", micro_batch, sums)
        for buffers in self._buffers:
            buffers.put_back()

    def _forward(self, micro_batch: MicroBatch, batch_rows: int, sums: Sums) -> Tensor:
        return loss_to_minimise(self._call("step", micro_batch, sums), micro_batch.rows, batch_rows)

    def _call(self, method: str, micro_batch: MicroBatch, sums: Sums) -> dict[str, Tensor]:
        with autocast(self._trainer.precision, self._device):
            outputs: dict[str, Tensor] = getattr(self._trainer, method)(self._learner.model, micro_batch.columns)
        add_outputs(sums, outputs, micro_batch.rows, method)
        if micro_batch.padding:
            refuse_bare_loss(outputs, micro_batch.padding)
        self.passes += 1
        return outputs

    def _check_trainable(self) -> None:
        if [parameter.requires_grad for parameter in self._learner.parameters] != self._trainable:
            raise Refused(
                "requires_grad changed during training, which workers and resumed runs would not follow. "
                "Set it in build_model; to hold a part still for a while, run it under torch.no_grad()."
            )


def _correction(batch_rows: int, count: Number) -> Number:
    """The factor that turns a total over the batch's rows into a mean over its counted items."""
    if isinstance(count, Tensor):
        return torch.where(count > 0, batch_rows / count, 0.0)
    return batch_rows / count if count else 0.0
