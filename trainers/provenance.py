"""Describes a start for run.json: its fields, data, code and versions."""

import copy
import inspect
import platform
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lockstep.datasets.splits import Split
from lockstep.trainers.fields import REQUIRED, recorded
from lockstep.trainers.options import Options
from lockstep.trainers.preparation import Built
from lockstep.trainers.record import Record
from lockstep.trainers.trainer import Trainer, plan, trainer_fields
from lockstep.trainers.user_code import user_modules


def describe(trainer: Trainer, options: Options, splits: Mapping[str, Split], built: Built) -> Record:
    """The record of a start."""
    record = Record(
        trainer=type(trainer).__name__,
        fields={},
        options={},
        data={name: split.describe() for name, split in splits.items()},
        classes=built.fitted.classes,
        scales=built.fitted.scales,
        code=_code_checksums(type(trainer)),
        versions={"python": platform.python_version()} | {n: version(n) for n in ("lockstep", "torch", "pyarrow")},
        inputs={"coded": built.fitted.coded, "attributes": built.attributes},
    )
    return with_settings(record, trainer, options, splits)


def with_settings(record: Record, trainer: Trainer, options: Options, splits: Mapping[str, Split]) -> Record:
    """The record of a start with the same data and code."""
    return replace(
        record,
        fields=recorded_fields(trainer),
        # A URI may hold credentials, and a directory may move.
        options={name: recorded(name, value) for name, value in vars(options).items() if name != "dir"},
        data=copy.deepcopy(record.data),
        inputs=record.inputs | {"epoch_rows": plan(trainer, splits["train"])[0].epoch_rows},
    )


def recorded_fields(trainer: Trainer) -> dict[str, Any]:
    return {name: recorded(name, getattr(trainer, name)) for name in trainer_fields(type(trainer))}


def defaults(trainer: Trainer) -> dict[str, Any]:
    """The default of each field that has one, as it would be recorded."""
    return {
        name: recorded(name, field.check(field.default))
        for name, field in trainer_fields(type(trainer)).items()
        if field.default is not REQUIRED
    }


def _code_checksums(cls: type[Trainer]) -> dict[str, str]:
    """Of the user's modules and, in a notebook, of the Trainer's methods."""
    sources = {}
    for name, module in user_modules(cls).items():
        with suppress(OSError):
            sources[name] = Path(module.__file__ or "").read_bytes()
    if not hasattr(sys.modules.get(cls.__module__), "__file__"):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if method.__module__ == cls.__module__ and not name.startswith("__annotate"):
                with suppress(OSError):
                    sources[f"{cls.__name__}.{name}"] = inspect.getsource(method).encode()
    return {name: f"{zlib.crc32(source):08x}" for name, source in sorted(sources.items())}
