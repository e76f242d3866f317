"""torchmetrics' metrics of segmentation, which need whole pictures where the others take single items."""

import copy
from typing import Any


def takes_maps(metric: Any) -> bool:
    """Whether it is one of them, like `DiceScore` or `MeanIoU`."""
    return hasattr(metric, "compute") and hasattr(metric, "input_format")


def for_one_hot(metric: Any) -> Any:
    """A copy that takes a map for each class, which is the one form in which a pixel can belong to none."""
    metric = copy.deepcopy(metric)
    metric.input_format = "one-hot"
    return metric
