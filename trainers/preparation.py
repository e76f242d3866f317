"""Readies a Trainer for a run: checks it, and builds its data."""

import copy
from typing import Any

from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.resident import Resident
from lockstep.datasets.source import Source, read_here
from lockstep.datasets.splits import as_sources
from lockstep.trainers import generators
from lockstep.trainers.attributes import stateful
from lockstep.trainers.fields import resolve
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.trainer import Trainer, overrides, plan, trainer_fields


def prepare(given: Trainer, *, needs: tuple[str, ...]) -> tuple[Trainer, dict[str, Source]]:
    """A copy of the Trainer on which `build_data` has run, and its data. The caller's stays as it was."""
    if not isinstance(given, Trainer):
        found = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        raise Refused(f"Expected an instance of a Trainer, like MyTrainer(), and got {found}.")
    for method in needs:
        if not overrides(given, method):
            raise Refused(f"{type(given).__name__} has no {method} method. Add one.")

    trainer = copy.copy(given)
    visible = {name: value for owner in (*type(given).__mro__[::-1], given) for name, value in vars(owner).items()}
    vars(trainer).update(copy.deepcopy({name: value for name, value in visible.items() if stateful({name: value})}))
    _check_fields(trainer)
    with generators.borrowed(trainer.seed):
        sources = as_sources(trainer.build_data())
    _check_fields(trainer)
    return trainer, sources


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


def batch(trainer: Trainer, step: int) -> dict[str, Any]:
    """The global batch of a step, counted from 0, on the CPU."""
    if step < 0:
        raise Refused(f"step={step} is not valid: steps count from 0.")
    trainer, sources = prepare(trainer, needs=("build_data",))
    rows = Resident(read_here(sources["train"]), "train", generators.CPU)
    order, _ = plan(trainer, rows.rows)
    return rows.take(order.batch(step))


def _check_fields(trainer: Trainer) -> None:
    """Fields may have been assigned since the Trainer was made."""
    fields = trainer_fields(type(trainer))
    given = {name: getattr(trainer, name) for name in fields if hasattr(trainer, name)}
    vars(trainer).update(resolve(fields, given, "field"))
