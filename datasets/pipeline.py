"""A source that cannot be indexed: a Ray pipeline or an iterable data set.

Each epoch's pass is written to disk, an epoch ahead, by the process that started the run. Readers in any process
on that machine ask for an epoch by making a file, and wait for its manifest.
"""

import json
import logging
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow, forks, spool
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import LockstepError, Refused, RunFailed
from lockstep.datasets.generators import borrowed
from lockstep.datasets.rows import block_of, column_of, copied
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
            with suppress(FileNotFoundError):
                raise RunFailed((self._folder / "ended").read_text())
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
        # An iterable runs in a fork, since the global generators are the training loop's.
        child = None if self.is_ray else forks.fork(lambda: self._serve(epochs))
        work = partial(self._watch, child) if child else partial(self._serve, epochs)
        thread = threading.Thread(target=work, name="lockstep-pipeline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ending.set()
            if child:
                child.kill()
            thread.join(10)
            self._publish("ended", "The run ended while it waited for data.")

    def _watch(self, child: BaseProcess) -> None:
        child.join()
        if child.exitcode and not self._ending.is_set():
            self._publish("ended", str(forks.died(child)))

    def _serve(self, epochs: int) -> None:
        try:
            while not self._ending.wait(_POLL_SECONDS):
                for wish in sorted(self._folder.glob("wanted-*")):
                    wish.unlink()
                    self._grant(int(wish.name.partition("-")[2]), epochs)
        except Exception as error:
            cause = str(error) if isinstance(error, LockstepError) else traceback.format_exc()
            self._publish("ended", f"A pass over the data failed:\n{cause}")

    def _grant(self, wanted: int, epochs: int) -> None:
        for manifest in self._folder.glob("*.json"):
            # The first pass stays for evaluation. A slower worker may still be in an earlier epoch.
            if 0 < int(manifest.stem) < wanted - 2:
                for file in [manifest, *self._folder.glob(f"{manifest.stem}-*")]:
                    file.unlink()
        for epoch in range(wanted, max(wanted + 1, min(wanted + 2, epochs))):
            if not (self._folder / f"{epoch}.json").exists():
                self._write(epoch)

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
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It would announce each pass.
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for batch in filter(len, table.to_batches()):
                yield {field.name: _ray_column(batch[field.name], field) for field in batch.schema}
    finally:
        logger.setLevel(level)


def _ray_column(array: pa.Array, field: pa.Field) -> Any:
    what = f"Column {field.name!r} of the Ray pipeline"
    if getattr(field.type, "extension_name", "").endswith(("variable_shaped_tensor", "pickled_object")):
        return column_of(list(array.to_numpy(zero_copy_only=False)), what)
    return arrow.convert(array, field, what)


def _item_blocks(dataset: Any, seed: int, epoch: int) -> Iterator[Block]:
    with borrowed(derive(seed, "pass", epoch)):
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        items = map(copied, dataset)
        while rows := list(islice(items, _ROWS_A_BLOCK)):
            yield block_of(rows)
