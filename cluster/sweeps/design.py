"""What a sweep is asked to do. All that can be refused is, before its directory is touched."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.cluster.sweeps.population import Population
from lockstep.cluster.sweeps.searching import search_for
from lockstep.cluster.sweeps.space import Space
from lockstep.cluster.sweeps.stock import Shelf, Stock
from lockstep.cluster.sweeps.stopping import Stopping, stopping_for
from lockstep.datasets.errors import Refused
from lockstep.trainers import continuation, provenance
from lockstep.trainers.durations import Duration
from lockstep.trainers.fields import recorded
from lockstep.trainers.options import Options
from lockstep.trainers.origin import Origin
from lockstep.trainers.preparation import own_copy
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps import ledger
from lockstep.trainers.sweeps.ledger import SweepRecord, Trial
from lockstep.trainers.sweeps.settings import Settings
from lockstep.trainers.sweeps.watching import EVERYTHING
from lockstep.trainers.trainer import Trainer, plan

_ROUNDS_OF_PBT = 20


class Design:
    """Making it builds the data of the first trials."""

    def __init__(
        self, trainer: Trainer, given: Mapping[str, Any], settings: Settings, options: Options, launcher: Launcher
    ) -> None:
        self.settings, self.options = settings, options
        made, trainer = trainer, own_copy(trainer, needs=("build_model", "step"))
        self._trainer = trainer
        if trainer.monitor is None:
            raise Refused("A sweep ranks its trials by monitor, which is None. Set it, like monitor='loss:min'.")
        self.monitor = Monitor.parse(trainer.monitor)
        self.space = Space(made, given, settings.repeat)
        self.search = search_for(self.space, settings, self.monitor, trainer.seed)
        self.shelf = Shelf(options, partial(launcher.preparing, type(trainer)))
        self.first_stock, first = self._first_stock()
        if self.monitor.split not in self.first_stock.splits:
            raise Refused('A sweep ranks its trials by an evaluation set, and build_data returns none. Add "val".')
        continuation.choose_micro_batch(first.batch_size, first.micro_batch, None, options.worker_range[0])
        Origin(first, options).check()
        order, total = plan(first, self.first_stock.splits["train"])
        self.stopping = self._stopping_for(math.ceil(total / Duration.parse(first.eval_every).steps(order)))

    def open(self, folder: Folder, words: dict[str, Any] | None) -> tuple[SweepRecord, list[Trial]]:
        """The record of this start, and the trials of earlier ones, if it may continue them."""
        if ledger.NAME not in folder.entries():
            return self._record(words), []
        old, trials = SweepRecord.read(folder), ledger.read_trials(folder)
        self.space.follow(old.space)
        new = self._record(words)
        changes = ledger.changes(old, new, provenance.defaults(self._trainer))
        if not any(trial.metrics or (folder / trial.name / "checkpoints").entries() for trial in trials):
            if changes:  # A sweep in which nothing has worked has no past to rewrite.
                ledger.forget(folder, trials)
                return new, []
        elif changes:
            raise Refused(
                f"{folder} holds a sweep whose trials these changes would not be comparable with:\n  "
                + "\n  ".join(changes)
                + "\nUndo them to continue it, or use another dir."
            )
        else:
            new.workers = old.workers
        new.seconds = old.seconds
        return new, trials

    def why_not_packed(self) -> str | None:
        """What is known without trying."""
        trainer = self._trainer
        reasons = {
            "each has several workers": self.options.workers != 1,
            "they may roll back": trainer.rollbacks or "rollbacks" in self.space.fields,
            "fp16 scales each one's loss": trainer.precision == "fp16",
        }
        return next((why for why, applies in reasons.items() if applies), None)

    def _first_stock(self) -> tuple[Stock, Trainer]:
        """The data for values that are the same at each start, and that the first trials are likely to share."""
        errors = []
        for values in self.space.examples():
            try:
                trainer = self.space.trainer(values)
                return self.shelf.stock_for(trainer), trainer
            except Exception as error:
                errors.append(error)
                if not self.shelf.reads & {*self.space.fields, EVERYTHING}:  # Other values would fare no better.
                    break
        raise errors[0]

    def _stopping_for(self, evaluations: int) -> Stopping:
        settings = self.settings
        if settings.grace and not isinstance(settings.stopping, str):
            raise Refused("grace is for asha, median and pbt. Give your own scheduler its grace_period.")
        if settings.stopping != "pbt":
            return stopping_for(settings.stopping, settings.grace, evaluations, self.monitor)
        if settings.repeat or self.search.learns:
            raise Refused("stopping=pbt searches by mutating single runs. Leave out repeat and search.")
        if settings.time_limit and not settings.trials:
            raise Refused("stopping=pbt needs the size of the population. Give trials=.")
        interval = settings.grace or math.ceil(evaluations / _ROUNDS_OF_PBT)
        return Population(self.space, self.search.most, interval, self.monitor, self._trainer.seed)

    def _record(self, words: dict[str, Any] | None) -> SweepRecord:
        settings, trainer = self.settings, self._trainer
        whole = self.space.axes.keys() | settings.repeat.keys()
        fields = {name: value for name, value in provenance.recorded_fields(trainer).items() if name not in whole}
        defaults = provenance.defaults(trainer)
        named = {"search": settings.search, "stopping": settings.stopping}
        method = {name: part if isinstance(part, str) else type(part).__name__ for name, part in named.items()}
        population = {"trials": self.search.most} if settings.stopping == "pbt" else {}
        others = {"grace": settings.grace, "repeat": settings.repeat, "fork": self.options.fork, **population}
        given = {name: value for name, value in fields.items() if value != defaults.get(name, ...)}
        candidates = {name: [getattr(trainer, name)] for name in given} | self.space.listed()
        objects = [name for name, values in candidates.items() if "." not in name and any(map(callable, values))]
        return SweepRecord(
            trainer=type(trainer).__name__,
            fields=fields,
            space=self.space.describe(),
            method=method | recorded("repeat", others),
            data=copy.deepcopy(self.first_stock.record.data),
            workers=self.options.worker_range[0],
            retrain={"words": words, "fields": given, "objects": objects},
        )
