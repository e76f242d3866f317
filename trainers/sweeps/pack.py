"""One training step of several trials, as one batched model.

Each trial keeps its own model, optimizer and schedule. Their weights are slices of stacked tensors, over which
`step` is mapped, so only the forward and backward passes are shared.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.datasets.feed import Feed, MicroBatch, Share
from lockstep.datasets.generators import seed_all
from lockstep.datasets.rows import copied
from lockstep.datasets.seeds import derive
from lockstep.trainers import gathering, means
from lockstep.trainers.attributes import is_users_object
from lockstep.trainers.buffers import one_row_batch_norm
from lockstep.trainers.learner import Learner
from lockstep.trainers.means import Sums
from lockstep.trainers.network import Network
from lockstep.trainers.pools import Collect, Score
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.stepper import Outcome, correction
from lockstep.trainers.sweeps.mapped import Mapped
from lockstep.trainers.trainer import overrides

_Numbers = tuple[list[str], Tensor]
"""The names of the metrics, and a row for each trial with the total and the count of each."""


class Unpackable(Exception):
    """Says why. With a `field`, trials that agree in that can still be packed."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason, field)
        self.reason, self.field = reason, field


def check_packable(learner: Learner) -> None:
    own = set(learner.modules.parameters())
    [updater, *more] = learner.updaters
    if more or updater.phase is not None:
        raise Unpackable("it has several optimizers")
    if not own.issuperset(updater.parameters):
        raise Unpackable("its optimizer has parameters outside the model")
    if not all(parameter.is_contiguous() for parameter in own):
        raise Unpackable("its weights are not contiguous, as with channels_last")
    if overrides(learner.trainer, "after_update"):
        raise Unpackable("after_update may change the model in ways that the pack would not follow")
    for path, value in learner.stateful.items():
        if is_users_object(value):
            raise Unpackable(f"step may change the state of self.{path}")


class Pack:
    """The trials that take the next steps together."""

    def __init__(self, lead: Network, learners: Sequence[Learner], device: torch.device) -> None:
        """`lead` runs `step` for all. It has no optimizer, and its own weights are not used."""
        self._lead, self._learners, self._device = lead, learners, device
        self._is_half = lead.trainer.precision not in ("fp32", "tf32")
        self._rows_last = dict.fromkeys(("step", "eval_step"), not self._is_half)  # Autocast has its own rules.
        self._shared: dict[str, Tensor] = {}
        self._stacks: dict[str, Tensor] = {}
        self._trained: dict[str, list[Tensor]] = {}
        states = [_tensors(learner) for learner in learners]
        for name in _tensors(lead):
            own = [state[name] for state in states]
            if any(tensor.requires_grad != own[0].requires_grad for tensor in own):
                raise Unpackable("its trials train different weights")
            is_frozen = isinstance(own[0], nn.Parameter) and not own[0].requires_grad
            if is_frozen and all(torch.equal(tensor, own[0]) for tensor in own):
                self._shared[name] = own[0]
                continue
            if len(set(own)) < len(own):
                raise Unpackable("build_model gives each trial the same module")
            stack = torch.stack([tensor.detach() for tensor in own])
            for tensor, part in zip(own, stack, strict=True):
                tensor.data = part
            self._stacks[name] = stack.requires_grad_(own[0].requires_grad)
            if stack.requires_grad:
                self._trained[name] = own
        names = {tensor: name for name, tensor in _tensors(lead).items()}
        self._places = [
            (holder, key, names[tensor])
            for module in lead.modules.modules()
            for holder in (module._parameters, module._buffers)
            for key, tensor in holder.items()
            if tensor is not None and tensor in names
        ]
        self._leaves = [self._stacks[name] for name in self._trained]
        self._gradients = [torch.zeros_like(leaf) for leaf in self._leaves]
        self._slices = [gradient.unbind() for gradient in self._gradients]
        self._weights = [weight for own in self._trained.values() for weight in own]
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        self._buffers = [buffers for learner in learners for buffers in learner.buffers]

    def verify(self, step: int, share: Share) -> None:
        """Refuse a step whose gradients would differ from each trial's own, as when it draws other random numbers."""
        if any(_settings(learner) != _settings(self._learners[0]) for learner in (self._lead, *self._learners)):
            raise Unpackable("something besides build_model sets an attribute or a hook of the model")
        micro_batch, tolerance = share.micro_batches[0], 1e-3 if self._device.type == "cpu" else 1e-2
        tolerance = tolerance if self._lead.trainer.precision == "fp32" else 0.2
        for buffers in self._buffers:
            buffers.begin()
        self._lead.set_step(step)
        packed = self._backward(step, share, micro_batch._replace(columns=copied(micro_batch.columns)))[0]
        for buffers in self._buffers:
            buffers.put_back()
        for member, learner in enumerate(self._learners):
            columns = learner.begin_pass(step, micro_batch.number, copied(micro_batch.columns))
            with one_row_batch_norm(learner.modules) if share.batch_rows == 1 else nullcontext():
                loss = _loss(_sums(learner.call("step", columns), micro_batch), share)
            own = torch.autograd.grad(loss, [each[member] for each in self._trained.values()], materialize_grads=True)
            learner.put_buffers_back()
            gaps = [mine if theirs is None else mine - theirs[member] for mine, theirs in zip(own, packed, strict=True)]
            if _norm(gaps) > tolerance * _norm(own) + 1e-6:
                raise Unpackable("its gradients differ under vmap, as they do where it draws other random numbers")

    def train(self, step: int, share: Share, wishes: Sequence[Wishes]) -> list[Outcome]:
        """Take step number `step`."""
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            raise Unpackable("its optimizer replaces the weights in place of writing into them")
        for buffers in self._buffers:
            buffers.begin()
        self._lead.set_step(step)
        used, parts = [False] * len(self._leaves), []
        for micro_batch in share.micro_batches:
            gradients, numbers = self._backward(step, share, micro_batch)
            parts.append(numbers)
            for place, gradient in enumerate(gradients):
                if gradient is not None:
                    (Tensor.add_ if used[place] else Tensor.copy_)(self._gradients[place], gradient)
                    used[place] = True
            for buffers in self._buffers:
                buffers.after_micro_batch(micro_batch.number, micro_batch is share.micro_batches[-1])

        checks = [g.view(len(g), -1).sum(1) for g, has in zip(self._gradients, used, strict=True) if has]
        sums = self._added(parts)
        for parameters, slices, has in zip(self._trained.values(), self._slices, used, strict=True):
            for parameter, gradient in zip(parameters, slices, strict=True):
                parameter.grad = gradient if has else None
        losses = [name for name in sums[0] if means.metric_name(name) == "loss"]
        return [
            Outcome(self._update(learner, step, share, [own[name] for name in losses], check), own, wish)
            for learner, own, check, wish in zip(
                self._learners, sums, torch.stack(checks).sum(0).tolist(), wishes, strict=True
            )
        ]

    def evaluate(self, split: str, feed: Feed, stop_requested: Callable[[], bool]) -> list[Sums]:
        """What each trial's pass over a set comes to. It is empty for those that must make their own."""
        lead, parts = self._lead, []
        lead.set_step(self._learners[0].trainer.progress.step)
        for buffers in self._buffers:
            buffers.begin()
        gathering.sharers.set(Unpackable("it calls ls.gather"))
        with lead.evaluating(), closing(feed.once()) as micro_batches:
            try:
                for micro_batch in micro_batches:
                    if stop_requested():
                        raise Unpackable("it is to stop")
                    begin = partial(self._seeded, derive(lead.trainer.seed, f"evaluate {split}", micro_batch.number))
                    try:
                        parts.append(self._mapped("eval_step", micro_batch, None, begin)[1])
                    finally:
                        for buffers in self._buffers:
                            buffers.put_back()
            except Exception:
                parts = []
        gathering.sharers.set(None)
        return self._added(parts)

    def _update(self, learner: Learner, step: int, share: Share, terms: list[Any], check: float) -> bool | Tensor:
        [updater], total = learner.updaters, sum(total for total, _ in terms)
        scale = correction(share.batch_rows, terms[0][1]) if len(terms) == 1 else 1.0
        learner.set_step(step + 1)
        # The check for all trials at once spares each its own, unless its gradients are to be changed.
        is_plain = scale == 1 and not updater.clip
        updated = updater.update(math.isfinite(total + check)) if is_plain else updater.apply(scale, total)
        for buffers in learner.buffers:
            buffers.end(updated)
        if learner.follows_updates and updated:
            learner.after_update(step)
        return updated

    def _backward(self, step: int, share: Share, micro_batch: MicroBatch) -> tuple[Sequence[Any], _Numbers]:
        """The gradients, and what the metrics come to."""
        begin = partial(self._lead.begin_pass, step, micro_batch.number)
        accumulates = len(share.micro_batches) > 1
        gathering.sharers.set(Unpackable("it calls ls.gather under accumulation") if accumulates else None)
        with one_row_batch_norm(self._lead.modules) if share.batch_rows == 1 else nullcontext():
            losses, numbers = self._mapped("step", micro_batch, share, begin)
        gathering.sharers.set(None)
        return torch.autograd.grad(losses, self._leaves, torch.ones_like(losses), allow_unused=True), numbers

    def _seeded(self, seed: int, columns: Any) -> Any:
        seed_all(seed, self._device)
        return columns

    def _mapped(
        self, method: str, micro_batch: MicroBatch, share: Share | None, begin: Callable[[Any], Any]
    ) -> tuple[Tensor, _Numbers]:
        """One forward pass of all. With a `share`, it also gives each trial's loss."""
        names: list[str] = []
        rows_last = self._rows_last[method]
        columns = copied(micro_batch.columns) if rows_last else micro_batch.columns  # A second try needs them as given.
        columns = begin(columns)

        def forward(*stacked: Tensor) -> tuple[Tensor, Tensor]:
            with self._lead_holding(stacked), Mapped(rows_last, self._device) as mode:
                outputs = self._lead.call(method, columns)
            if mode.has_drawn and (rows_last or not share or self._is_half):
                raise RuntimeError("random numbers that may follow strides or dtypes, where no check would show it")
            if not share and any(isinstance(value, Collect | Score) for value in outputs.values()):
                raise Unpackable("it collects values")
            sums = _sums(outputs, micro_batch)
            names.extend(sums)
            numbers = torch.stack(
                [torch.as_tensor(n, dtype=torch.float64, device=self._device) for pair in sums.values() for n in pair]
            ).detach()
            return _loss(sums, share) if share else numbers, numbers

        try:
            losses, numbers = torch.vmap(forward, randomness="same")(*self._stacks.values())
        except RuntimeError:
            if not rows_last:
                raise
            self._rows_last[method] = False
            for buffers in self._buffers:
                buffers.put_back()
            return self._mapped(method, micro_batch, share, begin)
        return losses, (names, numbers)

    def _added(self, parts: Iterable[_Numbers]) -> list[Sums]:
        sums: list[Sums] = [{} for _ in self._learners]
        for names, numbers in parts:
            for own, row in zip(sums, numbers.tolist(), strict=True):
                for name, total, count in zip(names, row[::2], row[1::2], strict=True):
                    before = own.get(name)
                    own[name] = (total, count) if before is None else (before[0] + total, before[1] + count)
        return sums

    @contextmanager
    def _lead_holding(self, stacked: Sequence[Tensor]) -> Iterator[None]:
        """What `torch.func.functional_call` does, less its search for each tensor's place at every step."""
        tensors = dict(zip(self._stacks, stacked, strict=True)) | self._shared
        places: list[Any] = self._places
        own = [holder[key] for holder, key, _ in places]
        for holder, key, name in places:
            holder[key] = tensors[name]
        try:
            yield
            if any(holder[key] is not tensors[name] for holder, key, name in places):
                raise Unpackable("its model replaces a buffer in place of writing into it")
        finally:
            for (holder, key, _), tensor in zip(places, own, strict=True):
                holder[key] = tensor


def _tensors(network: Network) -> dict[str, Tensor]:
    """The parameters and the saved buffers, with one name for each that is tied."""
    modules, saved = network.modules, network.modules.state_dict(keep_vars=True)
    return dict(modules.named_parameters()) | {name: b for name, b in modules.named_buffers() if name in saved}


def _settings(network: Network) -> list[Any]:
    """What the pack would miss of a trial's model, since it takes only the tensors."""
    return [
        {
            name: len(value) if name.endswith("hooks") else value
            for name, value in vars(module).items()
            if name.endswith("hooks") or (isinstance(value, int | float | str) and not name.startswith("_"))
        }
        for module in network.modules.modules()
    ]


def _sums(outputs: Any, micro_batch: MicroBatch) -> Sums:
    """The total and the count of each metric, with their gradients and with no tensor read."""
    sums = means.add_outputs({}, outputs, micro_batch.rows, "step", number=_summed)
    if micro_batch.padding:
        means.refuse_bare_loss(outputs, micro_batch.padding)
    return sums


def _loss(sums: Sums, share: Share) -> Any:
    """A micro-batch's share of it."""
    terms: list[Any] = [pair for name, pair in sums.items() if means.metric_name(name) == "loss"]
    if not terms:
        raise Unpackable('step returns no "loss"')
    if len(terms) == 1:
        return terms[0][0] / share.batch_rows
    if len(share.micro_batches) > 1:
        raise Unpackable("its loss has several terms under accumulation")
    return sum(total / means.as_divisor(count) for total, count in terms)


def _summed(value: Any) -> Any:
    return value.sum(dtype=torch.float64) if isinstance(value, Tensor) else float(value)


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor, dtype=torch.float64).item() for tensor in tensors))
