"""Copies a run's state for one checkpoint after another, into the same memory."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.trainers import codec

LARGE_BYTES = 64 << 20
"""Of a model whose memory is worth getting ahead of time."""


class Packer:
    """Fresh memory takes several times longer to get than to fill."""

    def __init__(self) -> None:
        self._files: dict[str, np.ndarray] = {}
        self._touching: threading.Thread | None = None

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Get the memory for such a state, behind the training."""
        if not self._files:
            self._files = {name: np.empty(size, np.uint8) for name, size in codec.sizes(state).items()}
            self._touching = threading.Thread(target=self._touch, name="lockstep-packer", daemon=True)
            self._touching.start()

    def pack(self, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """It overwrites what the last call gave."""
        if self._touching:
            self._touching.join()
        self._files = codec.pack(state, self._files)
        return self._files

    def _touch(self) -> None:
        for file in self._files.values():
            file[::4096] = 0
