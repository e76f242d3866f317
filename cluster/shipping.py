"""Takes a Trainer to the workers."""

import os
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass

import torch
from ray import cloudpickle  # Unlike the package of that name, it keeps file names for tracebacks.

from lockstep.datasets.errors import Refused
from lockstep.trainers.trainer import Trainer


@dataclass(frozen=True)
class Shipped:
    """A Trainer, and what surrounds it in the process that started the run."""

    pickled: bytes
    working_directory: str
    import_path: list[str]
    arguments: list[str]
    default_dtype: torch.dtype
    matmul_precision: str
    deterministic: tuple[bool, bool]

    @classmethod
    def of(cls, trainer: Trainer) -> "Shipped":
        return cls(
            _pickled(trainer),
            os.getcwd(),
            [os.path.abspath(folder) for folder in sys.path],
            sys.argv,
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        )

    def unpack(self) -> Trainer:
        with suppress(OSError):  # Another host may not have it.
            os.chdir(self.working_directory)
        sys.path[:] = dict.fromkeys(self.import_path + sys.path)
        sys.argv = self.arguments
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        trainer: Trainer = pickle.loads(self.pickled)
        return trainer


def _pickled(trainer: Trainer) -> bytes:
    try:
        return bytes(cloudpickle.dumps(trainer))
    except Exception as error:
        raise Refused(
            f"{type(trainer).__name__} cannot be sent to the workers: {error}. "
            "Make such objects in build_model, which runs on each worker."
        ) from None
