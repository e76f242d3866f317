"""Turns summed gradients into an update of the weights, or skips it when anything is not finite."""

import cmath
import struct
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep.datasets.errors import Refused
from lockstep.trainers.fused import Shortcut, fuse
from lockstep.trainers.means import Number
from lockstep.trainers.trainer import Trainer, overrides

_IMPLEMENTATION = ("fused", "foreach", "capturable")


def _rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group.get("lr") or 0) for group in groups]


class Updater:
    """The optimizer and its schedule."""

    def __init__(self, trainer: Trainer, model: torch.nn.Module, device: torch.device) -> None:
        self.optimizer = trainer.build_optimizer(model)
        if not isinstance(self.optimizer, Optimizer):
            raise Refused(f"build_optimizer returned a {type(self.optimizer).__name__}, not a torch optimizer.")
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.schedule = trainer.build_schedule(self.optimizer)
        usable = hasattr(self.schedule, "step") and not isinstance(self.schedule, ReduceLROnPlateau)
        if self.schedule is not None and not usable:
            raise Refused(
                f"build_schedule returned a {type(self.schedule).__name__}. "
                "Return a torch scheduler whose step() takes no metric."
            )
        fused = fuse(self.optimizer, device)  # After the schedule, which may set the momentum.
        self._step = Shortcut(self.optimizer)
        self._clip = trainer.clip
        self._rates: list[float] = []
        self._rates_checksum = 0
        self._steps = 0
        self._skipped_steps: list[int] = []
        # A fused optimizer can skip an update on the GPU, unless Python code must know whether it did.
        self._skips_on_device = (
            fused and device.type == "cuda" and self.schedule is None and not overrides(trainer, "after_update")
        )

    @property
    def last_lr(self) -> float:
        """The learning rate of the first parameter group in the last update."""
        return (self._rates or _rates(self.optimizer.param_groups))[0]

    def apply(self, scale: Number, loss: Number) -> bool | Tensor:
        """Scale the gradients, clip them and update. Says whether it did."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if gradients and isinstance(scale, Tensor):  # In another dtype it would take a kernel for each gradient.
            torch._foreach_mul_(gradients, scale.to(torch.promote_types(gradients[0].dtype, torch.float32)))
        elif gradients and scale != 1:
            torch._foreach_mul_(gradients, scale)
        finite = self._check_and_clip(gradients, loss)
        if isinstance(finite, Tensor) and self._skips_on_device:
            self._step((~finite).float())
            return finite
        if finite:
            self._step(None)
        self._advance_schedule(bool(finite))
        return bool(finite)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "kinds": self._kinds(),
            "scheduled_steps": self._steps,
            "skipped_steps": self._skipped_steps,
            "rates": self._rates,
            "rates_checksum": self._rates_checksum,
        }

    def load_state_dict(self, state: dict[str, Any], replay: Callable[[int], None] | None) -> None:
        """Continue from a checkpoint.

        With `replay`, `train_for` has changed, and the saved schedule may hold the old length. The
        new one is run up to here instead; `replay` is told how many steps are done before each advance.
        """
        if state["kinds"] != self._kinds():
            raise Refused(
                f"The checkpoint was trained with {state['kinds']}, and the Trainer now builds {self._kinds()}. "
                "Undo that change, or use another dir."
            )
        saved = state["optimizer"]
        keys: tuple[str, ...] = _IMPLEMENTATION
        if self.schedule is not None and replay is not None:
            self._replay(state, replay)
            keys = tuple({key for group in self.optimizer.param_groups for key in group} - {"params"})
        elif self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])
        elif replay is not None and _rates(saved["param_groups"]) != _rates(self.optimizer.param_groups):
            raise Refused(
                "The learning rate was changed outside build_schedule, so a new train_for may alter its past. "
                "Keep train_for as it was, or start anew in another dir."
            )
        self._steps, self._skipped_steps = state["scheduled_steps"], state["skipped_steps"]
        self._rates, self._rates_checksum = state["rates"], state["rates_checksum"]
        for old, group in zip(saved["param_groups"], self.optimizer.param_groups, strict=False):
            old.update({key: group[key] for key in keys if key in group})
        self.optimizer.load_state_dict(saved)
        # Checkpoints are contiguous, and fused kernels assume that state is laid out like its parameter.
        for parameter, values in self.optimizer.state.items():
            for key, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and not parameter.is_contiguous():
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def _check_and_clip(self, gradients: list[Tensor], loss: Number) -> bool | Tensor:
        if not gradients or (self._clip is None and gradients[0].is_cpu):
            return cmath.isfinite(float(loss) + sum(gradient.sum().item() for gradient in gradients))
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self._clip is not None:
            torch._foreach_mul_(gradients, (self._clip / (norm + 1e-6)).clamp_(max=1.0))
        return (norm + loss).isfinite()

    def _kinds(self) -> str:
        return " and ".join(type(part).__name__ for part in (self.optimizer, self.schedule) if part is not None)

    def _advance_schedule(self, updated: bool) -> None:
        if self.schedule is None:
            return
        if updated:
            self._rates = _rates(self.optimizer.param_groups)
            self._rates_checksum = zlib.crc32(struct.pack(f"<{len(self._rates)}f", *self._rates), self._rates_checksum)
            self.schedule.step()
        else:
            self._skipped_steps.append(self._steps)
        self._steps += 1

    def _replay(self, state: dict[str, Any], set_step: Callable[[int], None]) -> None:
        self.optimizer.step()  # With no gradients it changes nothing, and the scheduler does not warn.
        skipped = set(state["skipped_steps"])
        for step in range(state["scheduled_steps"]):
            set_step(step + 1)
            self._advance_schedule(step not in skipped)
        if self._rates_checksum != state["rates_checksum"]:
            raise Refused(
                "With this train_for, the schedule gives other learning rates for the steps already done. "
                "Keep train_for as it was, or start anew in another dir."
            )
