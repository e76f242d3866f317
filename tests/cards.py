"""A CPU that stands in for a GPU: numbers stay tensors, and graphs replay operations without running Python."""

from contextlib import contextmanager
from typing import ClassVar
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Waits(TorchDispatchMode):
    """Notes the operations at which the host would wait for a card."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
            self.found.append(func)
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """As on a card, numbers from Python and places in memory are fixed, and a capture has no effect."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        for number, argument in enumerate(func._schema.arguments):
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                value = args[number] if number < len(args) else kwargs.get(argument.name)
                self.overwritten += [(t, t.clone()) for t in tree_leaves(value) if t is not None]
        result = func(*args, **kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags and func.namespace == "aten":
            self.calls.append((func, args, kwargs, result))
        return result


class TapedGraph:
    captures: ClassVar[list] = []

    def __init__(self, device):
        self.replays = 0

    def warm_up(self, work):
        with Waits() as waits:
            return work(), bool(waits.found)

    def capture(self, work):
        self.tape = Tape()
        try:
            with self.tape:
                result = work()
        finally:
            for tensor, before in reversed(self.tape.overwritten):
                tensor.data.copy_(before)
        self.captures.append(self)
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for func, args, kwargs, captured in self.tape.calls:
            for place, value in zip(tree_leaves(captured), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(place, torch.Tensor) and place is not value:
                    place.data.copy_(value)


@contextmanager
def pretended():
    """Gives the list of the graphs that are captured. Nothing is compiled."""
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch("lockstep.trainers.graphs.Graph", TapedGraph),
        mock.patch.object(TapedGraph, "captures", []),
        mock.patch("torch.compile", lambda function, **_: function),
    ):
        yield TapedGraph.captures


@contextmanager
def counted():
    """On a real card, gives the list of the graphs that are captured."""
    from lockstep.trainers.graphs import Graph

    class Counted(Graph):
        replays = 0

        def capture(self, work):
            result = super().capture(work)
            captures.append(self)
            return result

        def replay(self):
            self.replays += 1
            super().replay()

    captures = []
    with mock.patch("lockstep.trainers.graphs.Graph", Counted):
        yield captures
