"""What a few of torch's functions do in a pack's forward pass, in place of vmap's own rules.

It reaches the stacked tensors through parts of torch that are not public, since a custom rule for vmap takes longer
than a small layer does. `Pack.verify` checks the outcome.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch as functorch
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
            return _linear(*args)
        if func is F.cross_entropy and _is_plain_cross_entropy(*args, **kwargs):
            return _cross_entropy(*args, **kwargs)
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


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weights = _stack_of(weight)
    biases = None if bias is None else _stack_of(bias).unsqueeze(-1)
    if _is_mapped(inputs) or inputs.requires_grad:
        columns = _stack_of(inputs).mT.expand(len(weights), -1, -1)
        outputs = weights @ columns if biases is None else torch.baddbmm(biases, weights, columns)
    else:
        with temporarily_clear_interpreter_stack():
            outputs = _Stacked.apply(inputs, weights)
        outputs = outputs if biases is None else outputs + biases
    return _mapped_like(weight, outputs.mT)


def _is_plain_cross_entropy(
    logits: Tensor, labels: Tensor, weight: Any, size_average: Any, reduce: Any, **_: Any
) -> bool:
    is_plain = weight is size_average is reduce is None and logits.ndim == 2 and labels.dtype == torch.int64
    return is_plain and labels.shape == logits.shape[:1] and _is_mapped(logits) and not _is_mapped(labels)


def _cross_entropy(logits: Tensor, labels: Tensor, reduction: str, **others: Any) -> Tensor:
    stack = _stack_of(logits)
    losses = F.cross_entropy(stack.mT, labels.expand(len(stack), -1), reduction="none", **others)
    losses = losses if reduction == "none" else losses.sum(1)
    return _mapped_like(logits, losses / (labels != others["ignore_index"]).sum() if reduction == "mean" else losses)


def _is_mapped(tensor: Tensor) -> bool:
    return functorch.is_batchedtensor(tensor)


def _stack_of(tensor: Tensor) -> Tensor:
    """The values of all trials, or for a tensor that is not mapped its own."""
    if not _is_mapped(tensor):
        return tensor
    stack, axis = functorch.get_unwrapped(tensor), functorch.maybe_get_bdim(tensor)
    return stack.movedim(axis, 0) if axis else stack


def _mapped_like(other: Tensor, stack: Tensor) -> Tensor:
    return functorch._add_batch_dim(stack, 0, functorch.maybe_get_level(other))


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
