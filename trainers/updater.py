"""Turns summed gradients into an update of the weights, or skips it when anything is not finite."""

import cmath
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep.datasets.errors import Refused
from lockstep.trainers.fused import Shortcut, fuse
from lockstep.trainers.means import Number
from lockstep.trainers.pacer import Pacer, rates
from lockstep.trainers.precision import LossScale
from lockstep.trainers.trainer import Trainer, overrides

_IMPLEMENTATION = ("fused", "foreach", "capturable")


def build_updaters(trainer: Trainer, model: torch.nn.Module, device: torch.device) -> list["Updater"]:
    """One for each phase of a step."""
    built = trainer.build_optimizer(model)
    phases: Mapping[Any, Any] = built if isinstance(built, Mapping) and built else {None: built}
    for phase, optimizer in phases.items():
        if not isinstance(optimizer, Optimizer) or not (phases is not built or isinstance(phase, str)):
            raise Refused(
                f"build_optimizer returned a {type(optimizer).__name__}{'' if phase is None else f' under {phase!r}'}"
                ", not a torch optimizer or a dict of them by name."
            )
    return [Updater(trainer, optimizer, phase, device) for phase, optimizer in phases.items()]


class Updater:
    """An optimizer and its schedule."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, phase: str | None, device: torch.device) -> None:
        self.optimizer, self.phase = optimizer, phase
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
        # A fused optimizer can skip an update on the GPU, unless Python code must know whether it did.
        watchers = (self.pacer.schedule, self._scale, phase, trainer.average_weights, trainer.rollbacks)
        self._skips_on_device = (
            fused and device.type == "cuda" and not any(watchers) and not overrides(trainer, "after_update")
        )

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by before the backward pass."""
        return self._scale.factor if self._scale else 1.0

    def apply(self, scale: Number, loss: Number) -> bool | Tensor:
        """Scale the gradients, clip them and update. Says whether it did."""
        scale = scale / self._scale.factor if self._scale else scale
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if gradients and isinstance(scale, Tensor):  # In another dtype it would take a kernel for each gradient.
            torch._foreach_mul_(gradients, scale.to(torch.promote_types(gradients[0].dtype, torch.float32)))
        elif gradients and scale != 1:
            torch._foreach_mul_(gradients, scale)
        finite = self._check_and_clip(gradients, loss)
        if isinstance(finite, Tensor) and self._skips_on_device:
            self._step((~finite).float())
            return finite
        return self.update(bool(finite))

    def update(self, updated: bool) -> bool:
        """Update with the gradients as they are, or count a skipped step."""
        if updated:
            self._step(None)
        self.pacer.advance(updated)
        self.skips_in_a_row = 0 if updated or self.phase is None else self.skips_in_a_row + 1
        if self._scale:
            self._scale.count(updated)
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
        fuse(self.optimizer, self.parameters[0].device)  # A new momentum needs its buffers.

    def _load(self, state: dict[str, Any], keep_settings: bool) -> None:
        saved = state["optimizer"]
        for old, group in zip(saved["param_groups"], self.optimizer.param_groups, strict=False):
            old.update(
                {key: group[key] for key in group if key != "params" and (keep_settings or key in _IMPLEMENTATION)}
            )
        self.optimizer.load_state_dict(saved)
        # Checkpoints are contiguous, and fused kernels assume that state is laid out like its parameter.
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and not parameter.is_contiguous():
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        if self._scale and "loss_scale" in state:
            self._scale.load_state_dict(state["loss_scale"])

    def _check_and_clip(self, gradients: list[Tensor], loss: Number) -> bool | Tensor:
        if not gradients or (self.clip is None and gradients[0].is_cpu):
            return cmath.isfinite(float(loss) + sum(gradient.sum().item() for gradient in gradients))
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self.clip is not None:
            torch._foreach_mul_(gradients, (self.clip / (norm + 1e-6)).clamp_(max=1.0))
        return (norm + loss).isfinite()

    def _kinds(self) -> str:
        parts = (self.optimizer, self.pacer.schedule)
        return " and ".join(type(part).__name__ for part in parts if part is not None)
