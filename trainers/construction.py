"""Remembers how a Trainer with an `__init__` of its own was made, so that a sweep can make it with other fields."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.trainers import declarations


@dataclass(frozen=True, eq=False)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: dict[str, Any]
    """As the call left them."""

    def __reduce__(self) -> Any:
        return type(None), ()  # Workers have no use for it.


def remembering(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def remembered(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        vars(self)["_made_by"] = _Call(args, kwargs, dict(vars(self)))

    return remembered


def remade[T](given: T, fields: Mapping[str, Any]) -> T:
    """A new one, as if the caller had given these fields too. What the caller assigned afterwards stays."""
    cls, call = type(given), vars(given).get("_made_by")
    own = {n: v for n, v in vars(given).items() if not isinstance(getattr(cls, n, None), functools.cached_property)}
    if not call:
        made = copy.copy(given)
        vars(made).clear()
        vars(made).update(own, **fields)
        return made
    signature = declarations.signature(cls.__init__)
    names = list(signature.parameters)[1 : len(call.args) + 1]
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    args, kwargs = list(call.args), dict(call.kwargs)
    later: dict[str, Any] = {}
    for name, value in fields.items():
        if name in names:
            args[names.index(name)] = value
        else:
            (kwargs if takes_any or name in signature.parameters else later)[name] = value
    made = cls(*args, **kwargs)
    assigned = {n: v for n, v in own.items() if v is not call.attributes.get(n, call) and n not in fields}
    vars(made).update(assigned | later, _made_by=call)
    return made
