"""How much memory a worker has left, what a pass takes of it, and what to do when it runs out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from lockstep.datasets.errors import RunFailed
from lockstep.datasets.feed import Feed
from lockstep.trainers.group import Group
from lockstep.trainers.options import Options
from lockstep.trainers.pieces import local
from lockstep.trainers.trainer import Trainer

_SHARE_FOR_DATA = 0.1


class OutOfMemory(RunFailed, torch.OutOfMemoryError):
    """Its message says what to lower."""


def free(group: Group, options: Options) -> int:
    """The bytes that this worker may still take. On CPUs, all workers are taken to be on this host."""
    if (device := group.device).type != "cuda":
        return int(psutil.virtual_memory().available) // group.size
    (unused, total), own = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    return min(unused + torch.cuda.memory_reserved(device), int(total * options.gpu_share)) - own


def keep_data_on_card(feeds: Mapping[str, Feed], group: Group, options: Options) -> None:
    """Of each set that fits, the training set first."""
    if group.device.type == "cuda":
        room = int(_SHARE_FOR_DATA * free(group, options))
        for name in sorted(feeds, key=lambda name: name != "train"):
            room -= feeds[name].keep_on_card(room)


def taken_by(passes: Callable[[], None], parameters: Iterable[Tensor], device: torch.device) -> int:
    """The most bytes at one time. A CPU keeps no such count, so there it is what the passes save, and the gradients."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        passes()
        return torch.cuda.max_memory_allocated(device) - before
    saved = sum(local(parameter).nbytes for parameter in parameters if parameter.requires_grad)

    def count(tensor: Tensor) -> Tensor:
        nonlocal saved
        is_weight = isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter)
        saved += 0 if is_weight or tensor.layout != torch.strided else tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        passes()
    return saved


def ran_out(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error)


@contextmanager
def explaining(trainer: Trainer, options: Options) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not ran_out(error) or isinstance(error, OutOfMemory):
            raise
        shard = "" if options.shard else " If the model itself is too large, use several workers with shard=True."
        raise OutOfMemory(
            f"Out of memory with micro_batch={trainer.micro_batch}. Lower micro_batch, or set it to auto; batch_size "
            "can stay. A run that has a checkpoint goes on with another micro_batch as a fork. ls.recompute and "
            f"precision=bf16 also save memory.{shard}\n{'. '.join(str(error).split('. ')[:3])}"
        ) from None
