"""The workers of a run as one of them sees them, and all that passes between them."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.futures import Future

from lockstep.trainers import ring
from lockstep.trainers.shared_memory import SharedMemory

# The driver finds hangs, and can say whose they are. A process group must not give up before it.
NEVER = timedelta(days=7)


class Group:
    """One worker alone, or a member of a torch process group."""

    def __init__(
        self, device: torch.device, *, distributed: bool = False, address: str | None = None, members: Any = None
    ) -> None:
        """`address` is this worker's, if the workers are on several hosts."""
        self.device = device
        self.distributed = distributed
        self.rank = dist.get_rank(members) if distributed else 0
        self.size = dist.get_world_size(members) if distributed else 1
        self._address, self._members = address, members
        self._firsts: dict[int, Group] = {}
        self.passes = 0
        """Forward passes so far, which shows that the worker has not hung."""
        self.meetings = 0
        self.seconds = 0.0
        """That the host has spent on sums so far, waiting for the other ranks included."""
        self._names: list[str] = []
        shared = self.size > 1 and not address and sys.platform == "linux"
        self._memory = SharedMemory(self.rank, self.size, self.gather) if shared else None
        in_ring = self.size > 1 and device.type == "cpu"
        self._ring = ring.Ring(self.rank, self.size, address, self.gather) if address and in_ring else None

    @property
    def all_meetings(self) -> int:
        """Collective calls entered so far. When ranks wait for one that hangs, it has the fewest."""
        return self.meetings + sum(first.meetings for first in list(self._firsts.values()) if first.size == self.size)

    def first(self, count: int) -> Group:
        """The first ranks, with a channel apart from that of the gradients. All must ask; the rest get one alone."""
        if count not in self._firsts:
            self.meetings += 1
            members = dist.new_group(list(range(count)), timeout=NEVER) if count > 1 else None
            joins = count > 1 and self.rank < count
            self._firsts[count] = Group(self.device, distributed=joins, address=self._address, members=members)
        return self._firsts[count]

    def start_sum(self, *tensors: torch.Tensor) -> Future[torch.Tensor]:
        """Begin to replace flat tensors with their sums over all ranks. Gives the last, once all are done."""
        self.meetings += 1
        direct = self._direct(tensors[-1])
        if self.distributed and (tensors[0].is_cuda or (self.size > 1 and not direct)):
            *others, last = [
                dist.all_reduce(tensor, group=self._members, async_op=True).get_future() for tensor in tensors
            ]

            def finish(done: Future[list[torch.Tensor]]) -> torch.Tensor:
                for other in others:
                    other.wait()
                return done.value()[0]

            return last.then(finish)
        if direct:
            began = time.perf_counter()
            direct.sum(*tensors)
            self.seconds += time.perf_counter() - began
        future: Future[torch.Tensor] = Future()
        future.set_result(tensors[-1])
        return future

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Give every rank the flat tensor of rank 0."""
        if self._direct(tensor):
            self.start_sum((tensor if self.rank == 0 else tensor.zero_()).view(torch.uint8))
        elif self.size > 1:
            self.meetings += 1
            dist.broadcast(tensor.view(torch.uint8), 0, self._members)

    def _direct(self, tensor: torch.Tensor) -> SharedMemory | ring.Ring | None:
        """What sums it at once and without torch's process group, if anything does."""
        is_small = tensor.nbytes <= ring.MOST_BYTES
        return (self._memory or (self._ring if is_small else None)) if tensor.is_cpu else None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            self.meetings += 1
            dist.all_gather_object(values, value, self._members)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """Rank 0's value. It may hold objects of a script's own classes."""
        self.meetings += 1
        dist.broadcast_object_list(box := [b"" if self.rank else cloudpickle.dumps(value)], 0, self._members)
        return cloudpickle.loads(box[0])

    def gather_on_first(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value. It may hold objects of a script's own classes."""
        if self.size == 1:
            return [value]
        self.meetings += 1
        others: list[Any] | None = None if self.rank else [None] * self.size
        dist.gather_object(cloudpickle.dumps(value) if self.rank else b"", others, 0, self._members)
        return [value, *map(cloudpickle.loads, others[1:])] if others else []

    def say(self, line: str) -> None:
        """Print it once."""
        if self.rank == 0:
            print(line, flush=True)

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
