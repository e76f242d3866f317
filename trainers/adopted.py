"""`ls.Trainer.of`: a Trainer from the objects that a script already has."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lockstep.datasets.errors import Refused
from lockstep.datasets.loaders import adopt_loader
from lockstep.datasets.source import checksum
from lockstep.trainers.hooks import Hook
from lockstep.trainers.means import Mean, Terms
from lockstep.trainers.preparation import copies
from lockstep.trainers.schedules import Schedule
from lockstep.trainers.trainer import Trainer


@dataclass(frozen=True)
class _Given:
    """Held apart from the Trainer's attributes, which would be trained and saved."""

    model: nn.Module
    step: Callable[..., Any]
    sets: dict[str, Any]
    optimizer: Any
    schedule: Any
    hooks: Sequence[Hook]
    predict_step: Any


class Adopted(Trainer):
    adopted: Annotated[dict[str, Any], "the model and the optimizer, so that a resume sees a change in them"] = {}  # noqa: RUF012
    _given: _Given

    def build_data(self) -> Mapping[str, Any]:
        sets = self._given.sets
        vars(self)["_given"] = replace(self._given, sets={})  # The workers get the rows in their own way.
        return sets if "train" in sets else {**super().build_data(), **sets}

    def build_model(self) -> nn.Module:
        return copy.deepcopy(self._given.model)

    def build_optimizer(self, model: Any) -> Any:
        given = self._given.optimizer
        if not isinstance(given, Optimizer):
            return given(model.parameters(), self.lr) if given else super().build_optimizer(model)
        twins = {id(old): new for old, new in zip(self._given.model.parameters(), model.parameters(), strict=True)}
        optimizer, first = copy.deepcopy(given, twins), given.param_groups[0]["lr"]
        for group in optimizer.param_groups if self.lr != first else ():
            group["lr"] = self.lr * (group["lr"] / first if first else 1)
        return optimizer

    def build_schedule(self, optimizer: Any) -> Any:
        given = self._given.schedule
        return given(optimizer) if callable(given) else given

    def build_hooks(self) -> Sequence[Hook]:
        return copy.deepcopy(self._given.hooks)

    def step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        outputs = self._given.step(model, batch)
        return {"loss": outputs} if isinstance(outputs, Tensor | Mean | Terms) else outputs


class AdoptedWithPredictions(Adopted):
    def predict_step(self, model: Any, batch: Any) -> Any:
        return self._given.predict_step(model, batch)


def adopted(
    model: nn.Module,
    step: Callable[..., Any],
    *,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    optimizer: Any = None,
    schedule: Any = None,
    hooks: Sequence[Hook] = (),
    predict_step: Any = None,
    **fields: Any,
) -> Trainer:
    if not isinstance(model, nn.Module) or not callable(step):
        raise Refused("Trainer.of takes a torch.nn.Module, and a function step(model, batch).")
    if not (schedule is None or callable(schedule) or isinstance(schedule, Schedule)):
        raise Refused("schedule= takes one of ls.schedules, or a function that makes a scheduler from the optimizer.")
    if isinstance(train, DataLoader):
        fields.setdefault("batch_size", train.batch_size)
    given = {"train": train, "val": val, "test": test}
    sets = {n: adopt_loader(d, n) if isinstance(d, DataLoader) else d for n, d in given.items() if d is not None}
    if isinstance(optimizer, Optimizer):
        if {p for group in optimizer.param_groups for p in group["params"]} - set(model.parameters()):
            raise Refused("The optimizer has parameters that the model lacks. Make them part of the model.")
        model, optimizer = _copies(model=model, optimizer=optimizer)
        for group in optimizer.param_groups:
            if "initial_lr" in group and schedule is None:
                raise Refused("The optimizer has a scheduler. Pass that too, as schedule=lambda optimizer: ...")
            group["lr"] = group.pop("initial_lr", group["lr"])
        fields.setdefault("lr", float(optimizer.param_groups[0]["lr"]))
    else:
        [model] = _copies(model=model)
    trainer = (AdoptedWithPredictions if predict_step else Adopted)(**fields, adopted=_described(model, optimizer))
    trainer._given = _Given(model.cpu(), step, sets, optimizer, schedule, hooks, predict_step)
    return trainer


def _copies(**given: Any) -> list[Any]:
    return list(copies(given, "the {}", "Subclass ls.Trainer, and make the model in build_model.").values())


def _described(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in model.named_parameters()]
    described: dict[str, Any] = {
        "model": f"{type(model).__name__} #{checksum(shapes, [type(m).__name__ for m in model.modules()])}"
    }
    if isinstance(optimizer, Optimizer):
        first = float(optimizer.param_groups[0]["lr"]) or 1
        groups = [
            group | {"params": len(group["params"]), "lr": round(float(group["lr"]) / first, 9)}
            for group in optimizer.param_groups
        ]
        described[type(optimizer).__name__] = [
            {name: value for name, value in group.items() if value not in (None, 0)} for group in groups
        ]
    return described
