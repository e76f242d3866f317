"""Finds a loss that compares each row's output with every row's target, as [n, 1] against [n] does."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from lockstep.datasets.errors import Refused
from lockstep.trainers.means import Mean, terms_of

# torch's own losses only warn. Shapes that differ by more than an axis of size 1 may be meant.
_TORCHS_WARNING = r"Using a target size \S*\[(?!1\b)(\d+)(, 1)?((?:, \d+)*)(, 1)?\].*\[\1(, 1)?\3(, 1)?\]"
_WAY_OUT = "Give both one shape, as with output.reshape(target.shape)."


@contextmanager
def refused() -> Iterator[None]:
    """Within this, torch's losses do not broadcast so."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _TORCHS_WARNING, UserWarning)
        yield


def refuse(warning: UserWarning) -> None:
    """Explain the warning that `refused` made an error of, if this is it."""
    if str(warning).startswith("Using a target size"):
        found = str(warning).partition(". This")[0]
        raise Refused(f"{found}, the loss would compare each row with every row's target. {_WAY_OUT}") from warning


def doubt(outputs: Any, batch: Any) -> str | None:
    """What to tell the user if the loss has such a subtraction. It may be meant, as in a loss over pairs."""
    rows = next((len(leaf) for leaf in pytree.tree_leaves(_plain(batch)) if getattr(leaf, "ndim", 0)), 0)
    terms = terms_of(outputs.get("loss")) if isinstance(outputs, Mapping) and rows > 1 else ()
    losses = [term.total if isinstance(term, Mean) else term for term in terms]
    waiting: list[Any] = [loss.grad_fn for loss in losses if isinstance(loss, Tensor) and loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        sources = [(source, number) for source, number in node.next_functions if source]
        is_square = node.name() == "SubBackward0" and _shape(node, 0) == [rows, rows]
        if is_square and len(sources) == 1 and (shape := _shape(*sources[0])) in ([rows], [rows, 1]):
            return (
                f"Warning: a subtraction in the loss broadcasts an output of shape {shape} to {[rows, rows]}, so it "
                f"compares each row with every row's target. {_WAY_OUT}"
            )
        fresh = {source for source, _ in sources} - seen
        seen |= fresh
        waiting += fresh
    return None


def _plain(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def _shape(node: Any, number: int) -> list[int] | None:
    """Of one result of the node's forward operation."""
    known = getattr(node, "_input_metadata", ())
    return list(known[number].shape) if number < len(known) and not known[number].is_nested_tensor else None
