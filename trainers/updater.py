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


class Updater:
    """The optimizer and its schedule."""

    def __init__(self, trainer: Trainer, model: torch.nn.Module, device: torch.device) -> None:
        self.optimizer = trainer.build_optimizer(model)
        if not isinstance(self.optimizer, Optimizer):
            raise Refused(f"build_optimizer returned a {type(self.optimizer).__name__}, not a torch optimizer.")
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        fused = fuse(self.optimizer, device)
        self._step = Shortcut(self.optimizer)
        self.schedule = trainer.build_schedule(self.optimizer)
        if isinstance(self.schedule, ReduceLROnPlateau) or not hasattr(self.schedule or self.optimizer, "step"):
            raise Refused(
                f"build_schedule returned a {type(self.schedule).__name__}. "
                "Return a torch scheduler whose step() takes no metric."
            )
        self._clip = trainer.clip
        self._rates: list[float] = []
        self._rates_checksum = 0
        self._updates = 0
        # A fused optimizer can skip an update on the GPU, unless Python code must know whether it did.
        self._skips_on_device = (
            fused and device.type == "cuda" and self.schedule is None and not overrides(trainer, "after_update")
        )

    @property
    def last_lr(self) -> float:
        """The learning rate of the first parameter group in the last update."""
        return self._rates[0] if self._rates else float(self.optimizer.param_groups[0].get("lr", 0.0))

    def apply(self, scale: Number, loss: Number) -> bool | Tensor:
        """Scale the gradients, clip them and update. Says whether it did."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if gradients and (isinstance(scale, Tensor) or scale != 1):
            torch._foreach_mul_(gradients, scale)
        finite = self._check_and_clip(gradients, loss)
        if isinstance(finite, Tensor) and self._skips_on_device:
            self._step((~finite).float())
            return finite
        if not finite:
            return False
        self._step(None)
        self._advance_schedule()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "scheduled_updates": self._updates,
            "rates": self._rates,
            "rates_checksum": self._rates_checksum,
        }

    def load_state_dict(self, state: dict[str, Any], replay: Callable[[int], None] | None) -> None:
        """Continue from a checkpoint.

        With `replay`, `train_for` has changed, and the saved schedule may hold the old length. The
        new one is run up to here instead; `replay` is told each update's number.
        """
        if (self.schedule is None) != (state["schedule"] is None):
            raise Refused("build_schedule was added or removed since the checkpoint. Undo that, or use another dir.")
        saved = state["optimizer"]
        keys: tuple[str, ...] = _IMPLEMENTATION
        if self.schedule is not None and replay is not None:
            self._replay(state, replay)
            keys = tuple({key for group in self.optimizer.param_groups for key in group} - {"params"})
        elif self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])
        self._updates = state["scheduled_updates"]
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

    def _advance_schedule(self) -> None:
        if self.schedule is not None:
            self._rates = [float(group["lr"]) for group in self.optimizer.param_groups]
            packed = struct.pack(f"<{len(self._rates)}f", *self._rates)
            self._rates_checksum = zlib.crc32(packed, self._rates_checksum)
            self._updates += 1
            self.schedule.step()

    def _replay(self, state: dict[str, Any], at_update: Callable[[int], None]) -> None:
        self.optimizer.step()  # With no gradients it changes nothing, and the scheduler does not warn.
        for update in range(state["scheduled_updates"]):
            at_update(update)
            self._advance_schedule()
        if self._rates_checksum != state["rates_checksum"]:
            raise Refused(
                "With this train_for, the schedule gives other learning rates for the steps already done. "
                "Keep train_for as it was, or start anew in another dir."
            )
