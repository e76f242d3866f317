"""torch's fused optimizer kernels, which take a third off a small model's step."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer


def fuse(optimizer: Optimizer, device: torch.device) -> bool:
    """Switch to the fused kernels, unless the user chose an implementation. Says whether they are in use."""
    groups = optimizer.param_groups
    dtypes = (torch.float32, torch.float64) + ((torch.bfloat16, torch.float16) if device.type == "cuda" else ())
    if (
        type(optimizer) not in (Adam, AdamW, SGD)
        or any(g["fused"] is False or g["foreach"] is not None or g["differentiable"] for g in groups)
        or any(g.get("dampening") for g in groups)
        or any(p.dtype not in dtypes or p.device != device for g in groups for p in g["params"])
    ):
        return False
    for group in groups:
        group["fused"] = True
        # Fused SGD would otherwise leave these uninitialised when it skips the first update.
        for parameter in group["params"] if group.get("momentum") else ():
            if parameter.requires_grad:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
    return True


class Shortcut:
    """`optimizer.step()`. For fused Adam it calls the kernel directly, since in a small model the
    sorting of tensors that torch repeats at every step takes as long as the kernel does."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._calls: list[tuple[dict[str, Any], list[Tensor], list[list[Tensor]]]] | None = None

    def __call__(self, skip: Tensor | None) -> None:
        """A fused optimizer leaves everything as it is where `skip` holds 1."""
        gradients = [[parameter.grad for parameter in parameters] for _, parameters, _ in self._calls or ()]
        if not self._calls or any(gradient is None for some in gradients for gradient in some):
            if skip is not None:
                self._optimizer.found_inf = skip  # type: ignore[attr-defined]
            self._optimizer.step()
            if self._calls is None:
                self._calls = self._sort()
            return
        for (group, parameters, (averages, squares, steps)), own in zip(self._calls, gradients, strict=True):
            kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            torch._foreach_add_(steps, 1)
            kernel(
                *(parameters, own, averages, squares, [], steps),
                lr=group["lr"],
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

    def _sort(self) -> list[tuple[dict[str, Any], list[Tensor], list[list[Tensor]]]]:
        """The kernel's arguments, now that a step has made the state. None where the shortcut does not apply."""
        optimizer = self._optimizer
        hooks = (
            optimizer._optimizer_step_pre_hooks,
            optimizer._optimizer_step_post_hooks,
            torch_optimizer._global_optimizer_pre_hooks,
            torch_optimizer._global_optimizer_post_hooks,
        )
        if type(optimizer) not in (Adam, AdamW) or any(hooks):
            return []
        calls = []
        for group in optimizer.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
            if (
                not group["fused"]
                or group["amsgrad"]
                or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
                or len({parameter.dtype for parameter in parameters}) > 1
                or not all(optimizer.state.get(parameter) for parameter in parameters)
            ):
                return []
            state = [[optimizer.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")]
            calls += [(group, parameters, state)] * bool(parameters)
        return calls
