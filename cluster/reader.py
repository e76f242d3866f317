"""Reads data sets through Ray Data into the object store, where the workers of a node share one copy."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from lockstep.datasets.columns import Block, count_rows
from lockstep.datasets.errors import Refused
from lockstep.datasets.source import Piece, Source

BlockRefs = dict[str, list[ray.ObjectRef]]


def read(sources: Mapping[str, Source], stop_requested: Callable[[], bool]) -> BlockRefs | None:
    """References to the blocks of every data set, in order, unless a stop is requested meanwhile."""
    parts = {name: source.parts() for name, source in sources.items()}
    pieces = [piece for part in parts.values() if isinstance(part, list) for piece in part]
    # One execution for all the sets, since starting one costs more than reading a small set.
    blocks = _read_pieces(pieces)
    refs: BlockRefs = {}
    for name, part in parts.items():
        refs[name] = [ray.put(part)] if isinstance(part, dict) else []
        missing = 0 if isinstance(part, dict) else sources[name].rows
        while missing > 0:
            if stop_requested():
                return None
            ref, rows = next(blocks)
            refs[name].append(ref)
            missing -= rows
    for _ in blocks:  # Lets the execution end.
        pass
    return refs


def fetch(refs: BlockRefs) -> dict[str, list[Block]]:
    """On a worker: the blocks, as views of the object store."""
    return {name: [block for stored in ray.get(own) for block in _blocks(stored)] for name, own in refs.items()}


class _Pieces(ray.data.Datasource):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def estimate_inmemory_data_size(self) -> int:
        return sum(piece.size for piece in self._pieces)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        return [
            ray.data.ReadTask(partial(_read_tables, piece), BlockMetadata(piece.rows, piece.size, None, None))
            for piece in self._pieces
        ]


def _read_pieces(pieces: list[Piece]) -> Iterator[tuple[ray.ObjectRef, int]]:
    if not pieces:
        return
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    dataset = ray.data.read_datasource(
        _Pieces(pieces),
        override_num_blocks=len(pieces),
        # The workers may hold every CPU, so the readers take none, and are limited by number instead.
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=min(len(pieces), max(1, int(ray.cluster_resources().get("CPU", 1))))),
        label_selector=here if any(piece.local for piece in pieces) else None,
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.target_max_block_size = None  # The pieces are already cut into blocks.
    dataset.context.enable_progress_bars = False
    try:
        for bundle in dataset.iter_internal_ref_bundles():
            for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
                yield ref, metadata.num_rows or 0
    except Refused as error:
        raise getattr(error, "cause", error) from None


def _read_tables(piece: Piece) -> Iterator[pa.Table]:
    return map(_to_table, piece.read())


def _to_table(block: Block) -> pa.Table:
    """Tensors travel as raw bytes, so that every dtype comes back without a copy."""
    fields, arrays = [], []
    for name, column in block.items():
        layout = None
        if isinstance(column, np.ndarray):
            layout = {"numpy": json.dumps([column.dtype.str, column.shape[1:]])}
            kind = pa.binary(column[0].nbytes)
            column = pa.Array.from_buffers(kind, count_rows(block), [None, pa.py_buffer(column)])
        fields.append(pa.field(name, column.type, metadata=layout))
        arrays.append(column)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _blocks(stored: Block | pa.Table) -> list[Block]:
    # Ray Data joins a task's tables into one, with a chunk for each. Combining the chunks would copy them.
    return [stored] if isinstance(stored, dict) else list(map(_from_batch, stored.to_batches()))


def _from_batch(batch: pa.RecordBatch) -> Block:
    block: Block = {}
    for field, array in zip(batch.schema, batch.columns, strict=True):
        block[field.name] = array
        if field.metadata:
            dtype, shape = json.loads(field.metadata[b"numpy"])
            start = array.offset * field.type.byte_width
            block[field.name] = np.ndarray((len(array), *shape), dtype, array.buffers()[1], start)
    return block
