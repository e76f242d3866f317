"""Rows written to the cache as Arrow files, from which any row can be read alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import fs

from lockstep.datasets import arrow, cache, columns
from lockstep.datasets.columns import Block, Kind, Kinds
from lockstep.datasets.errors import Refused
from lockstep.datasets.locations import is_local
from lockstep.datasets.source import Source, by_part, checksum
from lockstep.datasets.threads import in_threads

Manifest = dict[str, Any]

_REMOTE_BATCH_BYTES = 512 << 10
_FILES_AT_ONCE = 16


class Spool(Source):
    """On a disk the files are mapped. In an object store they are read by record batch."""

    def __init__(self, entry: cache.Entry, manifest: Manifest) -> None:
        self._entry, self._manifest = entry, manifest
        self.facts: dict[str, Any] = manifest["facts"]
        """What the writer learned on the way."""
        self.faults = _faults(self.facts)
        self._kinds = {
            name: Kind(kind, None if shape is None else tuple(shape))
            for name, (kind, shape) in manifest["kinds"].items()
        }
        self._learn(self._kinds)
        self._starts = np.cumsum([0, *(rows for rows, _, _ in manifest["parts"])])
        self.rows = int(self._starts[-1])
        self.row_bytes = self._row_bytes()
        self.local = is_local(entry.filesystem)
        if not self.local:
            parts = zip(self._starts, manifest["parts"], strict=False)
            self.edges = np.concatenate(
                [*(at + np.arange(0, rows, each) for at, (rows, _, each) in parts), [self.rows]]
            )

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        kinds = {name: self._kinds[name] for name in self.names}

        def read_part(part: tuple[int, np.ndarray]) -> list[Block]:
            try:
                return [
                    columns.conform(columns.pick(arrow.from_stored(batch.select(self.names)), wanted), kinds)
                    for batch, wanted in self._batches(*part)
                ]
            except (pa.ArrowException, OSError) as error:
                raise Refused(f"The cache's {self._path(part[0])} cannot be read: {error}. Delete it.") from None

        parts = by_part(self._starts, rows)
        return chain.from_iterable(
            map(read_part, parts) if self.local else in_threads(read_part, parts, _FILES_AT_ONCE)
        )

    def fingerprint(self) -> str:
        return checksum([(name, str(self._kinds.get(name)), self._manifest["sums"].get(name)) for name in self.names])

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select(names)
        selected.row_bytes = selected._row_bytes()
        return selected

    def is_whole(self) -> bool:
        found = self._entry.filesystem.get_file_info(fs.FileSelector(self._entry.path))
        sizes = {info.path: info.size for info in found}
        return all(sizes.get(self._path(i)) == size for i, (_, size, _) in enumerate(self._manifest["parts"]))

    def _batches(self, number: int, rows: np.ndarray) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Those of a file that hold the rows, each with their numbers in it."""
        if self.local:
            # The file has one batch. Reading it as the stream that follows the magic bytes needs no other thread.
            with pa.memory_map(self._path(number)) as mapped:
                mapped.seek(8)
                yield pa.ipc.open_stream(mapped).read_next_batch(), rows
        else:
            count, _, each = self._manifest["parts"][number]
            with self._entry.filesystem.open_input_file(self._path(number)) as stream:
                file = pa.ipc.open_file(stream)
                for batch, wanted in by_part(np.arange(0, count + each, each), rows):
                    yield file.get_batch(batch), wanted

    def _path(self, number: int) -> str:
        return f"{self._entry.path}/{self._manifest['prefix']}{number:06d}.arrow"

    def _row_bytes(self) -> int:
        return max(1, sum(self._manifest["bytes"].get(name, 0) for name in self.names) // max(1, self.rows))


def spooled(
    key: str | None, produce: Callable[[dict[str, Any]], Iterable[Block]], batch_rows: int | None = None
) -> Spool:
    """The rows cached under a key, or else those that `produce` gives. With no key they last as long as the result.

    `produce` may put JSON values into the dict that it is given. Under "faults" it names columns to leave out.
    """
    if key and (manifest := cache.recall(key)):
        with suppress(OSError):
            if (found := Spool(cache.Entry(manifest["entry"]), manifest)).is_whole():
                return found
    entry = new_entry()
    try:
        facts: dict[str, Any] = {}
        manifest = write(entry, "", produce(facts), facts, batch_rows)
    except BaseException:
        entry.remove()
        raise
    if key:
        entry.keep()
        cache.note(key, manifest)
    return Spool(entry, manifest)


def new_entry(*, on_disk: bool = False) -> cache.Entry:
    try:
        return cache.Entry(on_disk=on_disk)
    except OSError as error:
        raise cache.cannot_write(error) from None


def write(
    entry: cache.Entry, prefix: str, blocks: Iterable[Block], facts: Mapping[str, Any], batch_rows: int | None = None
) -> Manifest:
    """Write files whose names begin with `prefix`."""
    parts: list[tuple[int, int, int]] = []
    kinds: Kinds = {}
    sums: dict[str, columns.Checksum] = {}
    sizes: dict[str, int] = {}
    # A column may turn out faulty after some of its rows were given.
    runs = (columns.coalesce(run, columns.BLOCK_BYTES) for _, run in groupby(blocks, lambda _: len(_faults(facts))))
    for block in chain.from_iterable(runs):
        own = _sound(columns.kinds_of(block), facts)
        kinds = columns.merge_kinds(_sound(kinds, facts) or own, own)
        for name, column in block.items():
            sums.setdefault(name, columns.Checksum()).add({name: column})
            sizes[name] = sizes.get(name, 0) + column.nbytes
        rows = each = columns.count_rows(block)
        columns.check_row_size(columns.count_bytes(block) / rows, "A row")
        if not is_local(entry.filesystem):
            each = batch_rows or max(1, _REMOTE_BATCH_BYTES * rows // max(1, columns.count_bytes(block)))
        parts.append((rows, _write_file(entry, f"{prefix}{len(parts):06d}.arrow", arrow.to_stored(block), each), each))
    return {
        "entry": entry.name,
        "prefix": prefix,
        "parts": parts,
        "kinds": _sound(kinds, facts),
        "sums": {name: str(total) for name, total in sums.items()},
        "bytes": sizes,
        "facts": facts,
    }


def _faults(facts: Mapping[str, Any]) -> Mapping[str, str]:
    return facts.get("faults") or {}


def _sound(kinds: Kinds, facts: Mapping[str, Any]) -> Kinds:
    return {name: kind for name, kind in kinds.items() if name not in _faults(facts)}


def _write_file(entry: cache.Entry, name: str, batch: pa.RecordBatch, each: int) -> int:
    try:
        with entry.filesystem.open_output_stream(f"{entry.path}/{name}") as stream:
            with pa.ipc.new_file(stream, batch.schema) as writer:
                for start in range(0, len(batch), each):
                    writer.write_batch(batch.slice(start, each))
            return int(stream.tell())
    except OSError as error:
        raise cache.cannot_write(error) from None
