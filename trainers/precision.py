"""The arithmetic of forward passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_UPDATES_TO_DOUBLE = 2000


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The context of one forward pass."""
    return torch.autocast(device.type, _HALVES[precision]) if precision in _HALVES else nullcontext()


class LossScale:
    """Keeps fp16 gradients above zero. It halves at an overflow, and doubles after a long time without one."""

    def __init__(self) -> None:
        self.factor, self._calm = 2.0**16, 0

    def count(self, updated: bool) -> None:
        self._calm = self._calm + 1 if updated else 0
        if not updated:
            self.factor = max(1.0, self.factor / 2)
        elif self._calm % _UPDATES_TO_DOUBLE == 0:
            self.factor = min(2.0**16, self.factor * 2)

    def state_dict(self) -> list[Any]:
        return [self.factor, self._calm]

    def load_state_dict(self, state: list[Any]) -> None:
        self.factor, self._calm = state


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
