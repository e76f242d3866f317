"""What a Trainer builds on a worker: the model, its other modules, and whatever else has state."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from lockstep.datasets import generators
from lockstep.datasets.errors import Refused
from lockstep.trainers import gathering, layers, precision
from lockstep.trainers.attributes import placed_like, stateful
from lockstep.trainers.averaging import Average
from lockstep.trainers.buffers import Buffers
from lockstep.trainers.group import Group
from lockstep.trainers.trainer import Progress, Trainer, trainer_fields
from lockstep.trainers.updater import Updater, build_updaters
from lockstep.trainers.weights import load_weights

on_built: ContextVar[Callable[[nn.Module], None] | None] = ContextVar("on_built", default=None)
"""Is given the modules of each new network, before anything is done to them."""


@contextmanager
def at_work(trainer: Trainer, progress: Progress, device: torch.device) -> Iterator[None]:
    """The context in which a Trainer builds and runs its model. The caller's own generators stay as they were."""
    vars(trainer).update(_progress=progress, _sealed=False)
    with generators.borrowed(trainer.seed, device), precision.matmuls(trainer.precision, device):
        try:
            yield
        finally:
            gathering.sharers.set(None)


class Network:
    """The model and the Trainer's other modules, built alike on every rank."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self.trainer, self._group = trainer, group
        self.model = trainer.build_model()
        if not isinstance(self.model, nn.Module):
            raise Refused(f"build_model returned a {type(self.model).__name__}, not a torch.nn.Module.")
        layers.set_training(self.model)
        self.updaters: list[Updater] = []
        self.average: Average | None = None
        self._take_stock(on_built.get())

    @classmethod
    def trained(cls, trainer: Trainer, group: Group, state: Mapping[str, Any]) -> "Network":
        """With a checkpoint's weights, to evaluate or predict. Optimizers take seconds to import, so few are built."""
        network = cls(trainer, group)
        if (
            state.get("loose_parameters")
            or state.get("trainer", {}).keys() - network.stateful.keys()
            or network._has_phases
        ):
            network._build_updaters()
        load_weights(network.model, state["model"], None)
        if "trainer" in state:
            network._load_rest(state, with_settings=False)
        elif outside := network.trained_outside:
            raise Refused(
                f"A file of weights has only the model's, and self.{outside[0]} is trained too. Use a checkpoint."
            )
        return network

    @property
    def trained_outside(self) -> list[str]:
        """The Trainer's modules that have trained parameters which the model lacks."""
        own = set(self.model.parameters())
        return [
            path
            for path, part in self.others.items()
            if any(p.requires_grad and p not in own for p in part.parameters())
        ]

    def set_step(self, step: int) -> None:
        """Move `trainer.progress`."""
        attributes = vars(self.trainer)
        before = attributes["_progress"]
        attributes["_progress"] = Progress(step, before.total_steps, before.order)

    def call(self, method: str, *arguments: Any) -> Any:
        """One forward pass: a method of the Trainer, given the model."""
        self._group.passes += 1
        with precision.autocast(self.trainer.precision, self._group.device):
            return getattr(self.trainer, method)(self.model, *arguments)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, with the averaged weights if there are any."""
        with self.average.in_place() if self.average else nullcontext(), self.untouched():
            self.modules.eval()
            yield

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """No gradients, and no lasting change to the buffers or to any module's mode."""
        modes = [(module, module.training) for module in self.modules.modules()]
        for buffers in self.buffers:
            buffers.begin()
        with torch.no_grad():
            yield
        self.put_buffers_back()
        if any(module.training != training for module, training in modes):
            self.modules.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def put_buffers_back(self) -> None:
        """To what they were when the step or the evaluation began."""
        for buffers in self.buffers:
            buffers.put_back()

    @property
    def _has_phases(self) -> bool:
        return len(inspect.signature(self.trainer.step).parameters) > 2

    def _build_updaters(self) -> None:
        self.updaters = build_updaters(self.trainer, self.model, self._group.device)
        if self.updaters[0].phase is not None and not self._has_phases:
            raise Refused("build_optimizer returned a dict, so step needs to be step(self, model, batch, phase).")
        self._take_stock()

    def _take_stock(self, tell: Callable[[nn.Module], None] | None = None) -> None:
        built = [self.model, *(part for u in self.updaters for part in (u.optimizer, u.pacer.schedule))]
        found = stateful(vars(self.trainer))
        self.stateful = {path: value for path, value in found.items() if all(value is not x for x in built)}
        self.others = {path: value for path, value in self.stateful.items() if isinstance(value, nn.Module)}
        others = {f"self:{path.replace('.', '_')}": module for path, module in self.others.items()}
        self.modules = nn.ModuleDict({"model": self.model, **others})
        """The model, and any other module on the Trainer."""
        if tell:
            tell(self.modules)
        layers.check_layers(self.modules.to(self._group.device))
        for module in self.modules.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if 0 in buffer.stride():  # An expanded tensor cannot be written to.
                    setattr(module, name, buffer.contiguous())
        owned = dict.fromkeys(self.modules.parameters())
        self._loose = list(dict.fromkeys(p for updater in self.updaters for p in updater.parameters if p not in owned))
        self.parameters = [*owned, *self._loose]
        self.buffers = Buffers.of(self.modules, self._group)

    def _is_setting(self, path: str) -> bool:
        """Whether it is in a field and learns nothing, like a loss with class weights. Such a one may be changed."""
        part = self.stateful.get(path)
        learns = part is not None and (
            not isinstance(part, nn.Module) or any(p.requires_grad for p in part.parameters())
        )
        return path.partition("[")[0] in trainer_fields(type(self.trainer)) and not learns

    def _load_rest(self, state: Mapping[str, Any], with_settings: bool) -> None:
        here, saved_here = (
            [p for p in paths if with_settings or not self._is_setting(p)]
            for paths in (self.stateful, state["trainer"])
        )
        if sorted(here) != sorted(saved_here):
            raise Refused(
                f"The checkpoint holds state for {sorted(saved_here)} of the Trainer, which now has "
                f"{sorted(here)}. Undo that change, or start a new run with init_from."
            )
        for parameter, saved in zip(self._loose, state["loose_parameters"], strict=True):
            parameter.detach().copy_(saved)
        for name in here:
            value = self.stateful[name]
            value.load_state_dict(placed_like(state["trainer"][name], value.state_dict(), self._group.device))
