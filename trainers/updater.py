"""Turns summed gradients into an update of the weights, or skips it when anything is not finite."""

import cmath
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep.datasets.errors import Refused
from lockstep.trainers.forecast import Forecast
from lockstep.trainers.fused import Shortcut, fuse, has_hooks
from lockstep.trainers.means import Number
from lockstep.trainers.pacer import Pacer, rates
from lockstep.trainers.pieces import local
from lockstep.trainers.precision import LossScale, LossScaleOnCard
from lockstep.trainers.ranking import Metrics
from lockstep.trainers.schedules import Following
from lockstep.trainers.trainer import Trainer, overrides

if TYPE_CHECKING:
    from lockstep.trainers.sharding import Shards

_IMPLEMENTATION = ("fused", "foreach", "capturable")


def build_updaters(
    trainer: Trainer, model: torch.nn.Module, device: torch.device, shards: Shards | None
) -> list[Updater]:
    """One for each phase of a step."""
    built = trainer.build_optimizer(model)
    phases: Mapping[Any, Any] = built if isinstance(built, Mapping) and built else {None: built}
    for phase, optimizer in phases.items():
        if not isinstance(optimizer, Optimizer) or not (phases is not built or isinstance(phase, str)):
            raise Refused(
                f"build_optimizer returned a {type(optimizer).__name__}{'' if phase is None else f' under {phase!r}'}"
                ", not a torch optimizer or a dict of them by name."
            )
    return [Updater(trainer, optimizer, phase, device, shards) for phase, optimizer in phases.items()]


class Updater:
    """An optimizer and its schedule."""

    def __init__(
        self, trainer: Trainer, optimizer: Optimizer, phase: str | None, device: torch.device, shards: Shards | None
    ) -> None:
        self.optimizer, self.phase, self._shards = optimizer, phase, shards
        self.prefix = "" if phase is None else f"{phase}_"
        """Of the names of its metrics."""
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise Refused("None of the optimizer's parameters requires a gradient, so there is nothing to train.")
        self.pacer = Pacer(trainer, optimizer, phase)
        fused = fuse(optimizer, device)  # After the schedule, which may set the momentum.
        self._step = Shortcut(optimizer)
        self.clip = trainer.clip
        self.skips_in_a_row = 0
        """Of a phase, which may rest in between."""
        self._scale = LossScale() if trainer.precision == "fp16" else None
        self._device, self._is_ahead = device, False
        self._forecast: Forecast | None = None
        self._scale_on_card: LossScaleOnCard | None = None
        schedule = self.pacer.schedule
        reasons = {
            "the model is sharded": shards,
            "there are several optimizers": phase is not None,
            f"{type(optimizer).__name__} has no fused kernel here": not fused,
            "the optimizer has hooks": has_hooks(optimizer),
            "the schedule is not one of ls.schedules": not isinstance(schedule, Following | None),
            "the Trainer has after_update": overrides(trainer, "after_update"),
            "rollbacks is set": trainer.rollbacks,
        }
        self.why_host_waits = next((reason for reason, holds in reasons.items() if holds), None)
        """Why Python code must know, in each step, whether the update was skipped."""

    def run_ahead(self) -> None:
        """From now on the card decides whether to update, if it can, and `catch_up` tells the host later."""
        if not self.why_host_waits and not self.parameters[0].is_cpu:
            self._is_ahead = True
            self._forecast = self.pacer.schedule and Forecast(self.pacer.schedule, self._device)
            self._scale_on_card = LossScaleOnCard(self._scale, self._device) if self._scale else None

    def catch_up(self, updated: list[bool]) -> None:
        """With what came of all steps since the last call."""
        if self._is_ahead:
            for flag in updated:
                self._count(flag)
            if self._forecast:
                self._forecast.catch_up(sum(updated))

    def evaluated(self, metrics: Metrics) -> None:
        self.pacer.evaluated(metrics)
        if self._forecast and self.pacer.needs_monitor:
            self._forecast.renew()

    @property
    def loss_scale(self) -> Number | None:
        """What the loss is multiplied by before the backward pass."""
        scale = self._scale_on_card or self._scale
        return scale.factor if scale else None

    def apply(self, scale: Number, loss: Number) -> bool | Tensor:
        """Scale the gradients, clip them and update. Says whether it did."""
        scale = scale if (factor := self.loss_scale) is None else scale / factor
        whole = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        gradients = list(map(local, whole)) if self._shards else whole
        if gradients and isinstance(scale, Tensor):  # In another dtype it would take a kernel for each gradient.
            torch._foreach_mul_(gradients, scale.to(torch.promote_types(gradients[0].dtype, torch.float32)))
        elif gradients and scale != 1:
            torch._foreach_mul_(gradients, scale)
        finite = self._check_and_clip(gradients, loss, self._shards.norm(whole) if self._shards else None)
        if not self._is_ahead:
            return self.update(bool(finite))
        finite = torch.as_tensor(finite, device=self._device)
        self._step((~finite).float(), self._forecast.rates() if self._forecast else None)
        for follower in (self._forecast, self._scale_on_card):
            if follower:
                follower.count(finite)
        return finite

    def update(self, updated: bool) -> bool:
        """Update with the gradients as they are, or count a skipped step."""
        if updated:
            self._step(None)
        self._count(updated)
        return updated

    def state_dict(self) -> dict[str, Any]:
        scale = {"loss_scale": self._scale.state_dict()} if self._scale else {}
        own = {"kinds": self._kinds(), "skips_in_a_row": self.skips_in_a_row, **scale}
        return {"optimizer": self.optimizer.state_dict(), **self.pacer.state_dict(), **own}

    def resume(self, state: dict[str, Any], replay: Callable[[int], None] | None) -> None:
        """Continue from a checkpoint.

        With `replay`, `train_for` has changed, and the saved schedule may hold the old length. The
        new one is run up to here instead; `replay` is told how many steps are done before each advance.
        """
        if state["kinds"] != self._kinds():
            raise Refused(
                f"The checkpoint was trained with {state['kinds']}, and the Trainer now builds {self._kinds()}. "
                "Undo that change, or use another dir."
            )
        if replay is None:
            self.pacer.load_state_dict(state)
        elif self.pacer.schedule is None:
            if rates(state["optimizer"]["param_groups"]) != rates(self.optimizer.param_groups):
                raise Refused(
                    "The learning rate was changed outside build_schedule, so a new train_for may alter its past. "
                    "Keep train_for as it was, or fork the run."
                )
        elif not self.pacer.replay(state, state["scheduled_steps"], replay):
            raise Refused(
                "With this train_for, the schedule gives other learning rates for the steps already done. "
                "Keep train_for as it was, or fork the run."
            )
        self.skips_in_a_row = state.get("skips_in_a_row", 0)
        self._load(state, keep_settings=bool(replay and self.pacer.schedule))

    def fork(self, state: dict[str, Any], steps: int, set_step: Callable[[int], None]) -> None:
        """Take over a checkpoint's moments, with this Trainer's settings and its schedule after `steps` steps."""
        was, now = (kinds.partition(" and ")[0] for kinds in (state["kinds"], self._kinds()))
        sizes = [
            [len(g["params"]) for g in gs] for gs in (state["optimizer"]["param_groups"], self.optimizer.param_groups)
        ]
        if was != now or sizes[0] != sizes[1]:
            raise Refused(
                f"The checkpoint has the state of {was} for groups of {sizes[0]} parameters, and the Trainer builds "
                f"{now} for {sizes[1]}. To start from the weights alone, use init_from."
            )
        self.pacer.replay(state, steps, set_step)
        self._load(state, keep_settings=True)

    def _count(self, updated: bool) -> None:
        self.pacer.advance(updated)
        self.skips_in_a_row = 0 if updated or self.phase is None else self.skips_in_a_row + 1
        if self._scale:
            self._scale.count(updated)

    def _load(self, state: dict[str, Any], keep_settings: bool) -> None:
        saved = state["optimizer"]
        for old, group in zip(saved["param_groups"], self.optimizer.param_groups, strict=False):
            old.update(
                {key: group[key] for key in group if key != "params" and (keep_settings or key in _IMPLEMENTATION)}
            )
        self.optimizer.load_state_dict(saved)
        fuse(self.optimizer, self._device)  # A new momentum needs its buffers, as does one that was not fused.
        # Checkpoints are contiguous, and fused kernels assume that state is laid out like its parameter.
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and not parameter.is_contiguous():
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        if self._scale and "loss_scale" in state:
            self._scale.load_state_dict(state["loss_scale"])

    def _check_and_clip(self, gradients: list[Tensor], loss: Number, norm: Tensor | None) -> bool | Tensor:
        if not gradients or (self.clip is None and norm is None and gradients[0].is_cpu):
            return cmath.isfinite(float(loss) + sum(gradient.sum().item() for gradient in gradients))
        if norm is None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self.clip is not None:
            torch._foreach_mul_(gradients, (self.clip / (norm + 1e-6)).clamp_(max=1.0))
        return (norm + loss).isfinite()

    def _kinds(self) -> str:
        parts = (self.optimizer, self.pacer.schedule)
        return " and ".join(type(part).__name__ for part in parts if part is not None)
