"""`shard=True`: spreads the weights over the workers with FSDP2, and keeps their passes in step."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lockstep.datasets.batches import to_device
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.datasets.feed import MicroBatch
from lockstep.datasets.generators import CPU
from lockstep.datasets.rows import copied
from lockstep.trainers import tracebacks
from lockstep.trainers.group import Group
from lockstep.trainers.pieces import Pieces, local

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LARGE_LAYER = 1 << 20
"""The parameters of a single layer that is worth gathering by itself."""
_SUMS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
"""Without this, FSDP would add the gradients of different weights where the ranks use different ones."""
_END, _CONSTANT, _FAILED = -1, -2, -3


def blocks(root: nn.Module) -> dict[str, nn.Module]:
    """The entries of the model's lists, which are gathered one at a time. All else is gathered for the whole pass."""
    uses = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))

    def search(module: nn.Module, prefix: str, is_list: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
            is_large = (
                len(own) > len(list(child.parameters(recurse=False))) or sum(map(Tensor.numel, own)) >= _LARGE_LAYER
            )
            is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
            is_small_list = isinstance(child, nn.Sequential) and not list(search(child, "", True))
            is_block = not isinstance(child, nn.Sequential) or is_small_list
            if is_list and is_large and is_called and is_block and all(uses[p] == count for p, count in own.items()):
                yield prefix + name, child
            else:
                yield from search(child, f"{prefix}{name}.", isinstance(child, _CONTAINERS))

    return dict(search(root, "", False))


class Shards:
    """Every rank must make the same calls. Scalars are not cut, and so are whole on each."""

    def __init__(self, modules: nn.ModuleDict, group: Group) -> None:
        self._group, self._root, self._is_in_pass = group, _Root(modules), False
        self._has_parted = False
        self._blocks = blocks(modules)
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, group.device.type)  # type: ignore[arg-type]
        self._watched: set[Tensor] = set()
        self.used: set[Tensor] = set()
        """The sharded parameters to which this rank's passes gave a gradient."""
        whole = {p for p in modules.parameters() if not p.ndim or not p.is_floating_point()}
        for parameter in modules.parameters():
            parameter.data = parameter.data.contiguous()
        self._units: list[Any] = [*self._blocks.values(), self._root]
        for block in self._blocks.values():
            block.register_forward_hook(_no_views)
        for unit in self._units:
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=True, ignored_params=whole)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if _SUMS_UNUSED:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
        inner = {module for block in self._blocks.values() for module in block.modules()}
        for number, unit in enumerate(self._units):
            own = [m for m in unit.modules() if unit is not self._root or m not in inner]
            places = [(m, name, p) for m in own for name, p in m._parameters.items() if isinstance(p, DTensor)]
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._watch, places)))
            if unit is not self._root:
                unit.register_forward_pre_hook(torch.compiler.disable(partial(self._enter, number)), prepend=True)
        for module in modules.children():
            module.register_forward_pre_hook(self._check_in_pass, prepend=True)

    @contextmanager
    def _passing(self) -> Iterator[None]:
        """Within this, the model may be called."""
        before, self._is_in_pass = self._is_in_pass, True
        try:
            yield
        finally:
            self._is_in_pass = before

    def accumulate(self, forward: Callable[[], Tensor]) -> None:
        """A forward pass, and a backward pass that sums its gradients over the ranks."""
        before, self.used = self.used, set()
        with self._passing():  # The backward pass may call blocks again.
            self.run(forward, trains=True).backward()
        used, self.used = self.used, self.used | before
        own = None if _SUMS_UNUSED else [parameter in used for parameter in self._root.parameters()]
        if own and any(theirs != own for theirs in self._group.gather(own)):
            raise Refused(
                f"With shard=True and torch {torch.__version__}, every micro-batch must use the same weights. "
                "Upgrade to torch 2.13, or train without shard."
            )

    def run(self, forward: Callable[[], Any], trains: bool = False) -> Any:
        """A forward pass. If it raises on one rank, it raises on all."""
        if self._root.is_running:
            return forward()
        self._has_parted = False
        with self._passing():
            result = self._root(forward)
        if isinstance(result, BaseException):
            for unit in self._units:
                unit.reshard()
            if not self._has_parted:
                self._meet(_FAILED, result)
            raise result
        self._meet(_CONSTANT if trains and result.grad_fn is None else _END)
        return result

    def evenly(self, micro_batches: Iterable[MicroBatch]) -> Generator[MicroBatch]:
        """These, then fillers with `rows=0` for as long as another rank has more. It ends on all if one closes it."""
        own, spare = iter(micro_batches), None
        while True:
            try:
                micro_batch = next(own, None)
            except BaseException:
                self._sum(0, 0, 1)
                raise
            if micro_batch and not spare:
                spare = micro_batch._replace(columns=copied(micro_batch.columns))
            having, lacking, leaving = self._sum(bool(micro_batch), not spare, 0)
            if leaving or not having:
                return
            if lacking:
                lent = self._group.broadcast_object(spare and spare._replace(columns=to_device(spare.columns, CPU)))
                spare = spare or lent._replace(columns=to_device(lent.columns, self._group.device))
            assert spare
            try:
                yield micro_batch or spare._replace(rows=0, columns=copied(spare.columns))
            except GeneratorExit:
                self._sum(0, 0, 1)
                raise

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of all ranks' parts together."""
        own = [local(gradient) for gradient in gradients if isinstance(gradient, DTensor) or self._group.rank == 0]
        square = torch.zeros(1, dtype=torch.float64, device=self._group.device)
        if own := [part for part in own if part.numel()]:
            square += torch.stack(torch._foreach_norm(own)).double().square().sum()
        return self._group.start_sum(square).wait()[0].sqrt()

    def place(self, saved: Tensor | Pieces, like: Any) -> Tensor:
        """A copy of a checkpoint's tensor. It has only this rank's rows if `like` is sharded and of its shape."""
        if not isinstance(like, DTensor) or saved.shape != like.shape:
            return saved[:] if isinstance(saved, Pieces) else saved.clone()
        each = -(-like.shape[0] // self._group.size)
        own = saved[self._group.rank * each : (self._group.rank + 1) * each].to(like.device, copy=True)
        return DTensor.from_local(own, self._mesh, like.placements, shape=like.shape, stride=like.stride())

    def _check_in_pass(self, *_: Any) -> None:
        if not self._is_in_pass:
            raise Refused(
                "With shard=True the workers call the model together, and so only in step, eval_step and "
                "predict_step. Return from there what a hook or summarize needs, with ls.Collect."
            )

    def _enter(self, number: int, *_: Any) -> None:
        self._check_in_pass()
        self._meet(number)

    def _meet(self, number: int, error: BaseException | None = None) -> None:
        """FSDP would join the parts of two different blocks without noticing."""
        total, squares = self._sum(number, number**2)
        if total**2 != squares * self._group.size:
            self._has_parted = True
            places = self._group.gather((number, error and tracebacks.describe(error)))
            if error:
                return
            for rank, (_, failure) in enumerate(places):
                if failure:
                    raise RunFailed(f"A pass failed on rank {rank}:\n{failure}")
            if {own for own, _ in places} == {_END, _CONSTANT}:
                raise Refused(
                    'With shard=True the "loss" of every micro-batch must come from the model, and one was a '
                    "constant. Where nothing counts, return ls.Mean.of(losses, mask=...) all the same."
                )
            names = [*self._blocks, "nothing more", "nothing more"]
            raise Refused(
                "With shard=True every micro-batch must call the same blocks in the same order, and the workers "
                f"called {' and '.join(dict.fromkeys(names[own] for own, _ in places))}. Call each block always, "
                "if need be on no rows, or train without shard."
            )

    def _sum(self, *numbers: int) -> list[int]:
        return self._group.start_sum(torch.tensor(numbers, dtype=torch.int64, device="cpu")).wait().tolist()

    def _watch(self, places: list[tuple[nn.Module, str, Any]], *_: Any) -> None:
        for module, name, sharded in places:
            if sharded not in self._watched and (gathered := getattr(module, name)).requires_grad:
                self._watched.add(sharded)
                gathered.register_post_accumulate_grad_hook(lambda _, sharded=sharded: self.used.add(sharded))


def _no_views(block: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A write into a view, as `y += x` is, would drop the hook by which FSDP gathers for the backward pass."""
    if type(outputs) in (tuple, list):
        return type(outputs)(_no_views(block, inputs, part) for part in outputs)
    return outputs.clone() if isinstance(outputs, Tensor) and outputs._base is not None else outputs


class _Root(nn.Module):
    """What FSDP wraps in place of the user's model, so that `step` may call any of its methods."""

    def __init__(self, modules: nn.ModuleDict) -> None:
        super().__init__()
        self.parts, self.is_running = modules, False

    def forward(self, forward: Callable[[], Any]) -> Any:
        """It returns an error, since FSDP could not make another pass after one that raised."""
        self.is_running = True
        try:
            return forward()
        except BaseException as error:
            return error
        finally:
            self.is_running = False
