"""Linear layers and cross-entropy under vmap, with the rows last in memory.

Small layers then run along the rows, gradients come out in the layout of their weights, and a layer whose input
is the same for all trials is one large product. That about halves the time of a small MLP's step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class RowsLast(TorchFunctionMode):
    """Values and shapes stay as they are. Only strides change."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and args[0].ndim == args[1].ndim == 2 and _is_mapped(args[1]):
            inputs, weight, bias = args
            if not torch.is_autocast_enabled(inputs.device.type):
                is_shared = not _is_mapped(inputs) and not inputs.requires_grad
                outputs = _OfShared.apply(inputs, weight) if is_shared else weight @ inputs.T
                return (outputs if bias is None else outputs + bias.unsqueeze(1)).T
        if func is F.cross_entropy and args[0].ndim == 2 and args[1].ndim == 1 and args[0].stride(0) == 1:
            losses = func(args[0].T.unsqueeze(0), args[1].unsqueeze(0), **kwargs)
            return losses.squeeze(0)
        if func in (Tensor.argmax, torch.argmax) and args:  # Eight times as fast along the last axis in memory.
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **kwargs or {})


def _is_mapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


class _OfShared(torch.autograd.Function):
    """`weight @ inputs.T`. Only its rule for vmap is ever used."""

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor) -> Tensor:
        return weight @ inputs.T

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, inputs: Tensor, weights: Tensor) -> tuple[Tensor, int]:
        return _Stacked.apply(inputs, weights.movedim(in_dims[1], 0) if in_dims[1] else weights), 0


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return _product(weights, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, _product(gradients[0], ctx.saved_tensors[0].T)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. On a CPU that is not Intel's, oneDNN can be twice as fast as torch's usual library."""
    if left.is_cpu and left.dtype == right.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")
        return product
    return left @ right.T
