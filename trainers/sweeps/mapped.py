"""What a few of torch's functions do in a pack's forward pass, in place of vmap's own rules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode

from lockstep.datasets.generators import torch_state


class Mapped(TorchFunctionMode):
    """Dropout draws the mask that a trial would draw alone.

    With `rows_last`, linear layers give their rows last in memory. Small layers and cross-entropy then run along
    the rows, gradients come out in the layout of their weights, and a layer whose input is the same for all trials
    is one large product. Only strides change, but `view` may fail on them, and `randn_like` follows them.
    """

    def __init__(self, rows_last: bool, device: torch.device) -> None:
        super().__init__()
        self._rows_last, self._device = rows_last, device
        self._state, self._has_drawn = torch_state(device), False

    @property
    def has_drawn(self) -> bool:
        """Whether anything but dropout has drawn from torch's generator."""
        return self._has_drawn or torch_state(self._device) != self._state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and kwargs["training"] and kwargs["p"] and _is_mapped(args[0]):
            return self._dropout(args[0], kwargs["p"], kwargs["inplace"])
        if getattr(func, "__name__", "") == "__set__" and _is_mapped(args[0]):
            raise RuntimeError("an assignment to a tensor's attribute, such as requires_grad")
        if not self._rows_last:
            return func(*args, **kwargs or {})
        if func is F.linear and len(args) == 3 and args[0].ndim == args[1].ndim == 2 and _is_mapped(args[1]):
            inputs, weight, bias = args
            is_shared = not _is_mapped(inputs) and not inputs.requires_grad
            outputs = _OfShared.apply(inputs, weight) if is_shared else weight @ inputs.T
            return (outputs if bias is None else outputs + bias.unsqueeze(1)).T
        if func is F.cross_entropy and args[0].ndim == 2 and args[1].ndim == 1 and args[0].stride(0) == 1:
            return func(args[0].T.unsqueeze(0), args[1].unsqueeze(0), **kwargs).squeeze(0)
        if func in (Tensor.argmax, torch.argmax) and args:  # Several times as fast along the last axis in memory.
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **kwargs or {})

    def _dropout(self, values: Tensor, chance: float, inplace: bool) -> Tensor:
        self._has_drawn = self.has_drawn
        order = list(range(values.ndim))
        if not self._rows_last:
            order.sort(key=values.stride().__getitem__, reverse=True)
        ones = torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).fill_(1)
        with temporarily_clear_interpreter_stack():  # vmap has a dropout of its own, even for what it does not map.
            mask = F.dropout(ones, chance, inplace=inplace)
        self._state = torch_state(self._device)
        self._has_drawn |= self._rows_last and values.ndim > 2 and not values.is_contiguous()  # Whose order is it?
        return values.mul_(mask) if inplace else values * mask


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
