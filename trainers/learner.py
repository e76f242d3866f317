"""What a Trainer builds on a worker: the model, the optimizer, and all else that a checkpoint holds."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor, nn

from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers import codec
from lockstep.trainers.attributes import placed_like, stateful
from lockstep.trainers.group import Group
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.updater import Updater


class Learner:
    """Built alike on every rank."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self.trainer = trainer
        self._device = group.device
        self.model = trainer.build_model()
        if not isinstance(self.model, nn.Module):
            raise Refused(f"build_model returned a {type(self.model).__name__}, not a torch.nn.Module.")
        if not self.model.training:  # As from_pretrained leaves it. A part put in evaluation mode stays so.
            self.model.train()
        _check_layers(self._all_modules().to(group.device))
        self.updater = Updater(trainer, self.model, group.device)
        self.modules = self._all_modules().to(group.device)
        """The model, and any other module on the Trainer."""
        saved_anyway = (self.model, self.updater.optimizer, self.updater.schedule)
        self._stateful = {
            path: value for path, value in stateful(vars(trainer)).items() if all(value is not x for x in saved_anyway)
        }
        for module in self.modules.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if 0 in buffer.stride():  # An expanded tensor cannot be written to.
                    setattr(module, name, buffer.contiguous())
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
        weights = self._weights()
        self._shapes = {name: tensor.shape for name, tensor in weights.items()}
        # Masks and running extremes are not finite by design. A NaN among the parameters never is.
        self._exempt = {
            name
            for name, tensor in weights.items()
            if not _is_finite(tensor) and not (isinstance(tensor, nn.Parameter) and tensor.isnan().any())
        }
        codec.check(self._state())

    def set_step(self, step: int) -> None:
        """Move `trainer.progress`."""
        vars(self.trainer)["_progress"] = dataclasses.replace(self.trainer.progress, step=step)

    def check_shapes(self) -> None:
        """Refuse a model that a fresh one could not be loaded from, and that workers could not keep alike."""
        for name, tensor in self._weights().items():
            if tensor.shape != self._shapes.get(name):
                raise Refused(
                    f"{name} appeared or changed its shape during training. Call the model on a sample in "
                    "build_model so that it has its shape from the start or, for a cache, set persistent=False."
                ) from None

    def snapshot(self) -> dict[str, np.ndarray]:
        """The files of a checkpoint: a copy of the whole state, which training can no longer change."""
        self.check_shapes()
        for name, tensor in self._weights().items():
            is_parameter = isinstance(tensor, nn.Parameter)
            if (is_parameter and tensor.isnan().any()) if name in self._exempt else not _is_finite(tensor):
                raise RunFailed(
                    f"{name} is no longer finite at step {self.trainer.progress.step}, so nothing was saved. "
                    "Lower lr, or set clip."
                )
        return codec.pack(self._state())

    def restore(self, state: dict[str, Any], total_steps: int) -> None:
        """Continue from a checkpoint that was written by a run of `total_steps` steps."""
        if self._stateful.keys() != state["trainer"].keys():
            raise Refused(
                f"The checkpoint holds state for {sorted(state['trainer'])} of the Trainer, which now has "
                f"{sorted(self._stateful)}. Undo that change, or use another dir."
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
        for name, value in self._stateful.items():
            value.load_state_dict(placed_like(state["trainer"][name], value.state_dict(), self._device))

    def _state(self) -> dict[str, Any]:
        return {
            "model": {_plain(name): value for name, value in self.model.state_dict().items()},
            "loose_parameters": self._loose,
            "updater": self.updater.state_dict(),
            "trainer": {name: value.state_dict() for name, value in self._stateful.items()},
        }

    def _all_modules(self) -> nn.Module:
        others = {path: value for path, value in stateful(vars(self.trainer)).items() if isinstance(value, nn.Module)}
        return nn.ModuleDict({"model": self.model, **{f"self:{p.replace('.', '_')}": m for p, m in others.items()}})

    def _weights(self) -> dict[str, Tensor]:
        loose = {f"parameter {i} of the optimizer": parameter for i, parameter in enumerate(self._loose)}
        named = self.modules.state_dict(keep_vars=True) | loose
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _is_finite(tensor: Tensor) -> bool:
    # A sum is finite only if every term is, and takes far less time than a test of each.
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _plain(name: str) -> str:
    """A key without the prefix that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def _check_layers(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refused(f"{name} is lazy and has no shape yet. Call the model on a sample in build_model.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refused(f"{name} has sparse gradients, which Lockstep cannot sum. Use sparse=False.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise Refused(
                f"{name} has max_norm, which rescales other rows on each worker. Rescale them in after_update."
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise Refused(
                f"{name} is a SyncBatchNorm, whose result depends on the number of workers. "
                "Use BatchNorm, and set micro_batch to the rows that it should see."
            )
