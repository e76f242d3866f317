"""Tensors whose rows are spread over ranks, or over the files that those wrote."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def is_spread(tensor: Tensor) -> bool:
    """Whether it is a DTensor, which takes a second to import."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """The part on this rank, in the same memory."""
    part: Tensor = tensor.detach().to_local() if is_spread(tensor) else tensor
    return part


class Pieces:
    """Consecutive rows of one tensor, which are joined only as far as they are asked for."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.shape = torch.Size((self._starts[-1], *parts[0].shape[1:]))

    def __getitem__(self, rows: slice) -> Tensor:
        first, end, _ = rows.indices(self.shape[0])
        pairs = zip(self._parts, self._starts, strict=False)
        return torch.cat([part[max(0, first - start) : max(0, end - start)] for part, start in pairs])
