"""Sums a step's gradients over the workers with torch DDP or FSDP, without wrapping the user's model."""

import time
import warnings
import weakref
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lockstep.trainers.group import Group
from lockstep.trainers.means import Number, to_floats
from lockstep.trainers.pieces import is_spread

if TYPE_CHECKING:
    from lockstep.trainers.sharding import Shards


class Wishes(NamedTuple):
    """What one rank wants done after a step. All ranks must do it after the same step."""

    stop: bool = False
    save: bool = False


class Agreement(NamedTuple):
    """What all ranks know after the backward pass."""

    loss_total: Number
    loss_count: Number
    wishes: Wishes


Forward = Callable[[], Tensor]


class Alone:
    """The replicas of a run with one process."""

    def __init__(self, only: list[nn.Parameter] | None) -> None:
        """With `only`, no other parameter gets a gradient."""
        self._only = only

    def begin(self, wishes: Wishes) -> None:
        """Start a step."""
        self._wishes = wishes
        self._loss: tuple[Number, Number] | None = None

    def count(self, total: Number, count: Number) -> None:
        """Add a micro-batch's loss, before its backward pass."""
        self._loss = (total, count) if self._loss is None else (self._loss[0] + total, self._loss[1] + count)

    def accumulate(self, forward: Forward, last: bool) -> None:
        """Add one micro-batch's gradient. After the last, gradients are sums over all workers."""
        forward().backward(inputs=self._only)

    def agree(self) -> Agreement:
        """End the step."""
        return Agreement(*(self._loss or (0.0, 0.0)), self._wishes)


class Replicas(Alone):
    """The replicas of a run on Ray Train workers."""

    def __init__(self, parameters: list[nn.Parameter], group: Group, exclusive: bool) -> None:
        super().__init__(parameters if exclusive else None)
        self._parameters = parameters
        self._group = group
        self._late_wishes: tuple[Tensor, torch.cuda.Event] | None = None
        with warnings.catch_warnings(action="ignore"):
            # The module holds no buffers (see Buffers), and every rank already has rank 0's weights.
            self._ddp = DistributedDataParallel(_Calls(parameters), gradient_as_bucket_view=True, init_sync=False)
        # Weak, since the collector cannot see a cycle through DDP's reducer, and a warm worker would keep every model.
        self._ddp.register_comm_hook(weakref.proxy(self), _sum_bucket)

        # DDP regroups its buckets at its second pass, which would make the first step of a resumed run add
        # in another order. These two passes are thrown away, and order the buckets last parameter first.
        self.begin(Wishes())
        for _ in range(2):
            self._ddp(partial(reduce, _Touch.apply, parameters, self._nothing())).backward()

    def begin(self, wishes: Wishes) -> None:
        super().begin(wishes)
        self._notes: Tensor | None = None

    def accumulate(self, forward: Forward, last: bool) -> None:
        if not last:
            with self._ddp.no_sync():
                self._ddp(forward).backward(inputs=self._only)
            return
        before = list(map(_gradient_version, self._parameters))
        self._forward_to_sum(forward).backward(inputs=self._only)
        if self._notes is None:  # DDP is still waiting for parameters that the pass left out.
            left_out = [
                p for p, version in zip(self._parameters, before, strict=True) if _gradient_version(p) == version
            ]
            _Touch.apply(self._nothing(), *left_out).backward()
        self._group.seconds += time.perf_counter() - self._sent_at

    def agree(self) -> Agreement:
        if self._notes is None:  # This rank had no rows.
            self.accumulate(self._nothing, last=True)
        notes = self._notes
        assert notes is not None
        if self._unused:
            # A parameter that no rank used has no gradient, as in one process, and so does not decay.
            for parameter, users in zip(self._parameters, notes[4:].tolist(), strict=True):
                if not users:
                    parameter.grad = None
        if notes.is_cpu:
            total, count, stop, save = notes.tolist()[:4]
            return Agreement(total, count, Wishes(stop > 0, save > 0))
        return Agreement(notes[0], notes[1], self._one_step_late(notes[2:4]))

    def _forward_to_sum(self, forward: Forward) -> Tensor:
        if self._group.device.type == "cuda":  # torch.compile cuts its graphs at the buckets only inside DDP.
            loss: Tensor = self._ddp(forward)
            return loss
        # All that DDP's forward has to do here. The rest of it is a fifteenth of a small model's step.
        self._ddp.reducer.prepare_for_forward()
        loss = forward()
        self._ddp.reducer.prepare_for_backward([])
        return loss

    def sum_bucket(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.is_last():
            self._notes = self._write_notes()
            summed = self._group.start_sum(self._notes, bucket.buffer())
            self._sent_at = time.perf_counter()
            return summed
        return self._group.start_sum(bucket.buffer())

    def _write_notes(self) -> Tensor:
        """The loss, the wishes, and which parameters have a gradient here."""
        used = [parameter.grad is not None for parameter in self._parameters]
        self._unused = not all(used)
        loss = self._loss or (0.0, 0.0)
        on_host = [0.0 if isinstance(number, Tensor) else number for number in loss]
        notes = torch.from_numpy(np.array([*on_host, *self._wishes, *used], np.float64))
        if self._group.device.type == "cuda":
            notes = notes.pin_memory().to(self._group.device, non_blocking=True)
            for place, number in enumerate(loss):
                if isinstance(number, Tensor):
                    notes[place] = number
        return notes

    def _one_step_late(self, wishes: Tensor) -> Wishes:
        """The wishes of the step before, which the host can read without draining the GPU's queue."""
        before, copied = self._late_wishes, torch.cuda.Event()
        self._late_wishes = (wishes.to("cpu", non_blocking=True), copied)
        copied.record()
        if before is None:
            return Wishes()
        before[1].synchronize()
        return Wishes(*map(bool, before[0].tolist()))

    def _nothing(self) -> Tensor:
        return torch.zeros((), device=self._group.device, requires_grad=True)


class ShardedReplicas(Alone):
    """Each pass sums its gradients, and leaves a rank only those of its own rows."""

    def __init__(self, parameters: list[nn.Parameter], group: Group, shards: Shards) -> None:
        super().__init__(None)
        self._parameters, self._group, self._shards = parameters, group, shards

    def begin(self, wishes: Wishes) -> None:
        super().begin(wishes)
        self._shards.used.clear()

    def accumulate(self, forward: Forward, last: bool) -> None:
        self._shards.accumulate(forward)

    def agree(self) -> Agreement:
        used = [p in self._shards.used if is_spread(p) else p.grad is not None for p in self._parameters]
        own = [*to_floats(list(self._loss or (0.0, 0.0))), *self._wishes, *used]
        total, count, stop, save, *users = self._group.start_sum(torch.from_numpy(np.array(own, float))).wait().tolist()
        for parameter, is_used in zip(self._parameters, users, strict=True):
            if not is_used:
                parameter.grad = None
            elif not is_spread(parameter):
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._group.start_sum(gradient.reshape(-1)).wait().view_as(parameter)
        return Agreement(total, count, Wishes(stop > 0, save > 0))


def _sum_bucket(replicas: Replicas, bucket: GradBucket) -> Future[Tensor]:
    return replicas.sum_bucket(bucket)


def _gradient_version(parameter: Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient.data_ptr(), gradient._version)


class _Calls(nn.Module):
    """What DDP wraps: the parameters, and a forward pass that calls whatever it is given."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        # A ParameterList would replace those of a TorchScript file, which are plain tensors, with copies.
        self._parameters.update({str(number): parameter for number, parameter in enumerate(parameters)})

    def forward(self, forward: Forward) -> Tensor:
        return forward()


class _Touch(torch.autograd.Function):
    """Puts parameters in the graph with no gradient, so that DDP does not wait for those that a pass left out."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * (len(ctx.needs_input_grad) - 1)
