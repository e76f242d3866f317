"""The fields that a sweep varies, and the Trainer that a trial's values come to."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from ray import tune

from lockstep.cluster.ray_internals import (
    Categorical,
    Domain,
    Float,
    Function,
    Integer,
    LogUniform,
    Normal,
    Quantized,
    generate_variants,
)
from lockstep.cluster.sweeps import notation
from lockstep.cluster.sweeps.notation import Choices, Range
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.generators import borrowed
from lockstep.trainers.construction import remade
from lockstep.trainers.fields import REQUIRED, Field, recorded
from lockstep.trainers.options import OPTIONS
from lockstep.trainers.trainer import Trainer, trainer_fields

_EXAMPLES = 10


class Space:
    """A name is a field's, or with dots that of an entry of one, like `model.width`."""

    def __init__(self, trainer: Trainer, given: Any, repeat: Mapping[str, list[Any]]) -> None:
        """Refuses all that can be refused before a trial."""
        if not isinstance(given, Mapping):
            raise Refused(f"The space is a {type(given).__name__}. Give a dict, like {{'lr': [0.01, 0.001]}}.")
        self._trainer, self._fields = trainer, trainer_fields(type(trainer))
        self.axes: dict[str, Choices | Domain] = {
            name: _axis(self._field(name), one) for name, one in notation.flat(given, self._holds_mapping)
        }
        self.repeats = {name: _axis(self._field(name), values) for name, values in repeat.items()}
        for name in self.axes.keys() & self.repeats.keys():
            raise Refused(f"{name} is both swept and repeated. Choose one.")
        self._all = self.axes | self.repeats
        self._originals = {name: {repr(recorded(name, v)): v for v in values} for name, values in self.listed().items()}

    @property
    def fields(self) -> set[str]:
        """Those that are swept or repeated."""
        return {name.partition(".")[0] for name in self._all}

    def describe(self) -> dict[str, str]:
        return {name: _described(name, axis) for name, axis in self.axes.items()}

    def domains(self) -> dict[str, Domain]:
        """As a Tune searcher takes them."""
        return {name: tune.choice(a.values) if isinstance(a, Choices) else a for name, a in self.axes.items()}

    def record(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A searcher's values, as a trial stores them."""
        entries = dict(notation.flat(values, lambda name: name not in self.axes and self._holds_mapping(name)))
        for name in entries:  # A searcher may have a space of its own.
            self._field(name)
        return {name: recorded(name, _plain(value)) for name, value in entries.items()}

    def trainer(self, values: Mapping[str, Any]) -> Trainer:
        """As if it had been made with these stored values."""
        originals = {name: self._originals.get(name, {}).get(repr(value), value) for name, value in values.items()}
        return with_values(self._trainer, originals)

    def listed(self) -> dict[str, list[Any]]:
        """The values of each field that has a list of them."""
        return {name: values for name, axis in self._all.items() if (values := choices_of(axis))}

    def follow(self, order: Iterable[str]) -> None:
        """Put the fields in the order of an earlier start, which is that of a grid."""
        self.axes = {name: self.axes[name] for name in (*order, *self.axes) if name in self.axes}
        self._all = self.axes | self.repeats

    def examples(self) -> Iterator[dict[str, Any]]:
        """Stored values that are the same at each start: the first of each list, and then others."""
        for number in range(_EXAMPLES):
            place = -(number + 1) // 2 if number % 2 else number // 2
            yield self.draw(number, {name: values[place % len(values)] for name, values in self.listed().items()})

    def draw(self, seed: int, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """Stored values, drawn for all that is not `fixed`."""
        with borrowed(seed):  # For the functions of tune.sample_from.
            spec = {**self.domains(), **fixed}
            drawn = next(generate_variants(spec, random_state=np.random.default_rng(seed)))[1]
        return self.record({name: drawn[name] for name in self._all if name in drawn})

    def _holds_mapping(self, name: str) -> bool:
        field, *keys = name.split(".")
        value = getattr(self._trainer, field, None)
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return isinstance(value, dict)

    def _field(self, name: str) -> Field:
        whole, dot, _ = name.partition(".")
        if whole in OPTIONS:
            raise Refused(f"{whole} is an option, and a sweep varies only fields. Give it one value.")
        if whole not in self._fields:
            raise Refused(f"There is no field {whole!r} to sweep. {suggest(whole, self._fields)}")
        if whole == "monitor":
            raise Refused("monitor ranks the trials, so it cannot be swept. Give it one value.")
        if dot and not self._holds_mapping(owner := name.rpartition(".")[0]):
            raise Refused(f"{name} is an entry of {owner}, which is not a mapping.")
        return Field(name, Any, None) if dot else self._fields[name]


def stand_ins(cls: type[Trainer], given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each swept field that has no default, so that a Trainer can be made to sweep."""
    fields = trainer_fields(cls)
    axes = {n: _axis(fields[n], one) for n, one in given.items() if n in fields and fields[n].default is REQUIRED}
    return {name: (choices_of(axis) or [_plain(axis.sample())])[0] for name, axis in axes.items()}  # type: ignore[union-attr]


def with_values(given: Trainer, values: Mapping[str, Any]) -> Trainer:
    """A Trainer like the given one, as if it had been made with these values."""
    known = trainer_fields(type(given))
    fields: dict[str, Any] = {}
    for name, value in values.items():
        field, *keys = name.split(".")
        if field not in known:
            raise Refused(f"{type(given).__name__} has no field {field!r}. {suggest(field, known)}")
        if keys:
            whole = fields.setdefault(field, copy.deepcopy(getattr(given, field)))
            reduce(getitem, keys[:-1], whole)[keys[-1]] = value
        else:
            fields[field] = value
    return remade(given, {name: known[name].check(value) for name, value in fields.items()})


def _axis(field: Field, given: Any) -> Choices | Domain:
    if isinstance(given, str):
        given = notation.parse(given, field) or Choices([field.parse(given)])
    if isinstance(given, Range):
        draw: Any = ((tune.uniform, tune.loguniform), (tune.randint, tune.lograndint))[given.is_whole][given.is_log]
        given = draw(given.low, given.high + given.is_whole)
    elif notation.is_grid_search(given):
        given = Choices(list(given["grid_search"]), is_grid=True)
    elif isinstance(given, Categorical) and given.is_grid():
        given = Choices(given.categories, is_grid=True)
    elif not isinstance(given, Domain | Choices):
        given = Choices(list(given) if isinstance(given, list | range | np.ndarray) else [given])

    if (values := choices_of(given)) is not None:
        if not len(values):
            raise Refused(f"The space has no value for {field.name}. Give it some.")
        checked = [field.check(_plain(value)) for value in values]
        distinct = list({repr(recorded(field.name, value)): value for value in checked}.values())
        return Choices(distinct, given.is_grid) if isinstance(given, Choices) else tune.choice(checked)
    if isinstance(given, Integer):
        field.check(given.lower), field.check(given.upper - 1)
    elif isinstance(given, Float) and math.isfinite(given.lower) and math.isfinite(given.upper):
        # An end may be just outside the field's limits, since it is never drawn.
        for share in (1e-9, 1 - 1e-9) if not isinstance(given.get_sampler(), Quantized) else (0, 1):
            field.check(given.lower + share * (given.upper - given.lower))
    return given


def choices_of(axis: Choices | Domain) -> list[Any] | None:
    return axis.values if isinstance(axis, Choices) else axis.categories if isinstance(axis, Categorical) else None


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _described(name: str, axis: Any) -> str:
    if (values := choices_of(axis)) is not None:
        kind = "each of" if isinstance(axis, Choices) and axis.is_grid else "one of"
        return f"{kind} " + ", ".join(repr(recorded(name, value)) for value in values)
    if isinstance(axis, Function):
        return "from a function"
    sampler, steps = axis.get_sampler(), ""
    if isinstance(sampler, Quantized):
        steps, sampler = f", in steps of {sampler.q:g}", sampler.sampler
    if isinstance(sampler, Normal):
        return f"normal around {sampler.mean:g} by {sampler.sd:g}{steps}"
    if not isinstance(axis, Float | Integer):
        return type(axis).__name__
    scale = "log" if isinstance(sampler, LogUniform) else "linear"
    whole = isinstance(axis, Integer)
    return f"{'whole numbers ' * whole}{axis.lower:.10g} to {axis.upper - whole:.10g}, {scale} scale{steps}"
