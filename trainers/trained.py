"""A Trainer as it was when it wrote a checkpoint, and data prepared as it was then."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.fitted import Fitted, convert, fit
from lockstep.datasets.loaders import adopt_loader
from lockstep.datasets.order import Order
from lockstep.datasets.splits import as_set, as_sets
from lockstep.trainers import codec, preparation, weights
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.fields import REQUIRED, recorded, resolve, restored
from lockstep.trainers.options import OPTIONS, Options
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.trainer import Progress, Trainer, overrides, trainer_fields

_NOTHING = object()


class Trained:
    """What evaluating, predicting and exporting start from."""

    def __init__(
        self, given: Trainer | type[Trainer], checkpoint: Any, settings: Mapping[str, Any], needs: tuple[str, ...]
    ) -> None:
        """`settings` has options, and fields that are to differ from the stored ones."""
        cls = given if isinstance(given, type) else type(given)
        if not issubclass(cls, Trainer):
            raise Refused(f"Expected a Trainer, like MyTrainer(), and got a {cls.__name__}.")
        fields = trainer_fields(cls)
        for name in settings.keys() - OPTIONS.keys() - fields.keys():
            raise Refused(f"There is no field or option {name!r}. {suggest(name, fields | OPTIONS)}")
        self.options = Options(**{name: value for name, value in settings.items() if name in OPTIONS})
        try:
            self.source = weights.find(Pointer.to(checkpoint))
        except Refused:
            raise
        except ValueError as error:
            raise Refused(f"checkpoint={checkpoint!r:.80} is not valid: {error}.") from None
        self.record = self.source.record if isinstance(self.source, Checkpoint) else None

        changed = self._changed = {name: value for name, value in settings.items() if name not in OPTIONS}
        self._notes = self.source.notes if isinstance(self.source, weights.WeightsFile) else None
        if self.record:
            self._notes = {"classes": self.record.classes, "scales": self.record.scales, **self.record.inputs}
        stored = {**(self.record.fields if self.record else {}), "init_from": None}
        own = {name: getattr(given, name, REQUIRED) for name in fields}
        values = {n: restored(fields[n], own[n], stored[n]) for n in fields if n in stored and n not in changed}
        self._fields = resolve(fields, {n: v for n, v in own.items() if v is not REQUIRED} | values | changed, "field")
        if self._fields["micro_batch"] in (None, "auto") or ("batch_size" in changed and "micro_batch" not in changed):
            self._fields["micro_batch"] = -(-self._fields["batch_size"] // self.options.worker_range[1])
        trainer = given(**self._fields) if isinstance(given, type) else copy.copy(given)
        vars(trainer).update(self._fields)
        self.trainer = preparation.own_copy(trainer, ("build_model", *needs))
        declined = "average_weights" in changed and not self._fields["average_weights"]
        self.state = weights.state_of(self.source, "attributes", *["average"] * declined)
        self.state["model"] |= self.state.pop("average", {}).get("trained", {})

    def build(self, data: Any) -> dict[str, Data]:
        """Run `build_data`, and give the data sets that are meant, as they are stored.

        `data` is a set's name, a path, a data set, or None for all evaluation sets.
        """
        trainer, known = self.trainer, (self._notes or {}).get("classes", {}).values()
        with preparation.building_data(trainer, [names for names in known if all(isinstance(n, str) for n in names)]):
            self._run_build_data(
                data is None or (isinstance(data, str) and data in (self.record.data if self.record else ()))
            )
            if data is _NOTHING:
                given = {}
            elif data is None:
                given = {name: value for name, value in self._built.items() if name != "train"}
            elif isinstance(data, str) and data in self._built:
                given = {data: self._built[data]}
            elif (
                isinstance(data, str)
                and data.isalpha()
                and not os.path.exists(data)
                and not overrides(trainer, "read_data")
            ):
                raise Refused(f"{data!r} is neither a path nor a set of build_data. {suggest(data, self._built)}")
            elif isinstance(data, str | os.PathLike):
                given = {"val": trainer.read_data(os.fspath(data))}
            else:
                given = {"val": adopt_loader(data, "val") if isinstance(data, DataLoader) else data}
            # Training rows are taken as any others, with no augmentation.
            sets = {"val" if name == "train" else name: as_set(name, value) for name, value in given.items()}
        return {name: preparation.without_classes(trainer, own) for name, own in sets.items()}

    def build_sample(self, data: Any, wanted: bool) -> Data | None:
        """Run `build_data`, and if they are wanted give rows to try the model on."""
        if not wanted:
            self.build(_NOTHING)
            return None
        sets = self.build(data) or {"val": as_set("train", self._built["train"])}
        return self.convert(*next(iter(sets.items())), unlabelled=True)

    def convert(self, name: str, data: Data, unlabelled: bool = False) -> Data:
        """With the run's classes, scales and padding."""
        data = self._without_labels(data) if unlabelled else data
        pads = {**self.pads, **data.live.pads}
        collate = None if pads and data.live.collate is default_collate else data.live.collate
        return convert(name, replace(data, live=replace(data.live, pads=pads, collate=collate)), self.fitted)

    @property
    def pads(self) -> dict[str, float | None]:
        return dict((self._notes or {}).get("pads", {}))

    @cached_property
    def fitted(self) -> Fitted:
        if not self._notes:
            return fit({n: preparation.without_classes(self.trainer, d) for n, d in as_sets(self._built).items()})
        asked = {name: c.unknown for d in self._built.values() if isinstance(d, Data) for name, c in d.coded.items()}
        return Fitted(self._notes["classes"], self._notes["scales"], self._notes.get("coded", asked))

    @property
    def progress(self) -> Progress:
        trainer = self.trainer
        if not isinstance(self.source, Checkpoint) or not self.record:
            return Progress(1, 1, Order(trainer.batch_size, trainer.batch_size, trainer.seed))
        rows = self.record.inputs.get("epoch_rows", self.record.data["train"]["rows"])
        order = Order(rows, self.record.fields["batch_size"], trainer.seed)
        return Progress(self.source.step, self.source.standing.total_steps, order)

    def _run_build_data(self, is_needed: bool) -> None:
        """What it sets may follow from training data that has since changed or gone, so the saved values win."""
        trainer, saved = self.trainer, self.state.pop("attributes", {})
        try:
            self._built = trainer.build_data()
        except Refused, OSError:
            if is_needed or not self.record or not {*self.record.inputs.get("attributes", [""])} <= saved.keys():
                raise
            self._built = {}
        stored, own = self.record.fields if self.record else {}, self._changed.keys() - trainer_fields(Trainer).keys()
        if all(
            recorded(name, self._fields[name]) == stored.get(name) for name in own
        ):  # A field of the user's may mean other data.
            vars(trainer).update(
                {n: v for n, v in saved.items() if codec.small_form(v) != codec.small_form(vars(trainer).get(n))}
            )
        vars(trainer).update(self._fields if self.record else {})
        preparation.set_fitted(trainer, self.fitted)

    def _without_labels(self, data: Data) -> Data:
        """Data to predict may have anything in its targets, and its folders may be named in any way."""
        classes = self.fitted.classes
        data = replace(data, classes={c: own for c, own in data.classes.items() if set(own) <= set(classes.get(c, ()))})
        unneeded = [] if data.live.evaluation or data.live.collate else self.trainer._unneeded_to_predict(data.columns)
        needed = [name for name in data.source.names if name not in unneeded]
        return replace(data, source=data.source.select(needed)) if unneeded and needed else data
