"""`ls.predict`: a row of Parquet for each row of some data."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused
from lockstep.datasets.splits import as_split, make_readable
from lockstep.trainers import predictions
from lockstep.trainers.display import format_path
from lockstep.trainers.inference import Prediction
from lockstep.trainers.storage import Folder
from lockstep.trainers.trained import Trained
from lockstep.trainers.trainer import Trainer

WINDOW_BYTES = 64 << 20
"""For each worker. No row is needed twice, so there is no gain in holding more."""


def predict(
    trainer: Trainer | type[Trainer],
    checkpoint: Any,
    data: Any,
    out: str | os.PathLike[str],
    *,
    columns: Sequence[str] = (),
    **options: Any,
) -> str:
    """Write what `predict_step` returns, and the chosen input `columns`, in row order to the folder `out`.

    `data` is a data set, a path or the name of a set. A field among the options replaces the stored one.
    """
    return predict_on(None, trainer, checkpoint, data, out, columns, options)


def predict_on(
    warm: Launcher | None,
    trainer: Trainer | type[Trainer],
    checkpoint: Any,
    data: Any,
    out: str | os.PathLike[str],
    columns: Sequence[str],
    options: Mapping[str, Any],
) -> str:
    """`predict`, on the workers of `warm` or else on its own."""
    trained = Trained(trainer, checkpoint, options, needs=("predict_step",))
    with nullcontext(warm) if warm else Launcher(trained.options) as launcher:
        return _predict(launcher, trained, data, Folder.at(out), columns)


def _predict(launcher: Launcher, trained: Trained, data: Any, out: Folder, columns: Sequence[str]) -> str:
    if data is None:
        raise Refused("There is no data to predict. Give a data set, a path, or the name of a set in build_data.")
    predictions.check_free(out)
    with launcher.preparing(type(trained.trainer)):
        [stored], name = trained.build(data).values(), "given"
        inputs = predictions.chosen_columns(stored, [columns] if isinstance(columns, str) else columns)
        split = as_split(
            name, trained.convert(name, stored, unlabelled=True), WINDOW_BYTES * trained.options.worker_range[1]
        )
    prediction = Prediction(trained.state, trained.progress, trained.options)
    with closing(predictions.PredictionWriter(out, inputs, stored.classes)) as writer:

        def task() -> Prediction:
            writer.begin()
            return prediction

        launcher.run("Predicting", trained.trainer, make_readable({name: split}), task, writer)
        writer.finish()
    print(f"Wrote {split.rows:,} rows to {format_path(str(out))}", flush=True)
    return str(out)
