"""The arithmetic of forward passes, and the choice of their kernels."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_UPDATES_TO_DOUBLE = 2000
_LARGEST_SCALE = 2.0**16


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The context of one forward pass."""
    return torch.autocast(device.type, _HALVES[precision]) if precision in _HALVES else nullcontext()


class LossScale:
    """Keeps fp16 gradients above zero. It halves at an overflow, and doubles after a long time without one."""

    def __init__(self) -> None:
        self.factor, self._calm = _LARGEST_SCALE, 0

    def count(self, updated: bool) -> None:
        self._calm = self._calm + 1 if updated else 0
        if not updated:
            self.factor = max(1.0, self.factor / 2)
        elif self._calm % _UPDATES_TO_DOUBLE == 0:
            self.factor = min(_LARGEST_SCALE, self.factor * 2)

    def state_dict(self) -> list[Any]:
        return [self.factor, self._calm]

    def load_state_dict(self, state: list[Any]) -> None:
        self.factor, self._calm = state


class LossScaleOnCard:
    """Follows the rule of a `LossScale`, where only the card knows which updates were made."""

    def __init__(self, start: LossScale, device: torch.device) -> None:
        self.factor, self._calm = (torch.full((), n, dtype=torch.float32, device=device) for n in start.state_dict())
        self._calm %= _UPDATES_TO_DOUBLE

    def count(self, updated: torch.Tensor) -> None:
        self._calm.add_(1).mul_(updated).remainder_(_UPDATES_TO_DOUBLE)
        self.factor.mul_(torch.where(updated, (self._calm == 0) + 1.0, 0.5)).clamp_(1.0, _LARGEST_SCALE)


@contextmanager
def kernels(device: torch.device, deterministic: bool, shapes_vary: bool) -> Iterator[None]:
    """The context of a whole job. cuDNN times its kernels for each new shape, which pays only if there are few."""
    was_deterministic, was_timing = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    if switches := deterministic and not was_deterministic:  # The call imports the compiler.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if deterministic or was_deterministic:
        torch.backends.cudnn.benchmark = False
    elif device.type == "cuda" and not shapes_vary and not torch.backends.cudnn.deterministic:
        torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_timing
        if switches:
            torch.use_deterministic_algorithms(False)


@contextmanager
def matmuls(precision: str, device: torch.device) -> Iterator[None]:
    """The context of a whole run. Every precision but fp32 lets a GPU multiply float32 matrices in TF32."""
    before = torch.get_float32_matmul_precision()
    if precision != "fp32" and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
