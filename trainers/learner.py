"""What a Trainer builds on a worker: the model, the optimizer, and all else that a checkpoint holds."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor, nn

from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers import codec
from lockstep.trainers.group import Group
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.updater import Updater


class Learner:
    """Built alike on every rank."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self.trainer = trainer
        self.model = trainer.build_model()
        if not isinstance(self.model, nn.Module):
            raise Refused(f"build_model returned a {type(self.model).__name__}, not a torch.nn.Module.")
        _check_layers(self._all_modules().to(group.device))
        self.model.train()
        self.updater = Updater(trainer, self.model, group.device)
        self.modules = self._all_modules().to(group.device)
        """The model, and any other module that is an attribute of the Trainer."""
        self.parameters = list(dict.fromkeys([*self.modules.parameters(), *self.updater.parameters]))
        owned = set(self.modules.parameters())
        self._loose = [parameter for parameter in self.parameters if parameter not in owned]
        if not any(parameter.requires_grad for parameter in self.updater.parameters):
            raise Refused("None of the optimizer's parameters requires a gradient, so there is nothing to train.")

        if group.size > 1:
            for tensor in (*self.parameters, *self.modules.buffers()):
                flat = tensor.detach().reshape(-1).clone()
                group.broadcast(flat)
                tensor.detach().copy_(flat.view_as(tensor))
        self._may_be_infinite = {name for name, tensor in self._weights().items() if tensor.isinf().any()}
        codec.check(self._state())

    def set_step(self, step: int) -> None:
        """Move `trainer.progress`."""
        vars(self.trainer)["_progress"] = dataclasses.replace(self.trainer.progress, step=step)

    def snapshot(self) -> dict[str, np.ndarray]:
        """The files of a checkpoint: a copy of the whole state, which training can no longer change."""
        for name, tensor in self._weights().items():
            if not _is_finite(tensor, name in self._may_be_infinite):
                raise RunFailed(
                    f"{name} is no longer finite at step {self.trainer.progress.step}, so nothing was saved. "
                    "Lower lr, or set clip."
                )
        return codec.pack(self._state())

    def restore(self, state: dict[str, Any], total_steps: int) -> None:
        """Continue from a checkpoint that was written by a run of `total_steps` steps."""
        stateful = self._stateful()
        if stateful.keys() != state["trainer"].keys():
            raise Refused(
                f"The checkpoint holds state for {sorted(state['trainer'])} of the Trainer, which now has "
                f"{sorted(stateful)}. Undo that change, or use another dir."
            )
        names = {_plain(name): name for name in self.model.state_dict()}
        try:
            self.model.load_state_dict({names.get(name, name): value for name, value in state["model"].items()})
        except RuntimeError as error:
            raise Refused(f"The model no longer fits the checkpoint. Undo that, or use another dir.\n{error}") from None
        for parameter, saved in zip(self._loose, state["loose_parameters"], strict=True):
            parameter.detach().copy_(saved)
        resized = total_steps != self.trainer.progress.total_steps
        self.updater.load_state_dict(state["updater"], self.set_step if resized else None)
        for name, value in stateful.items():
            value.load_state_dict(state["trainer"][name])

    def _state(self) -> dict[str, Any]:
        return {
            "model": {_plain(name): value for name, value in self.model.state_dict().items()},
            "loose_parameters": self._loose,
            "updater": self.updater.state_dict(),
            "trainer": {name: value.state_dict() for name, value in self._stateful().items()},
        }

    def _stateful(self) -> dict[str, Any]:
        saved_anyway = (self.model, self.updater.optimizer, self.updater.schedule)
        return {
            name: value
            for name, value in vars(self.trainer).items()
            if is_stateful(value) and not any(value is other for other in saved_anyway)
        }

    def _all_modules(self) -> nn.Module:
        others = {f"self_{name}": value for name, value in vars(self.trainer).items() if isinstance(value, nn.Module)}
        return nn.ModuleDict({"model": self.model, **others})

    def _weights(self) -> dict[str, Tensor]:
        named = self.modules.state_dict() | {f"parameter {i} of the optimizer": p for i, p in enumerate(self._loose)}
        return {name: value for name, value in named.items() if isinstance(value, Tensor) and value.is_floating_point()}


def is_stateful(value: Any) -> bool:
    """Whether an attribute of the Trainer is saved with the run."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_finite(tensor: Tensor, allow_infinite: bool) -> bool:
    # A sum is finite only if every term is, and takes far less time than a test of each.
    if tensor.sum().isfinite():
        return True
    return not tensor.isnan().any() if allow_infinite else bool(tensor.isfinite().all())


def _plain(name: str) -> str:
    """A key without the prefix that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def _check_layers(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refused(f"{name} is lazy and has no shape yet. Call the model on a sample in build_model.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refused(f"{name} has sparse gradients, which Lockstep cannot sum. Use sparse=False.")
        if isinstance(module, nn.SyncBatchNorm):
            raise Refused(
                f"{name} is a SyncBatchNorm, whose result depends on the number of workers. "
                "Use BatchNorm, and set micro_batch to the rows that it should see."
            )
