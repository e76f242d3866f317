"""`ls.replay`: trains a sweep's winner again, through each change that population-based training made."""

import copy
import os
from collections.abc import Callable
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.cluster.sweeps.space import with_values
from lockstep.datasets.errors import Refused
from lockstep.fitting import start
from lockstep.trainers import directory
from lockstep.trainers.display import format_path
from lockstep.trainers.fields import recorded
from lockstep.trainers.options import Options
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.provenance import recorded_fields
from lockstep.trainers.run import Run
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.ledger import SweepRecord
from lockstep.trainers.sweeps.sweep import Sweep
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.training import Rehearsal


def replay(trainer: Trainer, sweep: Sweep | str | os.PathLike[str], **options: Any) -> Run:
    """Each of the winner's ancestors is a run in `dir`, as far as the step where the next was forked from it.

    The fields are the sweep's, whatever the Trainer has. Gives the last run.
    """
    return replay_winner(trainer, sweep, options, lambda dir: f"call ls.replay again with dir={dir!r}")


def replay_winner(trainer: Trainer, sweep: Any, options: dict[str, Any], how_to_resume: Callable[[str], str]) -> Run:
    """`replay`, with the caller's own wording for how to resume."""
    sweep = sweep if isinstance(sweep, Sweep) else Sweep(sweep)
    if not (lineage := sweep.lineage()):
        raise Refused(f"No trial of {sweep.dir} has a value, so there is no winner.")
    record = SweepRecord.read(sweep.folder)
    checked = Options(**{"fork": record.method["fork"], **options})
    stored = record.fields | lineage[0].values
    for name in record.retrain["objects"]:  # The record only describes these.
        if recorded(name, getattr(trainer, name, None)) != (text := stored.pop(name, None)):
            raise Refused(f"The winner has {name}={text}, which its record cannot give. Give the Trainer that value.")
    own_fields = recorded_fields(trainer)
    stored = {name: value for name, value in stored.items() if own_fields.get(name, ...) != value}
    folder = Folder.at(checked.dir) if checked.dir else directory.new_folder("replay")
    if folder.is_file or {"run.json", "sweep.json"} & folder.entries().keys():
        raise Refused(
            f"{folder} is a file, a run or a sweep, and a replay needs a folder of its own. Choose another dir."
        )
    checked.dir = checked.dir or format_path(str(folder))
    with Launcher(checked) as launcher:
        for trial, child in zip(lineage, [*lineage[1:], None], strict=True):
            own = with_values(trainer, stored | {n: v for n, v in trial.values.items() if isinstance(v, float)})
            own.micro_batch = own.micro_batch or record.micro_batch(own.batch_size)
            cut = Rehearsal(child.parent["step"], None) if child and child.parent else None
            run = start(own, checked, launcher, how_to_resume, folder / trial.name, cut)
            checked = copy.copy(checked)
            checked.fork = Pointer.to(run.latest)
    return run
