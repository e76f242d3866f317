"""Arrow files, in the file format (Feather) or the stream format."""

from collections.abc import Iterator

import pyarrow as pa

from lockstep.datasets import cache
from lockstep.datasets.files import File
from lockstep.datasets.formats.tabular import Outline, Tabular


class Ipc(Tabular):
    """Neither format says how many rows it has, so each file is read once to count them, and is one part."""

    def _outline(self, file: File) -> Outline:
        def count() -> tuple[int, dict[str, int]]:
            rows, sizes = 0, dict.fromkeys(schema.names, 0)
            for batch in self._all_batches(file.path):
                rows += len(batch)
                for name, column in zip(schema.names, batch.columns, strict=True):
                    sizes[name] += column.nbytes
            return rows, sizes

        with self._files.opened(file.path, "Arrow") as stream:
            schema = _reader(stream).schema
        worth_a_note = file.size > 1 << 20 and self._files.only([file]).settled()
        rows, sizes = cache.remember(f"arrow rows {file}", count) if worth_a_note else count()
        return Outline(schema, [rows], sizes)

    def _batches(self, path: str, parts: list[int]) -> Iterator[pa.RecordBatch]:
        return (batch.select(self.names) for batch in self._all_batches(path))

    def _all_batches(self, path: str) -> Iterator[pa.RecordBatch]:
        with self._files.opened(path, "Arrow") as stream:
            reader = _reader(stream)
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)
                yield batch


def _reader(stream: pa.NativeFile) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    return pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
