"""What users say about one output of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import ConfigDict

from lockstep.datasets.errors import Refused
from lockstep.trainers import dotted


@dataclass(frozen=True)
class Target:
    """How one output is trained and measured. docs/ready-made.md describes each setting."""

    loss: Any = None
    weight: float = 1.0
    metrics: Any = None
    mask: str | int | None = None
    class_weights: Sequence[float] | None = None
    label_smoothing: float = 0.0
    threshold: float = 0.5
    class_axis: int | None = None

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")


def resolved(given: Any) -> Any:
    """A function or an object that is named by a dotted path."""
    if dotted.is_spec(given):
        return dotted.build(given)
    found = dotted.find(given) if isinstance(given, str) and "." in given else given
    return found() if isinstance(found, type) else found


def metrics_by_name(given: Any) -> dict[str, Any]:
    """From one metric, a list of them, or a dict."""
    given = [given] if isinstance(given, str) or callable(given) or dotted.is_spec(given) else given
    named = given if isinstance(given, Mapping) else {_name_of(metric): metric for metric in map(resolved, given)}
    if len(named) < len(given):
        raise Refused(f"Two of the metrics {list(named)} have one name. Give them as a dict by name.")
    return {name: resolved(metric) for name, metric in named.items()}


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    name = getattr(metric, "__name__", type(metric).__name__).lower()
    return name.removeprefix("binary").removeprefix("multiclass").removeprefix("multilabel")
