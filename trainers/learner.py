"""A network in training, and its state as a checkpoint holds it."""

from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.datasets.errors import Refused, RunFailed
from lockstep.datasets.generators import seed_all
from lockstep.datasets.seeds import derive
from lockstep.trainers import codec
from lockstep.trainers.attributes import matched
from lockstep.trainers.averaging import Average
from lockstep.trainers.group import Group
from lockstep.trainers.network import Network
from lockstep.trainers.pieces import is_spread, local
from lockstep.trainers.trainer import Trainer, overrides
from lockstep.trainers.updater import Updater
from lockstep.trainers.weights import load_weights, plain_name


class Diverged(RunFailed):
    """The loss or the weights are no longer finite."""


class Learner(Network):
    """Built alike on every rank."""

    def __init__(self, trainer: Trainer, group: Group, initial: Mapping[str, Any] | None, shard: bool = False) -> None:
        """`initial` has the state of `init_from`."""
        super().__init__(trainer, group, shard)
        if initial is not None:
            self._start_from(initial)
        self._shard()
        self._build_updaters()
        loose = (initial or {}).get("loose_parameters", [])
        if [saved.shape for saved in loose] == [parameter.shape for parameter in self._loose]:
            for parameter, saved in zip(self._loose, loose, strict=True):
                parameter.detach().copy_(saved)
        if group.size > 1:
            for tensor in filterfalse(is_spread, (*self.parameters, *self.modules.buffers())):
                flat = tensor.detach().reshape(-1).clone()
                group.broadcast(flat)
                tensor.detach().copy_(flat.view_as(tensor))
        if trainer.average_weights:
            self.average = Average(self.model, trainer.average_weights)
        self._has_after_update = overrides(trainer, "after_update")
        self.follows_updates = bool(self._has_after_update or self.average)
        weights = self._weights()
        self._shapes = {name: tensor.shape for name, tensor in weights.items()}
        # Masks and running extremes are not finite by design. A NaN among the parameters never is.
        self._exempt = {
            name for name, tensor in weights.items() if not _is_finite(tensor) and not _has_nan_parameter(tensor)
        }
        codec.check(self._state())

    def after_update(self, step: int, updated: bool | Tensor = True) -> None:
        """What follows the update of the weights in this step."""
        if self._has_after_update:
            seed_all(derive(self.trainer.seed, "after_update", step), self._group.device)
            with torch.no_grad():
                self.trainer.after_update(self.model)
        if self.average:
            self.average.update(updated)

    def check_shapes(self) -> None:
        """Refuse a model that a fresh one could not be loaded from, and that workers could not keep alike."""
        for name, tensor in self._weights().items():
            if tensor.shape != self._shapes.get(name):
                raise Refused(
                    f"{name} appeared or changed its shape during training. Call the model on a sample in "
                    "build_model so that it has its shape from the start or, for a cache, set persistent=False."
                ) from None

    def divergence(self) -> Diverged | None:
        """The error to raise if a weight is no longer finite. With shards, every rank must ask."""
        weights = self._weights().items()
        bad = [name for name, t in weights if (_has_nan_parameter(t) if name in self._exempt else not _is_finite(t))]
        if self.shards:
            bad = [name for names in self._group.gather(bad) for name in names]
        if not bad:
            return None
        return Diverged(
            f"{bad[0]} is no longer finite at step {self.trainer.progress.step}, so nothing was saved. "
            "Lower lr, or set clip or rollbacks."
        )

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds of it."""
        self.check_shapes()
        if divergence := self.divergence():
            raise divergence
        return self._state()

    def unpack(self, files: Mapping[str, Any]) -> dict[str, Any]:
        """The state in a checkpoint's files. Of a sharded model, it copies only this rank's rows."""
        if not self.shards:
            return codec.unpack(files)
        state, fresh = codec.unpack(files, in_place=True), self._state()
        fresh["average"] = dict.fromkeys(("trained", "exact"), fresh["model"])
        pairs = (own.get("phases") or {None: own["updater"]} for own in (state, fresh))
        for updater, saved, twin in zip(self.updaters, *(own.values() for own in pairs), strict=False):
            moments, parameters = saved["optimizer"]["state"], dict(enumerate(updater.parameters))
            twin["optimizer"] = {"state": {i: dict.fromkeys(own, parameters.get(i)) for i, own in moments.items()}}
        placed: dict[str, Any] = matched(state, fresh, self.shards.place)
        return placed

    def resume(self, state: dict[str, Any], total_steps: int) -> None:
        """Continue from a checkpoint that was written by a run of `total_steps` steps."""
        resized = total_steps != self.trainer.progress.total_steps
        for updater, saved in self._load(state, with_settings=True):
            updater.resume(saved, self.set_step if resized else None)

    def fork(self, state: dict[str, Any], step: int) -> None:
        """Start from another run's checkpoint, at `step`."""
        for updater, saved in self._load(state, with_settings=False):
            updater.fork(saved, step, self.set_step)

    def _start_from(self, initial: Mapping[str, Any]) -> None:
        """A module on the Trainer is loaded too if the checkpoint has one of its name."""
        saved = {
            path: state
            for path, state in initial.get("trainer", {}).items()
            if path in self.others and not self._is_setting(path)
        }
        load_weights(
            self.model,
            initial["model"],
            self.trainer.init_skip,
            {f"self.{p}.": (self.others[p], s) for p, s in saved.items()},
        )

    def _load(self, state: dict[str, Any], with_settings: bool) -> list[tuple[Updater, dict[str, Any]]]:
        saved = state.get("phases") or {None: state["updater"]}
        if list(saved) != (phases := [updater.phase for updater in self.updaters]):
            raise Refused(f"The checkpoint has the optimizers {list(saved)}, and the Trainer builds {phases}.")
        names = {plain_name(name): name for name in self.model.state_dict()}
        weights = state["model"] | state.get("average", {}).get("trained", {})
        try:
            self.model.load_state_dict({names.get(name, name): value for name, value in weights.items()})
        except RuntimeError as error:
            raise Refused(f"The model no longer fits the checkpoint. Undo that, or use another dir.\n{error}") from None
        if self.average:
            self.average.restore(state)
        self._load_rest(state, with_settings)
        return list(zip(self.updaters, saved.values(), strict=True))

    def _state(self) -> dict[str, Any]:
        updaters = {updater.phase: updater.state_dict() for updater in self.updaters}
        state: dict[str, Any] = {
            "model": {plain_name(name): value for name, value in self.model.state_dict().items()},
            "loose_parameters": self._loose,
            **({"updater": updaters[None]} if None in updaters else {"phases": updaters}),
            "trainer": {name: value.state_dict() for name, value in self.stateful.items()},
        }
        if self.average:
            state["model"] |= self.average.weights()
            state["average"] = self.average.state_dict()
        return state

    def _weights(self) -> dict[str, Tensor]:
        loose = {f"parameter {i} of the optimizer": parameter for i, parameter in enumerate(self._loose)}
        named = self.modules.state_dict(keep_vars=True) | loose
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _has_nan_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and bool(local(tensor).isnan().any())


def _is_finite(tensor: Tensor) -> bool:
    tensor = local(tensor)
    # A sum is finite only if every term is, and takes far less time than a test of each.
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite() or tensor.isfinite().all())
