"""torch's fused optimizer kernels, and a short way to call Adam's."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer

from lockstep.trainers.pieces import is_spread

_MOMENTS = itemgetter("exp_avg", "exp_avg_sq", "step")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
"""On a CPU, a number would be made into a tensor for each count of steps."""


def fuse(optimizer: Optimizer, device: torch.device) -> bool:
    """Switch to the fused kernels, unless the user chose an implementation. Says whether they are in use."""
    groups = optimizer.param_groups
    spread = {is_spread(parameter) for group in groups for parameter in group["params"]}
    if len(spread) > 1:  # One kernel cannot take both sharded and whole tensors.
        for group in groups:
            group.update({name: False for name in ("fused", "foreach") if name in group})
    dtypes = (torch.float32, torch.float64) + ((torch.bfloat16, torch.float16) if device.type == "cuda" else ())
    if (
        type(optimizer) not in ((Adam, AdamW) if any(spread) else (Adam, AdamW, SGD))
        or any(g["fused"] is False or g["foreach"] is not None or g["differentiable"] for g in groups)
        or any(g.get("dampening") for g in groups)
        or any(p.dtype not in dtypes or p.device != device or not _is_dense(p) for g in groups for p in g["params"])
    ):
        return False
    for group in groups:
        group["fused"] = True
        # Fused SGD would otherwise leave these uninitialised when it skips the first update.
        for parameter in group["params"] if group.get("momentum") else ():
            if parameter.requires_grad:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
    return True


def _is_dense(tensor: Tensor) -> bool:
    """The kernels walk straight through memory, and so would corrupt a slice of a larger tensor."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


class Shortcut:
    """`optimizer.step()`. For fused Adam it calls the kernel directly, since in a small model the
    sorting of tensors that torch repeats at every step takes as long as the kernel does."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._applies: bool | None = None

    def __call__(self, skip: Tensor | None, rates: Sequence[Tensor] | None = None) -> None:
        """A fused optimizer leaves everything as it is where `skip` holds 1. `rates` replace those of its groups."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        calls = self._calls() if self._applies else None
        if calls is None:
            if skip is not None or hasattr(optimizer, "found_inf"):
                optimizer.found_inf = skip  # type: ignore[attr-defined]
            own = [(group, group["lr"]) for group in groups] if rates else []
            for group, rate in zip(groups, rates or (), strict=False):
                group["lr"] = rate
            optimizer.step()
            for group, rate in own:
                group["lr"] = rate
            if self._applies is None:
                self._applies = _is_plain_fused_adam(optimizer)
            return
        for number, (parameters, averages, squares, steps) in calls.items():
            group = groups[number]
            kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
            kernel(
                *(parameters, [parameter.grad for parameter in parameters], averages, squares, [], steps),
                lr=rates[number] if rates else group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
                found_inf=skip,
            )
            if skip is not None:
                torch._foreach_sub_(steps, [skip] * len(steps))

    def _calls(self) -> dict[int, tuple[list[Tensor], ...]] | None:
        """For each group, the parameters that have gradients and their state. None if torch has yet to make some."""
        calls, known = {}, self._optimizer.state
        for number, group in enumerate(self._optimizer.param_groups):
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            states: list[Any] = list(map(known.get, used))
            if not all(states):
                return None
            if used:
                calls[number] = (used, *map(list, zip(*map(_MOMENTS, states), strict=True)))
        return calls


def has_hooks(optimizer: Optimizer) -> bool:
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    )
    return any(hooks)


def _is_plain_fused_adam(optimizer: Optimizer) -> bool:
    return (
        type(optimizer) in (Adam, AdamW)
        and not has_hooks(optimizer)
        and all(
            group["fused"]
            and not group["amsgrad"]
            and not any(map(is_spread, group["params"]))
            and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
            and len({parameter.dtype for parameter in group["params"]}) == 1
            for group in optimizer.param_groups
        )
    )
