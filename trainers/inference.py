"""The tasks that use a checkpoint on the workers: evaluating and predicting."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lockstep.datasets.batches import to_device
from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import Feed, MicroBatch
from lockstep.datasets.generators import CPU, seed_all
from lockstep.datasets.order import cut
from lockstep.datasets.rows import copied
from lockstep.datasets.seeds import derive
from lockstep.datasets.tables import plain_array
from lockstep.trainers.evaluator import Evaluator
from lockstep.trainers.events import Predicted
from lockstep.trainers.network import Network
from lockstep.trainers.options import Options
from lockstep.trainers.pools import joined
from lockstep.trainers.tasks import Rank
from lockstep.trainers.trainer import Progress, pass_rows

PART_BYTES, PART_ROWS = 16 << 20, 1 << 17


@dataclass(frozen=True)
class _Inference:
    state: dict[str, Any]
    progress: Progress
    options: Options

    @contextmanager
    def ready(self, rank: Rank) -> Iterator[tuple[Network, dict[str, Feed]]]:
        with rank.working(self.progress, self.options) as feeds:
            network = Network.trained(rank.trainer, rank.group, self.state, self.options.shard)
            rank.trainer._sealed = True
            with network.evaluating():
                yield network, feeds


class Evaluation(_Inference):
    def run(self, rank: Rank) -> dict[str, dict[str, float]]:
        """The metrics of each set."""
        with self.ready(rank) as (network, feeds):
            verdict = Evaluator(network, feeds, rank.group, lambda: False).run(None)
        if verdict.failure:
            raise verdict.failure
        return verdict.splits


class Prediction(_Inference):
    def run(self, rank: Rank) -> bool:
        """Send this rank's predictions in parts, with one at most waiting to be written."""
        [(name, split)], trainer = rank.splits.items(), rank.trainer
        with (
            self.ready(rank) as (network, feeds),
            closing(feeds[name].once()) as own,
            closing(network.evenly(own)) as micro_batches,
        ):
            while part := _next_part(network, micro_batches, rank.group.device):
                number, table = part
                [first] = cut(split.source.rows, pass_rows(trainer), range(number, number + 1))
                rank.link.wait_until_saved()
                rank.link.send(Predicted(rank.group.rank, first.start, table))
        rank.link.wait_until_saved()
        return True


def _next_part(
    network: Network, micro_batches: Iterator[MicroBatch], device: torch.device
) -> tuple[int, pa.Table] | None:
    """The number of its first micro-batch, and its rows."""
    columns: dict[str, list[Any]] = {}
    first, rows, size = 0, 0, 0
    for micro_batch in micro_batches:
        seed_all(derive(network.trainer.seed, "predict", micro_batch.number), device)
        outputs = network.call("predict_step", micro_batch.columns)
        network.put_buffers_back()
        if not micro_batch.rows:
            continue
        outputs = _checked(outputs, micro_batch.rows)
        if not columns:
            first, columns = micro_batch.number, {name: [] for name in outputs}
        if outputs.keys() != columns.keys():
            raise Refused(
                f"predict_step returned the columns {list(columns)}, and then {list(outputs)}. Keep them the same."
            )
        for name, values in outputs.items():
            columns[name].append(values)
            size += _bytes(values)
        rows += micro_batch.rows
        if size > PART_BYTES or rows >= PART_ROWS:
            break
    return (first, pa.table({name: _column(name, parts) for name, parts in columns.items()})) if columns else None


def _checked(outputs: Any, rows: int) -> dict[str, Any]:
    """A copy on the CPU, since a view would keep all that it is a view of."""
    if not isinstance(outputs, Mapping) or not outputs or not all(isinstance(name, str) for name in outputs):
        raise Refused(
            f'predict_step returned a {type(outputs).__name__}. Return columns by name, like {{"score": scores}}.'
        )
    columns: dict[str, Any] = {}
    for name, values in outputs.items():
        if (
            not isinstance(values, Tensor | np.ndarray | list | tuple)
            or not getattr(values, "ndim", 1)
            or len(values) != rows
        ):
            found = f"shape {list(values.shape)}" if hasattr(values, "shape") else f"a {type(values).__name__}"
            found += f" of {len(values)}" if isinstance(values, list | tuple) else ""
            raise Refused(f"predict_step returned {found} under {name!r}. It needs an entry for each of {rows} rows.")
        if isinstance(values, Tensor):
            columns[name] = values.to(CPU, copy=True)
        else:
            columns[name] = values if all(type(v) is str for v in values) else copied(to_device(values, CPU))
    return columns


def _bytes(values: Any) -> int:
    if isinstance(values, list | tuple | dict):
        return sum(map(_bytes, values.values() if isinstance(values, dict) else values))
    return 8 + (len(values) if isinstance(values, str | bytes) else getattr(values, "nbytes", 0))


def _column(name: str, parts: list[Any]) -> pa.Array:
    try:
        return plain_array(joined(parts))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise Refused(f"The column {name!r} from predict_step cannot be stored in Parquet: {error}") from None
