"""The Trainer for learning a class from a few examples."""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field as Limits
from pydantic import PositiveInt
from torch import Tensor

from lockstep.datasets import episodes
from lockstep.datasets.data import Data
from lockstep.trainers.kinds import columns
from lockstep.trainers.kinds.columns import Column
from lockstep.trainers.pools import Collect
from lockstep.trainers.trainer import Trainer


class FewShot(Trainer):
    """Draws episodes from labelled data sets, each with classes of its own. By default a prototypical network."""

    ways: Annotated[int, Limits(ge=2), "classes in an episode"] = 3
    shots: Annotated[PositiveInt, "labelled examples of each class"] = 5
    queries: Annotated[PositiveInt, "rows of each class to classify"] = 5
    episodes: Annotated[PositiveInt, "episodes in an epoch"] = 1000
    eval_episodes: Annotated[PositiveInt, "episodes in an evaluation"] = 600
    inputs: Annotated[Column | None, "the column that the model takes"] = None
    targets: Annotated[Column | None, "the column of classes"] = None
    batch_size = 4

    _shares_classes = False

    def classify(self, model: Any, support: Tensor, support_labels: Tensor, query: Tensor) -> Tensor:
        """Logits as episodes by queries by ways: minus the squared distance to the mean embedding of each class."""
        both = torch.cat([support, query], 1)
        embedded = _embedded(model, both.flatten(0, 1)).unflatten(0, both.shape[:2])
        known, asked = embedded.split([support.shape[1], query.shape[1]], 1)
        prototypes = F.one_hot(support_labels, self.ways).to(known.dtype).mT @ known / self.shots
        return -(asked[:, :, None] - prototypes[:, None]).square().sum(-1)

    def step(self, model: Any, batch: Any) -> dict[str, Any]:
        logits, labels = (
            self.classify(model, batch["support"], batch["support_labels"], batch["query"]),
            batch["query_labels"],
        )
        right = logits.argmax(-1) == labels
        entries = {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "accuracy": right}
        return entries if torch.is_grad_enabled() else {**entries, "episode_accuracy": Collect(right.double().mean(1))}

    def summarize(self, split: str, results: dict[str, Any]) -> dict[str, Any]:
        """`accuracy_ci` is half the width of the 95% confidence interval, over the episodes."""
        each = results.get("episode_accuracy", ())
        return {"accuracy_ci": 1.96 * each.std() / math.sqrt(len(each)) if len(each) > 1 else math.nan}

    def predict_step(self, model: Any, batch: Any) -> dict[str, Any]:
        """The embedding of each row."""
        named = columns.by_name(batch)
        known = columns.contents(named)
        labels = [name for name in known if name == self.targets or str(name).lower() in columns.TARGETS or name == 1]
        return {"embedding": _embedded(model, named[self._input(known, labels)])}

    def _arrange(self, split: str, data: Data) -> Data:
        known = columns.contents(columns.by_name(episodes.first_row(data)))
        label = (
            columns.default_target(known) if self.targets is None else columns.spelled(self.targets, known, "targets")
        )
        task = episodes.Task(self.ways, self.shots, self.queries, self._input(known, [label]), label)
        return episodes.episodes(split, data, task, self.episodes if split == "train" else self.eval_episodes)

    def _input(self, known: dict[Column, str], taken: list[Column]) -> Column:
        return (
            columns.default_inputs(known, taken)[0]
            if self.inputs is None
            else columns.spelled(self.inputs, known, "inputs")
        )


def _embedded(model: Any, inputs: Tensor) -> Tensor:
    embeddings: Tensor = model(columns.as_input(inputs, columns.model_dtype(model)))
    return embeddings.flatten(1)
