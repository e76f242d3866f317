"""The workers of a run as one of them sees them, and all that passes between them."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from lockstep.trainers.shared_memory import SharedMemory


class Group:
    """One worker alone, or a member of torch's default process group."""

    def __init__(self, device: torch.device, *, distributed: bool = False, one_host: bool = False) -> None:
        self.device = device
        self.distributed = distributed
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.meetings = 0
        """Collective calls entered so far. When ranks wait for one that hangs, it has the fewest."""
        self._names: list[str] = []
        shared = self.size > 1 and one_host and hasattr(os, "memfd_create")
        self._memory = SharedMemory(self.rank, self.size, self.gather) if shared else None

    def start_sum(self, *tensors: torch.Tensor) -> Future[torch.Tensor]:
        """Begin to replace flat tensors with their sums over all ranks. Gives the last, once all are done."""
        self.meetings += 1
        if self.distributed and (tensors[0].is_cuda or (self.size > 1 and not self._memory)):
            *others, last = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]

            def finish(done: Future[list[torch.Tensor]]) -> torch.Tensor:
                for other in others:
                    other.wait()
                return done.value()[0]

            return last.then(finish)
        if self._memory:
            self._memory.sum(*tensors)
        future: Future[torch.Tensor] = Future()
        future.set_result(tensors[-1])
        return future

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Give every rank the flat tensor of rank 0."""
        if self._memory and tensor.is_cpu:
            self.start_sum((tensor if self.rank == 0 else tensor.zero_()).view(torch.uint8))
        elif self.size > 1:
            self.meetings += 1
            dist.broadcast(tensor.view(torch.uint8), 0)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            self.meetings += 1
            dist.all_gather_object(values, value)
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        return bool(self.start_sum(torch.tensor([int(flag)], device="cpu")).wait()) if self.size > 1 else flag

    def sum_totals(self, totals: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        """Add up totals and counts by name. A rank may lack some names, or all."""
        if self.size == 1:
            return dict(totals)
        if self.any(not totals.keys() <= set(self._names)):
            self._names = list(dict.fromkeys(self._names + [n for names in self.gather([*totals]) for n in names]))
        if not self._names:
            return {}
        rows = [(name in totals, *totals.get(name, (0, 0))) for name in self._names]
        summed = self.start_sum(torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1)).wait()
        return {
            name: (total, count)
            for name, (present, total, count) in zip(self._names, summed.view(-1, 3).tolist(), strict=True)
            if present
        }
