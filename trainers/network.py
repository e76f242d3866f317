"""What a Trainer builds on a worker: the model, its other modules, and whatever else has state."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lockstep.datasets import generators
from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import MicroBatch
from lockstep.datasets.rows import copied
from lockstep.datasets.seeds import derive
from lockstep.trainers import broadcasts, declarations, gathering, layers, misfits, precision
from lockstep.trainers.attributes import is_users_object, placed_like, stateful
from lockstep.trainers.averaging import Average
from lockstep.trainers.buffers import Buffers
from lockstep.trainers.fields import field_names
from lockstep.trainers.group import Group
from lockstep.trainers.trainer import Progress, Trainer, overrides
from lockstep.trainers.updater import Updater, build_updaters
from lockstep.trainers.weights import load_weights

if TYPE_CHECKING:
    from lockstep.trainers.sharding import Shards

on_built: ContextVar[Callable[[nn.Module], None] | None] = ContextVar("on_built", default=None)
"""Is given the modules of each new network, before anything is done to them."""


@contextmanager
def at_work(trainer: Trainer, progress: Progress, device: torch.device) -> Iterator[None]:
    """The context in which a Trainer builds and runs its model. The caller's own generators stay as they were."""
    vars(trainer).update(_progress=progress, _sealed=False)
    with generators.borrowed(trainer.seed, device), precision.matmuls(trainer.precision, device), broadcasts.refused():
        try:
            yield
        finally:
            gathering.sharers.set(None)


class Network:
    """The model and the Trainer's other modules, built alike on every rank."""

    def __init__(self, trainer: Trainer, group: Group, shard: bool = False) -> None:
        """With `shard`, the model stays off the device until `_shard` is called."""
        self.trainer, self._group = trainer, group
        self._awaits_sharding = shard and group.size > 1
        self.shards: Shards | None = None
        self.model = trainer.build_model()
        if not isinstance(self.model, nn.Module):
            raise Refused(f"build_model returned a {type(self.model).__name__}, not a torch.nn.Module.")
        layers.set_training(self.model)
        self.updaters: list[Updater] = []
        self.average: Average | None = None
        self.augments = overrides(trainer, "augment_batch")
        self._stand_ins: Mapping[str, Callable[..., Any]] = {}
        self._has_seen_a_loss = False
        self.interludes = 0
        """How often an evaluation, a hook or a step outside a graph has had the model."""
        self._take_stock(on_built.get())

    @classmethod
    def trained(cls, trainer: Trainer, group: Group, state: Mapping[str, Any], shard: bool = False) -> Network:
        """With a checkpoint's weights, to evaluate or predict. Optimizers take seconds to import, so few are built."""
        network = cls(trainer, group, shard)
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
        network._shard()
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

    def pass_seed(self, step: int, number: int, *phase: str) -> int:
        """Of a micro-batch in training."""
        return derive(self.trainer.seed, " ".join(("train", *phase)), step, number)

    def begin_pass(self, step: int, number: int, columns: Any, *phase: str) -> Any:
        """Seed the generators for a micro-batch in training, and give it as `step` is to get it."""
        if self.augments:
            generators.seed_all(self.pass_seed(step, number), self._group.device)
            columns = self._method("augment_batch")(copied(columns) if phase else columns)
            if columns is None:
                raise Refused("augment_batch returned None. Return the batch.")
        if phase or not self.augments:
            generators.seed_all(self.pass_seed(step, number, *phase), self._group.device)
        return columns

    def call(self, method: str, *arguments: Any) -> Any:
        """One forward pass: a method of the Trainer, given the model."""
        self._group.passes += 1
        run = partial(self._method(method), self.model, *arguments)
        try:
            with precision.autocast(self.trainer.precision, self._group.device):
                outputs = self.shards.run(run) if self.shards else run()
        except UserWarning as warning:
            broadcasts.refuse(warning)
            raise
        except misfits.ERRORS as error:
            misfits.note_batch(error, arguments[0])
            raise
        if not self._has_seen_a_loss and torch.is_grad_enabled():
            self._has_seen_a_loss = True
            if self._group.rank == 0 and (doubt := broadcasts.doubt(outputs, arguments[0])):
                print(doubt, flush=True)
        return outputs

    def evenly(self, micro_batches: Iterable[MicroBatch]) -> Generator[MicroBatch]:
        """These. A sharded model needs as many passes on each rank, so there may be more, whose `rows` are 0."""
        yield from self.shards.evenly(micro_batches) if self.shards else micro_batches

    @contextmanager
    def standing_in(self, **methods: Callable[..., Any]) -> Iterator[None]:
        """Within this, these run in place of the Trainer's methods of their names."""
        before, self._stand_ins = self._stand_ins, methods
        try:
            yield
        finally:
            self._stand_ins = before

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, with the averaged weights if there are any."""
        with self.average.in_place() if self.average else nullcontext(), self.untouched():
            self.modules.eval()
            yield

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """No gradients, and no lasting change to the buffers or to any module's mode."""
        self.interludes += 1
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

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Training passes within this leave no gradient, and no change to what a checkpoint holds."""
        plain = [part for part in self.stateful.values() if is_users_object(part)]
        extra = [m for m in self.modules.modules() if type(m).get_extra_state is not nn.Module.get_extra_state]
        states = [(part.load_state_dict, copy.deepcopy(part.state_dict())) for part in plain]
        states += [(module.set_extra_state, copy.deepcopy(module.get_extra_state())) for module in extra]
        for buffers in self.buffers:
            buffers.begin()
        self.drop_gradients()
        try:
            yield
        finally:
            self.drop_gradients()
            self.put_buffers_back()
            for load, state in states:
                load(state)

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def put_buffers_back(self) -> None:
        """To what they were when the step or the evaluation began."""
        for buffers in self.buffers:
            buffers.put_back()

    def _method(self, name: str) -> Callable[..., Any]:
        return self._stand_ins.get(name) or getattr(self.trainer, name)

    @property
    def _has_phases(self) -> bool:
        return len(declarations.signature(self.trainer.step).parameters) > 2

    def _shard(self) -> None:
        if self._awaits_sharding:
            from lockstep.trainers.sharding import Shards

            self.shards, self._awaits_sharding = Shards(self.modules, self._group), False
            self._take_stock()

    def _build_updaters(self) -> None:
        self.updaters = build_updaters(self.trainer, self.model, self._group.device, self.shards)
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
        layers.check_layers(self.modules if self._awaits_sharding else self.modules.to(self._group.device))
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
        return path.partition("[")[0] in field_names(type(self.trainer)) and not learns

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
