"""Sets the random generators that user code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed Python's, NumPy's and torch's global generators. Cheap enough for every micro-batch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def borrowed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators, and give the caller's own streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            seed_all(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
