"""A source that cannot be indexed: a Ray pipeline or an iterable data set.

Each epoch's pass is written to disk, an epoch ahead, by the process that started the run. Readers in any process
on that machine ask for an epoch by making a file, and wait for its manifest.
"""

import json
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow, forks, spool
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import LockstepError, Refused, RunFailed
from lockstep.datasets.generators import borrowed
from lockstep.datasets.rows import block_of, column_of
from lockstep.datasets.seeds import derive
from lockstep.datasets.source import Source

_POLL_SECONDS = 0.02
_ROWS_A_BLOCK = 64


class Pipeline(Source):
    """Its first pass is made at once, since a run needs to know its rows."""

    repeatable = False

    def __init__(self, given: Any, is_ray: bool, seed: int) -> None:
        self._given, self.is_ray, self._seed, self.pipeline = given, is_ray, seed, self
        self._entry = spool.new_entry(on_disk=True)
        self._folder = Path(self._entry.path)
        self._ending = threading.Event()
        self._write(0)
        first = self._open(0)
        self.rows, self.names, self.row_bytes, self.sequences = (
            first.rows,
            first.names,
            first.row_bytes,
            first.sequences,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": None, "_ending": None}

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        (self._folder / f"wanted-{epoch}").touch()
        while not (self._folder / f"{epoch}.json").exists():
            if (self._folder / f"failed-{epoch}").exists() or (self._folder / "ended").exists():
                with suppress(FileNotFoundError):
                    raise RunFailed((self._folder / f"failed-{epoch}").read_text())
                raise RunFailed("The run ended while it waited for data.")
            time.sleep(_POLL_SECONDS)
        passed = self._open(epoch)
        if passed.rows != self.rows:
            raise Refused(
                f"The pipeline gave {self.rows:,} rows in its first pass and {passed.rows:,} in epoch {epoch}, and "
                "every epoch needs the same number. Limit it, or keep one pass with ls.data(pipeline).cache()."
            )
        return passed.select(self.names).read(rows)

    def fingerprint(self) -> str:
        return "unchecked"

    def key(self) -> str:
        return f"{self.names} {self._open(0).key()}"

    def is_moving(self) -> bool:
        """Whether a pass has just given rows."""
        return time.time() < self._folder.stat().st_mtime + 1

    @contextmanager
    def serving(self, epochs: int) -> Iterator[None]:
        """Make the passes that readers ask for, up to so many epochs."""
        (self._folder / "ended").unlink(missing_ok=True)
        self._ending.clear()
        thread = threading.Thread(target=self._serve, args=(epochs,), name="lockstep-pipeline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ending.set()
            (self._folder / "ended").touch()
            thread.join(10)

    def _serve(self, epochs: int) -> None:
        while not self._ending.wait(_POLL_SECONDS):
            for wish in sorted(self._folder.glob("wanted-*")):
                wish.unlink()
                wanted = int(wish.name.partition("-")[2])
                for manifest in self._folder.glob("*.json"):
                    # The first pass stays for evaluation. A slower worker may still be in the epoch before.
                    if 0 < int(manifest.stem) < wanted - 2:
                        manifest.unlink()
                        for file in self._folder.glob(f"{manifest.stem}-*"):
                            file.unlink()
                for epoch in range(wanted, max(wanted + 1, min(wanted + 2, epochs))):
                    if not any((self._folder / name).exists() for name in (f"{epoch}.json", f"failed-{epoch}")):
                        self._write_or_tell(epoch) if self.is_ray else self._write_in_fork(epoch)

    def _write_in_fork(self, epoch: int) -> None:
        """The global generators are the training loop's."""
        child = forks.fork(lambda: self._write_or_tell(epoch))
        while child.is_alive() and not self._ending.wait(_POLL_SECONDS):
            pass
        if child.exitcode:
            self._publish(f"failed-{epoch}", str(forks.died(child)))
        child.kill()
        child.join()

    def _write_or_tell(self, epoch: int) -> None:
        try:
            self._write(epoch)
        except Exception as error:
            cause = str(error) if isinstance(error, LockstepError) else traceback.format_exc()
            self._publish(f"failed-{epoch}", f"The data's pass for epoch {epoch} failed:\n{cause}")

    def _write(self, epoch: int) -> None:
        blocks = _ray_blocks(self._given) if self.is_ray else _item_blocks(self._given, self._seed, epoch)
        manifest = spool.write(self._entry, f"{epoch}-", self._until_ending(blocks), {})
        self._publish(f"{epoch}.json", json.dumps(manifest))

    def _until_ending(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            if self._ending.is_set():
                raise RunFailed("The run has ended.")
            self._folder.touch()
            yield block

    def _publish(self, name: str, text: str) -> None:
        (self._folder / ".partial").write_text(text)
        (self._folder / ".partial").rename(self._folder / name)

    def _open(self, epoch: int) -> spool.Spool:
        return spool.Spool(self._entry, json.loads((self._folder / f"{epoch}.json").read_text()))


def _ray_blocks(dataset: Any) -> Iterator[Block]:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for batch in filter(len, table.to_batches()):
            yield {field.name: _ray_column(batch[field.name], field) for field in batch.schema}


def _ray_column(array: pa.Array, field: pa.Field) -> Any:
    what = f"Column {field.name!r} of the Ray pipeline"
    if getattr(field.type, "extension_name", "").endswith(("variable_shaped_tensor", "pickled_object")):
        return column_of(list(array.to_numpy(zero_copy_only=False)), what)
    return arrow.convert(array, field, what)


def _item_blocks(dataset: Any, seed: int, epoch: int) -> Iterator[Block]:
    with borrowed(derive(seed, "pass", epoch)):
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        items = iter(dataset)
        while rows := list(islice(items, _ROWS_A_BLOCK)):
            yield block_of(rows)
