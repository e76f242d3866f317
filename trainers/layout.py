"""Channels-last images for convolutions in half precision, which is what a GPU's tensor cores read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep.datasets.feed import Share
from lockstep.trainers import habits
from lockstep.trainers.learner import Learner
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.stepper import Outcome, Stepper


def helps(learner: Learner) -> bool:
    """Group and instance norms have kernels only for the usual layout, and would turn each image back."""
    layers = list(learner.modules.modules())
    return (
        learner.trainer.precision in ("bf16", "fp16")
        and not learner.parameters[0].is_cpu
        and not learner.shards
        and any(isinstance(layer, nn.Conv2d) for layer in layers)
        and not any(isinstance(layer, nn.GroupNorm | nn.InstanceNorm2d) for layer in layers)
    )


class ChannelsLast(Stepper):
    """It turns the inputs in training, and no weights. If `step` could tell, as `view` can, it turns nothing."""

    _has_chosen = False

    def train(self, step: int, share: Share, wishes: Wishes, outputs: dict[str, Any] | None = None) -> Outcome:
        if not self._has_chosen:
            self._has_chosen = True
            self._choose(partial(self.rehearse, step, share))
        return super().train(step, share, wishes, outputs)

    def _choose(self, rehearse: Callable[[], None]) -> None:
        learner = self._learner
        seen = habits.observe(learner, rehearse)
        if seen.why_python or seen.reads_epoch or seen.draws_on_images:  # One rehearsal does not speak for all steps.
            return
        convolutions = [layer for layer in learner.modules.modules() if isinstance(layer, nn.Conv2d)]
        hooks = [layer.register_forward_pre_hook(_turn) for layer in convolutions]
        try:
            with learner.rehearsing():
                rehearse()
        except RuntimeError:
            for hook in hooks:
                hook.remove()


def _turn(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not inputs or inputs[0].ndim != 4 or not torch.is_grad_enabled():
        return None
    return inputs[0].to(memory_format=torch.channels_last), *inputs[1:]
