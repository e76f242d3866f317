"""Readies a Trainer for a run: checks it, and builds its data."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from lockstep.datasets import generators
from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.feed import Here, Seat, open_feeds
from lockstep.datasets.fitted import Fitted, convert, fit
from lockstep.datasets.labels import shared_classes
from lockstep.datasets.splits import Split, as_sets, as_split, make_readable, serving
from lockstep.trainers.attributes import stateful
from lockstep.trainers.fields import resolve
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.trainer import Trainer, overrides, plan, trainer_fields


class Built(NamedTuple):
    """What `build_data` came to, besides the data."""

    fitted: Fitted
    attributes: list[str]
    """The Trainer's attributes that it set."""


def prepare(
    given: Trainer, *, needs: tuple[str, ...], watch: Callable[[Trainer], AbstractContextManager[Any]] = nullcontext
) -> tuple[Trainer, dict[str, Split], Built]:
    """A copy of the Trainer on which `build_data` has run, and its data. The caller's stays as it was.

    `watch` gives the context in which the Trainer's own code runs.
    """
    trainer = own_copy(given, needs)
    before = dict(vars(trainer))
    with building_data(trainer):
        with watch(trainer):
            sets = {name: without_classes(trainer, data) for name, data in as_sets(trainer.build_data()).items()}
        attributes = [name for name, value in vars(trainer).items() if value is not before.get(name)]
        check_fields(trainer)
        fitted = fit(sets)
        set_fitted(trainer, fitted)
        with watch(trainer):
            splits = {
                name: as_split(name, trainer._arrange(name, convert(name, data, fitted))) for name, data in sets.items()
            }
    return trainer, splits, Built(fitted, attributes)


def own_copy(given: Trainer, needs: tuple[str, ...]) -> Trainer:
    """One that may be changed, of a Trainer that must have these methods."""
    if not isinstance(given, Trainer):
        found = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        raise Refused(f"Expected an instance of a Trainer, like MyTrainer(), and got {found}.")
    for method in needs:
        if not overrides(given, method):
            raise Refused(f"{type(given).__name__} has no {method} method. Add one.")
    trainer = copy.copy(given)
    visible = {name: value for owner in (*type(given).__mro__[::-1], given) for name, value in vars(owner).items()}
    with_state = {name: value for name, value in visible.items() if stateful({name: value})}
    vars(trainer).update(copies(with_state, "self.{}", "Make it in build_model."))
    check_fields(trainer)
    return trainer


def copies(values: dict[str, Any], label: str, way_out: str) -> dict[str, Any]:
    """Deep ones, which share what the values share. `label` formats a name for the message."""
    made, memo = {}, dict[int, Any]()
    for name, value in values.items():
        try:
            made[name] = copy.deepcopy(value, memo)
        except Exception as error:
            raise Refused(
                f"A run works on a copy of {label.format(name)}, which cannot be made: {error}. {way_out}"
            ) from error
    return made


@contextmanager
def building_data(trainer: Trainer, classes: Iterable[list[str]] = ()) -> Iterator[None]:
    """The context in which a Trainer's data sets are made."""
    with generators.borrowed(trainer.seed), shared_classes(classes):
        yield


def without_classes(trainer: Trainer, data: Data) -> Data:
    """For a Trainer whose data sets each have classes of their own."""
    return data if trainer._shares_classes else replace(data, classes={})


def set_fitted(trainer: Trainer, fitted: Fitted) -> None:
    """`self.classes` and `self.scales`, unless the Trainer has its own use for the names."""
    for name in ("classes", "scales"):
        if not hasattr(trainer, name):
            setattr(trainer, name, copy.deepcopy(getattr(fitted, name)))


def check_monitor(trainer: Trainer, splits: list[str]) -> None:
    """Refuse a `monitor` or `patience` that could never take effect."""
    evaluated = [name for name in splits if name != "train"]
    if trainer.monitor is None:
        if trainer.patience is not None:
            raise Refused("patience needs a metric to watch, and monitor is None. Set monitor.")
        return
    split = Monitor.parse(trainer.monitor).split
    unasked = trainer.monitor == Trainer.monitor and trainer.patience is None and not evaluated
    if split not in evaluated and not unasked:
        raise Refused(
            f"monitor={trainer.monitor!r} needs an evaluation set named {split!r}, and build_data returns none. "
            + (f"{suggest(split, evaluated)} Write monitor='set/metric:min' for it." if evaluated else "Add it.")
        )


def batches(trainer: Trainer, first: int = 0) -> Generator[Any]:
    """The global batch of each step of a run from `first` on, on the CPU."""
    return _batches(trainer, first, None)


def batch(trainer: Trainer, step: int) -> Any:
    """The global batch of a step, counted from 0, on the CPU."""
    [only] = _batches(trainer, step, step + 1)
    return only


def _batches(trainer: Trainer, first: int, end: int | None) -> Generator[Any]:
    if first < 0:
        raise Refused(f"step={first} is not valid: steps count from 0.")
    trainer, splits, _ = prepare(trainer, needs=())
    splits = make_readable({"train": splits["train"]})
    order, total = plan(trainer, splits["train"])
    feed = open_feeds(splits, Here(splits), Seat(trainer.batch_size, 0, 1), trainer.seed, generators.CPU)["train"]
    with serving(splits, 0 if end else order.epochs_in(total)), closing(feed):
        for share in feed.steps(order, first, end or total):
            yield share.micro_batches[0].columns


def check_fields(trainer: Trainer) -> None:
    """Fields may have been assigned since the Trainer was made."""
    fields = trainer_fields(type(trainer))
    given = {name: getattr(trainer, name) for name in fields if hasattr(trainer, name)}
    vars(trainer).update(resolve(fields, given, "field"))
