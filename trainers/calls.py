"""How a Trainer calls its model, found by watching it, and a form of that call that exporters accept."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep.datasets.errors import Refused
from lockstep.trainers import declarations


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _Seen(BaseException):
    pass


def watch(model: nn.Module, run: Callable[[], Any]) -> Call:
    """The first call of the model that `run` makes."""

    def hook(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        if module is model:
            raise _Seen(Call(arguments, keywords))

    try:
        # A hook on all modules, since scripted ones take none of their own.
        with nn.modules.module.register_module_forward_hook(hook, with_kwargs=True):
            run()
    except _Seen as seen:
        call: Call = seen.args[0]
        return call
    raise Refused(
        "The Trainer never calls model(...), so its inputs are unknown. The file holds the model's forward alone: put "
        "there what is to be served and call it from predict_step, or give its inputs as example=(tensor, ...)."
    )


class Signature:
    """A model as a function of tensors alone. It is wrapped only if it is not one already."""

    def __init__(self, model: nn.Module, calls: Sequence[Call]) -> None:
        bound = [_bound(model, call) for call in calls]
        call, parameters = bound[0]
        leaves = pytree.tree_flatten_with_path(call._asdict())[0]
        self.names = [_name(path, parameters) for path, leaf in leaves if isinstance(leaf, Tensor)]
        self.inputs = [
            tuple(leaf.clone() for leaf in pytree.tree_leaves(c._asdict()) if isinstance(leaf, Tensor))
            for c, _ in bound
        ]
        """Those of each call."""
        if not self.names or any(len(inputs) != len(self.names) for inputs in self.inputs):
            raise Refused("The model must be called with tensors, and as many for every batch, to be exported.")
        for (path, leaf), *others in zip(leaves, *(pytree.tree_leaves(c._asdict()) for c, _ in bound), strict=False):
            if not isinstance(leaf, Tensor) and any(other is not leaf and other != leaf for other in others):
                raise Refused(
                    f"The model's argument {_name(path, parameters)!r} changes from batch to batch, "
                    "and a file would fix it. Pass it as a tensor."
                )
        output = model(*call.arguments, **call.keywords)
        entries = list(output.values()) if type(output) is dict else output if type(output) is tuple else [output]
        self.model, self._call = model, call
        self._is_plain = not call.keywords and all(isinstance(value, Tensor) for value in (*call.arguments, *entries))
        self.module = self.flat(model)
        self.outputs = list(named_tensors(output))
        if not self.outputs:
            raise Refused(
                f"The model returns a {type(output).__name__} with no tensor in it, which cannot be exported."
            )

    def flat(self, model: Any) -> Any:
        """The model, or one like it, as such a function."""
        return model if self._is_plain else _Flat(model, self._call)

    def varying_axes(self, padded: bool) -> list[dict[int, Any]]:
        """Of each input: those that differ between the calls must be free, and in padded data any other may be."""
        free, may_be = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
        return [
            {
                axis: free
                if len({tensor.shape[axis] for tensor in same}) > 1 and axis == _first_varying(same)
                else may_be
                for axis in range(same[0].ndim)
                if padded or len({tensor.shape[axis] for tensor in same}) > 1
            }
            for same in zip(*self.inputs, strict=True)
        ]


def named_tensors(output: Any, name: str = "output") -> dict[str, Tensor]:
    """The tensors in a model's output. Anything else, such as a cache, is left out."""
    if isinstance(output, Tensor):
        return {name: output}
    if isinstance(output, Mapping):
        parts = [
            named_tensors(value, str(key) if name == "output" else f"{name}_{key}") for key, value in output.items()
        ]
    else:
        parts = (
            [named_tensors(v, f"{name}_{i}") for i, v in enumerate(output)] if isinstance(output, list | tuple) else []
        )
    return {key: tensor for part in parts for key, tensor in part.items()}


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.training = model, False
        leaves, self._layout = pytree.tree_flatten(call._asdict())
        self._constants = [(isinstance(leaf, Tensor), None if isinstance(leaf, Tensor) else leaf) for leaf in leaves]

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        call = pytree.tree_unflatten(
            [next(given) if is_tensor else leaf for is_tensor, leaf in self._constants], self._layout
        )
        outputs = tuple(named_tensors(self.model(*call["arguments"], **call["keywords"])).values())
        return outputs[0] if len(outputs) == 1 else outputs


def _bound(model: nn.Module, call: Call) -> tuple[Call, list[str]]:
    """With as many arguments as possible by position, and the names of the model's parameters."""
    arguments, keywords = pytree.tree_map(_as_dict, (call.arguments, call.keywords), is_leaf=_is_odd_mapping)
    with suppress(TypeError, ValueError):  # A scripted model has no signature.
        signature = declarations.signature(model.forward)
        bound = signature.bind(*arguments, **keywords)
        named = [
            p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        return Call(bound.args, bound.kwargs), named
    return Call(arguments, keywords), []


def _is_odd_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and type(value) is not dict


def _as_dict(value: Any) -> Any:
    return dict(value) if _is_odd_mapping(value) else value


def _name(path: Sequence[Any], parameters: list[str]) -> str:
    kind, first, *rest = (key.key if hasattr(key, "key") else key.idx for key in path)
    if kind == "arguments":
        first = parameters[first] if first < len(parameters) else f"input_{first}"
    return "_".join(map(str, (first, *rest)))


def _first_varying(same: Sequence[Tensor]) -> int:
    return next(axis for axis in range(same[0].ndim) if len({tensor.shape[axis] for tensor in same}) > 1)
