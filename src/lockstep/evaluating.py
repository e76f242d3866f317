"""`ls.evaluate`: the metrics of a checkpoint."""

import json
import math
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.datasets.splits import as_split, make_readable
from lockstep.trainers import directory, record
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.display import Display, format_metrics, format_path
from lockstep.trainers.inference import Evaluation
from lockstep.trainers.ranking import metric_key
from lockstep.trainers.storage import Folder
from lockstep.trainers.trained import Trained
from lockstep.trainers.trainer import Trainer, overrides
from lockstep.trainers.writer import Writer

RESULT = "result.json"


def evaluate(trainer: Trainer | type[Trainer], checkpoint: Any, data: Any = None, **options: Any) -> dict[str, float]:
    """The metrics on a data set, a path or the name of a set; by default on all evaluation sets.

    Writes result.json in `dir`, or else in the checkpoint's run. A field among the options replaces the stored one.
    """
    return evaluate_on(None, trainer, checkpoint, data, options)


def evaluate_on(
    warm: Launcher | None, trainer: Trainer | type[Trainer], checkpoint: Any, data: Any, options: Mapping[str, Any]
) -> dict[str, float]:
    """`evaluate`, on the workers of `warm` or else on its own."""
    trained = Trained(trainer, checkpoint, options, needs=())
    with nullcontext(warm) if warm else Launcher(trained.options) as launcher:
        return _evaluate(launcher, trained, data)


def _evaluate(launcher: Launcher, trained: Trained, data: Any) -> dict[str, float]:
    trainer, source = trained.trainer, trained.source
    folder = Folder.at(trained.options.dir) if trained.options.dir else None
    if not overrides(trainer, "step") and not overrides(trainer, "eval_step"):
        raise Refused(f"{type(trainer).__name__} has no step or eval_step method. Add one.")
    with launcher.preparing(type(trainer)):
        sets = trained.build(data)
        if not sets:
            raise Refused("build_data returns no set to evaluate on. Add one, or give data=.")
        splits = {n: as_split(n, trainer._arrange(n, trained.convert(n, own))) for n, own in sets.items()}
    task = Evaluation(trained.state, trained.progress, trained.options)
    with closing(Writer(Display(0))) as writer:
        results = launcher.run("Evaluating", trainer, make_readable(splits), lambda: task, writer)
    metrics = {
        metric_key(s if data is None else "val", n): v for s, values in results.items() for n, v in values.items()
    }
    print(format_metrics(metrics), flush=True)

    result = {
        "checkpoint": source.path,
        "step": source.step if isinstance(source, Checkpoint) else None,
        "rows": {data if isinstance(data, str) and "://" not in data else name: s.rows for name, s in splits.items()},
        "metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()},
    }
    text = json.dumps(result, indent=2).encode()
    try:
        run = source.folder.parent.parent if isinstance(source, Checkpoint) else None
        place = folder or (run if run and record.NAME in run.entries() else directory.new_folder("evaluation"))
        place.write(RESULT, text)
    except RunFailed:
        if folder:
            raise
        (place := directory.new_folder("evaluation")).write(RESULT, text)  # The run may be another's, and read-only.
    print(f"Wrote {format_path(str(place / RESULT))}", flush=True)
    return metrics
