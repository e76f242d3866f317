"""A start on a trial's directory, and what the sweep is told of it."""

import copy
import math
from contextlib import ExitStack

from lockstep.cluster.sweeps.messages import Standing
from lockstep.cluster.sweeps.plan import Plan
from lockstep.cluster.sweeps.stock import Stock
from lockstep.trainers import board, checkpoints, history, provenance
from lockstep.trainers.events import Event, Logged
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.ranking import Monitor, metric_key
from lockstep.trainers.start import starting
from lockstep.trainers.sweeps.isolation import with_changes
from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.training import Training


class OpenTrial:
    """It holds the directory's lock until `close`."""

    def __init__(self, trial: Trial, stock: Stock, plan: Plan) -> None:
        self._monitor: Monitor = plan.record.monitor
        self.changes = stock.changes(plan.space.trainer(trial.values))
        trainer, options = with_changes(stock.built, self.changes), copy.copy(plan.options)
        trainer.micro_batch = trainer.micro_batch or plan.record.micro_batch(trainer.batch_size)
        self.changes["micro_batch"] = trainer.micro_batch
        if parent := trial.parent:  # Once it has a checkpoint of its own, the parent's may be gone.
            folder = plan.folder / Trial(parent["trial"], 0, {}).name / checkpoints.name_at(parent["step"])
            options.fork = Pointer.to(folder) if trial.step is None else None
        record = provenance.with_settings(stock.record, trainer, options, stock.splits)
        with ExitStack() as stack:
            self.start = stack.enter_context(
                starting(trainer, options, stock.splits, record, plan.folder / trial.name, quiet=True, contested=False)
            )
            self.is_over = self.start.is_over()
            if not self.is_over:
                self.recorder = stack.enter_context(self.start.recording(None))
            if trial.step is None:
                repeat = plan.record.method["repeat"]
                board.write_hparams(self.start.folder, {n: v for n, v in trial.values.items() if n not in repeat})
            self._read_evaluations()
            self.close = stack.pop_all().close

    def task(self) -> Training:
        task = self.start.task()
        latest = self.start.keeper.latest
        if not latest or latest.step != self._heard_up_to:  # It has gone back.
            self._read_evaluations()
        return task

    def send(self, event: Event) -> None:
        self.recorder.send(event)
        if isinstance(event, Logged):
            self._heard_up_to = -1
            if event.is_evaluation:
                for split, values in event.splits.items():
                    for name, value in values.items():
                        self._note(history.Row(event.step, event.epoch, event.time, split, name, value))

    def standing(self) -> Standing:
        keeper, monitor, key = self.start.keeper, self._monitor, self._monitor.key
        step = keeper.latest.step if keeper.latest else None
        evaluations = [metrics for at, metrics in self._evaluations.items() if at <= (step or 0)]
        curve = [metrics.get(key) for metrics in evaluations]
        best = (min if monitor.sign > 0 else max)((value for value in curve if value is not None), default=None)
        return {
            "step": step,
            "epoch": self.start.epochs_at(step or 0),
            "curve": curve,
            "metrics": {} if best is None else evaluations[curve.index(best)],
            "bytes": keeper.size,
        }

    def _read_evaluations(self) -> None:
        self._evaluations: dict[int, dict[str, float | None]] = {}
        latest = self.start.keeper.latest
        self._heard_up_to = latest.step if latest else -1
        for row in history.as_rows(history.read(self.start.folder).slice(0, latest.history_rows)) if latest else ():
            if row.split in self.start.splits and row.split != "train":
                self._note(row)

    def _note(self, row: history.Row) -> None:
        if row.step:  # Before the first step, no value has taken effect.
            value = row.value if math.isfinite(row.value) else None
            self._evaluations.setdefault(row.step, {})[metric_key(row.split, row.name)] = value
