"""What the user's functions and classes declare. Their annotations may name what only a type checker imports."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def annotations(owner: Any) -> dict[str, Any]:
    """Of a function, or in the body of a class."""
    return get_annotations(owner, format=Format.FORWARDREF)


def settle(owner: Any) -> None:
    """Evaluate its annotations for good. Those that cannot be become text."""
    try:
        get_annotations(owner)
    except NameError:
        texts, kinds = get_annotations(owner, format=Format.STRING), annotations(owner)
        owner.__annotations__ = {n: texts[n] if "ForwardRef(" in repr(kind) else kind for n, kind in kinds.items()}
