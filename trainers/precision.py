"""The arithmetic of forward passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The context of one forward pass."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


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
