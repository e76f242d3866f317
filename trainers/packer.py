"""Copies a run's state for one checkpoint after another, into the same memory."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from lockstep.trainers import codec

LARGE_BYTES = 64 << 20
"""Of a model whose memory is worth getting ahead of time."""


class Packer:
    """Fresh memory takes several times longer to get than to fill, and a GPU fills pinned memory fastest."""

    def __init__(self, device: torch.device, part: codec.Part) -> None:
        self._part = part
        self._device, self._pins = device, device.type == "cuda"
        self._files: dict[str, np.ndarray] = {}
        self._touching: threading.Thread | None = None

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Get the memory for such a state, behind the training."""
        if not self._files:
            sizes = codec.sizes(state, self._part)
            self._touching = threading.Thread(target=self._get, args=(sizes,), name="lockstep-packer", daemon=True)
            self._touching.start()

    def pack(self, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """It overwrites what the last call gave."""
        if self._touching:
            self._touching.join()
        if self._pins:
            self._get(codec.sizes(state, self._part))
        self._files = codec.pack(state, self._files, self._part)
        return self._files

    def _get(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if len(self._files.get(name, ())) != size:
                with torch.cuda.device(self._device) if self._pins else nullcontext():  # A new thread is on card 0.
                    self._files[name] = torch.empty(
                        size, dtype=torch.uint8, device="cpu", pin_memory=self._pins
                    ).numpy()
                self._files[name][::4096] = 0
