"""`ls.recompute`: activation checkpointing."""

import random
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute[Part: nn.Module](part: Part) -> Part:
    """Keep only the inputs of a part of a model, and run it again in the backward pass.

    For a ModuleList, a ModuleDict or a Sequential, that goes for each of its entries.
    """
    if isinstance(part, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        for entry in part.children():
            if next(entry.parameters(), None) is not None:  # One such as an in-place ReLU could not run twice.
                _wrap(entry)
    else:
        _wrap(part)
    return part


def _wrap(module: nn.Module) -> None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # It is never called.
        recompute(module)
    else:
        module.forward = partial(_forward, module)


def _forward(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
    forward = partial(type(module).forward, module, **named)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    if torch.compiler.is_compiling() and not list(module.buffers()):
        return checkpoint(forward, *arguments, use_reentrant=False)
    return _uncompiled(module, forward, *arguments)


@torch.compiler.disable
def _uncompiled(module: nn.Module, forward: Any, *arguments: Any) -> Any:
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=partial(_contexts, module))


def _contexts(module: nn.Module) -> tuple[Any, Any]:
    """torch brings back only its own generators, and would update batch norm's statistics twice."""
    saved = [
        (part._buffers, name, buffer.clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    ]
    return nullcontext(), _AsBefore(saved)


class _AsBefore:
    """It is entered once for each backward pass."""

    def __init__(self, buffers: list[tuple[Any, str, torch.Tensor]]) -> None:
        self._before = buffers, random.getstate(), np.random.get_state()

    def __enter__(self) -> None:
        buffers = self._before[0]
        self._now = [(own, name, own[name]) for own, name, _ in buffers], random.getstate(), np.random.get_state()
        _put([(own, name, buffer.clone()) for own, name, buffer in buffers], *self._before[1:])

    def __exit__(self, *_: object) -> None:
        _put(*self._now)


def _put(buffers: list[tuple[Any, str, torch.Tensor]], python: Any, numpy: Any) -> None:
    for own, name, buffer in buffers:
        own[name] = buffer
    random.setstate(python)
    np.random.set_state(numpy)
