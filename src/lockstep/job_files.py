"""YAML files that give a job's fields and options, and may name its Trainer, model, optimizer and data."""

import inspect
import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

from ruamel.yaml import YAML, YAMLError

from lockstep.datasets.errors import Refused
from lockstep.trainers import dotted, schedules
from lockstep.trainers.trainer import Trainer, trainer_fields

MOST_BYTES, MOST_VALUES = 1 << 20, 100_000

_TAKE_FUNCTIONS = ("map", "filter", "augment", "collate")
_FOR_TRAINING = (
    "filter",
    "augment",
    "split",
    "fold",
    "sample",
    "balance",
    "group_by_length",
    "first",
    "standardize",
    "encode",
)


def read(path: str) -> dict[str, Any]:
    """The settings in a file, by name."""
    try:
        if os.path.getsize(path) > MOST_BYTES:
            raise Refused(f"{path} is larger than the limit of 1 MiB for a job file.")
        settings = parse(Path(path).read_bytes(), path)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise Refused(f"{path} holds no settings. Write one on each line, like lr: 3e-4")
    return {str(name): value for name, value in settings.items()}


def parse(text: bytes | str, where: str) -> Any:
    """As YAML 1.2, in which 3e-4 is a number and `no` is text. A key that comes twice is an error."""
    count = 0

    def plain(value: Any) -> Any:
        nonlocal count
        if (count := count + 1) > MOST_VALUES:
            raise Refused(f"{where} has more than the limit of {MOST_VALUES:,} values, with its aliases written out.")
        if isinstance(value, dict):
            return {key: plain(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return value if isinstance(value, int | float | None) else str(value)  # A date stays text.

    try:
        return plain(YAML(typ="safe", pure=True).load(text))
    except (YAMLError, RecursionError, ValueError) as error:
        raise error if isinstance(error, Refused) else Refused(f"{where} is not valid YAML: {error}") from None


def with_named_parts(cls: type[Trainer], names: set[str]) -> type[Trainer]:
    """A subclass with a field for each of these parts, which is built from it in place of the Trainer's own."""
    wanted = sorted(names & _PARTS.keys() - trainer_fields(cls).keys())
    if not wanted:
        return cls
    members: dict[str, Any] = {method.__name__: method for name in wanted for method in _PARTS[name]}
    members["__annotations__"] = dict.fromkeys(wanted, Annotated[Any, "named in the job file"])
    # With no module of its own, the user's code is looked for in the working directory.
    members["__module__"] = "job" if cls.__module__.startswith("lockstep.") else cls.__module__
    return type(cls.__name__, (cls,), {"__doc__": cls.__doc__, **members})


def build_model(self: Any) -> Any:
    from lockstep.trainers.model_files import load_model

    is_file = isinstance(self.model, str) and ("/" in self.model or self.model.endswith((".pt", ".pt2", ".ts", ".zip")))
    return load_model(self.model) if is_file else dotted.build(self.model, home="torch.nn")


def build_optimizer(self: Any, model: Any) -> Any:
    if isinstance(self.optimizer, Mapping) and "lr" in self.optimizer:
        raise Refused("Give lr at the top of the job file, where lr= on the command line can change it.")
    return dotted.build(self.optimizer, model.parameters(), home="torch.optim", lr=self.lr)


def build_schedule(self: Any, optimizer: Any) -> Any:
    def part(spec: Any) -> Any:
        name = spec.get("type") if isinstance(spec, Mapping) else spec
        is_ours = dotted.find(name, schedules.__name__).__module__ == schedules.__name__
        return dotted.build(spec, *[optimizer] * (not is_ours), home=schedules.__name__)

    parts = list(map(part, _listed(self.schedule)))
    if len(parts) > 1 and not isinstance(parts[0], schedules.Schedule):
        raise Refused("Only Lockstep's own schedules, like warmup and cosine, can follow each other.")
    return reduce(schedules.Schedule.then, parts) if parts else None


def build_hooks(self: Any) -> Any:
    return list(map(dotted.build, _listed(self.hooks)))


def build_data(self: Any) -> Any:
    if not isinstance(self.data, Mapping) or "path" in self.data:
        made = _data_set(self.data)
        return made if isinstance(made, dict) else {"train": made}
    sets: dict[str, Any] = {}
    for name, spec in self.data.items():
        made = _data_set(spec)
        for part, data in (made if isinstance(made, dict) else {name: made}).items():
            if sets.setdefault(part, data) is not data:
                raise Refused(f"The job's data has two sets named {part!r}: one of its own, and one from a split.")
    return sets


def read_data(self: Any, path: str) -> Any:
    """As the evaluation data is read, but for columns that the new data may lack."""
    is_one = not isinstance(self.data, Mapping) or "path" in self.data
    spec = self.data if is_one else next(self.data[n] for n in ("val", "train", *self.data) if n in self.data)
    spec = {key: value for key, value in spec.items() if key not in _FOR_TRAINING} if isinstance(spec, Mapping) else {}
    if "columns" in spec:
        there = {
            name.casefold()
            for name in _data_set({"path": path, **{k: spec[k] for k in spec.keys() & {"format"}}}).columns
        }
        spec["columns"] = [name for name in _listed(spec["columns"]) if name.casefold() in there]
    return _data_set(spec | {"path": path})


def _data_set(spec: Any) -> Any:
    """`ls.read` with its options, and then each method that is named, in the order written."""
    from lockstep.datasets.data import Data
    from lockstep.datasets.reading import read as read_files

    if not isinstance(spec, Mapping):
        return spec if isinstance(spec, int) else read_files(spec)
    if "path" not in spec:
        raise Refused(f"A data set of the job has {list(spec)}, and no path. Add one.")
    methods = {name: value for name, value in spec.items() if inspect.isfunction(vars(Data).get(name))}
    data = read_files(**{str(name): value for name, value in spec.items() if name not in methods})
    for name, given in sorted(methods.items(), key=lambda item: item[0] in ("split", "fold")):
        if name in _TAKE_FUNCTIONS:
            for function in _listed(given):
                data = getattr(data, name)(
                    dotted.build(function) if dotted.is_spec(function) else dotted.find(function)
                )
        elif given is not False:
            arguments = {} if given is True else given if isinstance(given, Mapping) else {"args": _listed(given)}
            data = dotted.call(getattr(data, name), name, arguments)
    return data


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


_PARTS: dict[str, tuple[Any, ...]] = {
    "model": (build_model,),
    "optimizer": (build_optimizer,),
    "schedule": (build_schedule,),
    "hooks": (build_hooks,),
    "data": (build_data, read_data),
}
