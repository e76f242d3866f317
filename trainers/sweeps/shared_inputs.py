"""A linear layer whose input is the same for all trials of a pack, as one matrix product.

vmap would make a small product for each trial, and then copy the gradient into the layout of the weights.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SharedInputs(TorchFunctionMode):
    """For use under vmap."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3:
            inputs, weight, bias = args
            is_shared = not _is_mapped(inputs) and not inputs.requires_grad and _is_mapped(weight) and weight.ndim == 2
            if is_shared and not torch.is_autocast_enabled(inputs.device.type):
                outputs = _Mapped.apply(inputs, weight)
                return outputs if bias is None else outputs + bias
        return func(*args, **kwargs or {})


def _is_mapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


class _Mapped(torch.autograd.Function):
    """Only its rule for vmap is ever used."""

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor) -> Tensor:
        return F.linear(inputs, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, inputs: Tensor, weights: Tensor) -> tuple[Tensor, int]:
        weights = weights.movedim(in_dims[1], 0)
        outputs = _Product.apply(inputs.reshape(-1, inputs.shape[-1]), weights.flatten(0, 1))
        return outputs.view(*inputs.shape[:-1], *weights.shape[:2]), inputs.ndim - 1


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return _product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, _product(gradients[0].T, ctx.saved_tensors[0].T)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. On a CPU that is not Intel's, oneDNN can be twice as fast as torch's usual library."""
    if left.is_cpu and left.dtype == right.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return product
    return left @ right.T
