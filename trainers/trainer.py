"""The class that users subclass."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt
from pydantic import Field as Limits

from lockstep.datasets import ahead
from lockstep.datasets.errors import Refused
from lockstep.datasets.order import Order
from lockstep.trainers import construction, declarations
from lockstep.trainers.durations import Duration, Point, Work
from lockstep.trainers.fields import Field, field_names, fields_of, own_field_names, resolve
from lockstep.trainers.options import OPTIONS
from lockstep.trainers.pointers import OptionalPointer
from lockstep.trainers.ranking import Monitor

if TYPE_CHECKING:
    import torch

    from lockstep.datasets.data import Data
    from lockstep.datasets.splits import Split
    from lockstep.trainers.hooks import Hook

STEPS_WITHOUT_DATA = 1000
"""The length of an epoch where there is no data set."""


@dataclass(frozen=True)
class Progress:
    """How far the run has come."""

    step: int
    """Steps done so far, skipped ones included."""
    total_steps: int
    order: Order

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    @property
    def epoch(self) -> int:
        """Whole epochs done so far."""
        return self.step // self.steps_per_epoch

    @property
    def fraction(self) -> float:
        """The part of `train_for` that is done, from 0 to 1."""
        return self.step / self.total_steps


def _monitor(text: str) -> str:
    Monitor.parse(text)
    return text


class Trainer:
    """What to learn. Typed class attributes are the fields, which keyword arguments override."""

    train_for: Annotated[Work, "how long to train, in ep, step or sample"] = "10ep"
    batch_size: Annotated[PositiveInt, "rows per step, over all workers"] = 128
    micro_batch: Annotated[
        PositiveInt | Literal["auto"] | None, "rows per forward pass, or auto; batch_size over the workers if unset"
    ] = None
    lr: Annotated[float, Limits(ge=0, allow_inf_nan=False), "the learning rate"] = 1e-3
    seed: Annotated[int, Limits(ge=0, lt=2**63), "decides the initial weights, the order of rows and dropout"] = 0
    clip: Annotated[Annotated[float, Limits(gt=0)] | None, "the largest norm of the whole gradient"] = None
    precision: Annotated[Literal["fp32", "tf32", "bf16", "fp16"], "fp32, tf32, bf16 or fp16"] = "fp32"
    monitor: Annotated[Annotated[str, AfterValidator(_monitor)] | None, "the metric that picks the best checkpoint"] = (
        "loss:min"
    )
    patience: Annotated[PositiveInt | None, "stop after this many evaluations with no improvement"] = None
    eval_every: Annotated[Work, "how often to evaluate and save"] = "1ep"
    first_eval: Annotated[Point | None, "when to evaluate first; 0step is before training"] = None
    average_weights: Annotated[
        Annotated[float, Limits(gt=0, lt=1)] | None, "the decay of a moving average of the weights, like 0.999"
    ] = None
    rollbacks: Annotated[NonNegativeInt, "how often to go back to a good checkpoint after a divergence"] = 0
    init_from: Annotated[OptionalPointer, "a checkpoint or a weights file to start from"] = None
    init_skip: Annotated[Sequence[str], "the parts that init_from leaves out, like head"] = ()
    description: Annotated[str, "a note stored with the run"] = ""

    _progress: Progress
    _sealed: bool = False
    _shares_classes = True
    """Whether a class has one index in all data sets."""

    if TYPE_CHECKING:  # They are set after build_data, unless a Trainer has its own use for the names.
        classes: Any
        scales: Any

    def __init__(self, **fields: Any) -> None:
        for name in fields.keys() & OPTIONS.keys():
            raise Refused(f"{name!r} is an option, not a field. Pass it on: ls.fit(trainer, {name}=...).")
        vars(self).update(resolve(trainer_fields(type(self)), fields, "field"))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_names(cls)
        if not cls.__init__.__module__.startswith("lockstep."):
            cls.__init__ = construction.remembering(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed:
            raise Refused(
                f"Assigning to self.{name} during training would differ between workers and be lost on resume. "
                "Return the value from step to log it, work it out from self.progress, or keep it in an object "
                "that has state_dict and load_state_dict."
            )
        super().__setattr__(name, value)

    @property
    def progress(self) -> Progress:
        """How far the run has come. There from `build_model` on."""
        if ahead.is_running.get():
            raise Refused(
                "A function of data runs ahead of training, or in another process, so it cannot read self.progress. "
                "Do in step what depends on it."
            )
        return self._progress

    @staticmethod
    def of(model: torch.nn.Module, step: Callable[[Any, Any], Any], **given: Any) -> Trainer:
        """A Trainer from a script's own model, a function `step(model, batch)`, and data sets or DataLoaders.

        Takes `train`, `val`, `test`, `optimizer`, `schedule`, `hooks`, `predict_step` and any field.
        """
        from lockstep.trainers.adopted import adopted

        return adopted(model, step, **given)

    def build_data(self) -> Mapping[str, Any]:
        """The data sets by name: "train", "val", and any others to evaluate on.

        Runs once, in the process that starts the run. Attributes that it sets reach the workers.
        A number in place of a data set stands for so many samples that `step` makes itself.
        """
        return {"train": STEPS_WITHOUT_DATA * self.batch_size}

    def read_data(self, path: str) -> Any:
        """The data set at a path that is given to `ls.evaluate` or `ls.predict`; `ls.read(path)` unless overridden."""
        from lockstep.datasets.reading import read

        return read(path)

    def build_model(self) -> torch.nn.Module:
        """The model. Runs on every worker, with the random generators set to `seed`."""
        raise NotImplementedError

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer]:
        """The optimizer; AdamW at `self.lr` unless overridden. With a dict of them, `step` runs once for each key."""
        import torch

        return torch.optim.AdamW(model.parameters(), self.lr)

    def build_schedule(self, optimizer: Any) -> Any:
        """One of `ls.schedules` or a torch scheduler, which advances once per update; none unless overridden."""
        return None

    def build_hooks(self) -> Sequence[Hook]:
        """The hooks that watch the run. Runs on rank 0."""
        return ()

    def augment_batch(self, batch: Any) -> Any:
        """What `step` gets in training in place of this micro-batch, which is on the device already."""
        return batch

    def step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """The "loss" and any metrics of one micro-batch.

        A scalar is a mean over the rows, a tensor with dimensions holds one value per item,
        and `ls.Mean` gives total and count outright.
        """
        raise NotImplementedError

    def eval_step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """The metrics of one micro-batch in evaluation, with no need for a loss; `step` unless overridden."""
        return self.step(model, batch)

    def summarize(self, split: str, results: dict[str, Any]) -> Mapping[str, Any] | None:
        """Further metrics of a whole evaluation set, from its means and all that `ls.Collect` gathered."""
        return None

    def predict_step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """The columns that `ls.predict` writes for one micro-batch: tensors or lists, with an entry for each row."""
        raise NotImplementedError

    def after_update(self, model: Any) -> None:
        """Runs on every worker after each update of the weights, with gradients off."""

    def _arrange(self, split: str, data: Data) -> Data:
        """What a kind of Trainer makes of a data set before it trains or evaluates on it."""
        return data

    def _unneeded_to_predict(self, names: list[str]) -> list[str]:
        """Those of the columns that may hold anything in data to predict."""
        return []

    def _count_losses(self, batch: Any) -> list[Any] | None:
        """The count of each term of the loss, if the batch alone tells them."""
        return None


def trainer_fields(cls: type[Trainer]) -> dict[str, Field]:
    """The fields of a Trainer class, its own and inherited."""
    return fields_of(cls, Trainer)


def plan(trainer: Trainer, train: Split) -> tuple[Order, int]:
    """The order of the training rows, and the number of steps in `train_for`."""
    order = train.order(trainer.batch_size, trainer.seed)
    return order, Duration.parse(trainer.train_for).steps(order)


def pass_rows(trainer: Trainer) -> int:
    """Its `micro_batch`, once that has been chosen."""
    assert isinstance(trainer.micro_batch, int)
    return trainer.micro_batch


def overrides(trainer: Trainer, method: str) -> bool:
    """Whether the user's class has its own version of a method."""
    return getattr(type(trainer), method) is not getattr(Trainer, method)


def _check_names(cls: type[Trainer]) -> None:
    for name in own_field_names(Trainer):
        if _is_method(inspect.getattr_static(cls, name)):
            raise Refused(f"The method {cls.__name__}.{name} is named like a field of the Trainer. Rename it.")
    fields = field_names(cls)
    methods = {name for owner in cls.__mro__ for name, value in vars(owner).items() if _is_method(value)}
    methods = (methods - fields) | {name for name, value in vars(Trainer).items() if _is_method(value)}
    for owner in cls.__mro__:
        plain = [name for name, value in vars(owner).items() if not name.startswith("_") and not _is_method(value)]
        for name in (*own_field_names(owner), *plain):
            where = f"{owner.__name__}.{name}"
            if name in OPTIONS:
                raise Refused(f"{where} is named like an option. Rename it, or pass it to ls.fit or ls.main.")
            if name in methods:
                raise Refused(f"{where} is named like a method of the Trainer. Rename it.")
            if name not in fields and name not in declarations.annotations(owner):
                for near in difflib.get_close_matches(name, fields, n=1, cutoff=0.85):
                    raise Refused(f"{where} is not a field. Did you mean {near!r}? If not, give it a type annotation.")


def _is_method(value: Any) -> bool:
    return callable(value) or isinstance(value, property | classmethod | staticmethod)
