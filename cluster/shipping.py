"""Takes a Trainer, or a function of its data, to other processes."""

import io
import os
import pickle
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from ray import cloudpickle  # Unlike the package of that name, it keeps file names for tracebacks.

from lockstep.cluster.sources import Sources
from lockstep.datasets.errors import Refused
from lockstep.trainers import declarations
from lockstep.trainers.user_code import user_modules


@dataclass(frozen=True)
class Shipped:
    """A user's object, and what surrounds it in the process that started the run."""

    pickled: bytes
    module_values: bytes
    """The plain values in the user's modules. Workers import these afresh, and would miss changes to them."""
    working_directory: str
    sources: Sources
    arguments: list[str]
    default_dtype: torch.dtype
    matmul_precision: str
    deterministic: tuple[bool, bool]

    @classmethod
    def of(cls, value: Any, trainer_class: type) -> Shipped:
        return cls(
            _pickled(value, trainer_class),
            _module_values(trainer_class),
            os.getcwd(),
            Sources.here(),
            sys.argv,
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        )

    def unpack(self) -> Any:
        with suppress(OSError):  # Another host may not have it.
            os.chdir(self.working_directory)
        self.sources.install()
        sys.argv = self.arguments
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic[0] or torch.are_deterministic_algorithms_enabled():  # The call imports the compiler.
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        value = pickle.loads(self.pickled)
        for name, values in pickle.loads(self.module_values).items():
            if name in sys.modules:
                vars(sys.modules[name]).update(values)
        return value


class _Pickler(cloudpickle.CloudPickler):
    """cloudpickle drops the annotations of a class that nothing has read, and fails on a function's unknown names."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            declarations.settle(value)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _module_values(cls: type) -> bytes:
    modules = [module for module in user_modules(cls).values() if module.__name__ != "__main__"]
    values = {
        module.__name__: {name: v for name, v in vars(module).items() if not name.startswith("__") and _is_plain(v)}
        for module in modules
    }
    return _dumps(values)


def _is_plain(value: Any, depth: int = 8) -> bool:
    if isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", object())
    if type(value) in (dict, list, tuple, set):
        items = value.items() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return value is None or isinstance(value, int | float | str | bytes | PurePath | Enum | np.ndarray | torch.Tensor)


def _pickled(value: Any, trainer_class: type) -> bytes:
    try:
        return _dumps(value)
    except Exception as error:
        trainers = [part for part in (value if type(value) is tuple else ()) if isinstance(part, trainer_class)]
        attributes = {
            name: v for t in trainers for owner in (*type(t).__mro__[::-1], t) for name, v in vars(owner).items()
        }
        place = next((f", in self.{name}" for name, v in attributes.items() if _is_to_blame(name, v, error)), "")
        raise Refused(
            f"{trainer_class.__name__} or its data cannot be sent to the workers: {error}{place}. "
            "Make such objects in build_model, which runs on each worker, or in a data set on first use."
        ) from None


def _is_to_blame(name: str, value: Any, error: Exception) -> bool:
    """Whether this attribute alone fails as the whole did. A method does if a global that it uses would."""
    try:
        _dumps(None if name.startswith("__") else value)
    except Exception as own:
        return str(own) == str(error)
    return False
