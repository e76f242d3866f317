"""Keeps what one trial does from reaching the next in the same process."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn

from lockstep.trainers import network
from lockstep.trainers.preparation import own_copy
from lockstep.trainers.trainer import Trainer

_SMALL_BYTES = 1 << 20


def with_changes(built: Trainer, changes: Mapping[str, Any]) -> Trainer:
    """A trial's own Trainer, with its own copy of each small attribute."""
    trainer = copy.copy(built)
    vars(trainer).update(changes)
    vars(trainer).update(copy.deepcopy({name: value for name, value in vars(trainer).items() if _is_small(value)}))
    return own_copy(trainer, ())


@contextmanager
def as_in(built: Trainer, changes: Mapping[str, Any]) -> Iterator[None]:
    """The context of a trial. Functions of the data read the Trainer that built it, so that has the changes too."""
    before = dict(vars(built))
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(network.on_built.reset, network.on_built.set(lambda modules: _borrow(modules, undo)))
        undo.callback(vars(built).update, before)
        undo.callback(vars(built).clear)
        vars(built).update(changes)
        for owner in type(built).__mro__:
            for method in vars(owner).values():
                getattr(method, "cache_clear", int)()
        yield


def _borrow(modules: nn.Module, undo: ExitStack) -> None:
    """A model may be made of tensors or modules that outlast it, such as a pretrained one in a global variable."""
    for tensor in (*modules.parameters(), *modules.buffers()):
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            undo.callback(_give_back, tensor, tensor.data, tensor.requires_grad)
            tensor.data = tensor.data.clone()
    for module in modules.modules():
        for name, buffer in module.named_buffers(recurse=False):
            undo.callback(setattr, module, name, buffer)


def _give_back(tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool) -> None:
    tensor.grad, tensor.data = None, data
    tensor.requires_grad_(requires_grad)


def _is_small(value: Any) -> bool:
    if isinstance(value, int | float | str | MethodType | None) or getattr(value, "nbytes", 0) > _SMALL_BYTES:
        return False
    room = _SMALL_BYTES

    def write(data: bytes) -> None:
        nonlocal room
        if (room := room - memoryview(data).nbytes) < 0:
            raise OverflowError

    try:
        cloudpickle.dump(value, SimpleNamespace(write=write))
    except Exception:
        return False
    return True
