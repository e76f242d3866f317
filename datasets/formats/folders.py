"""Folders of images or sounds, with a class for each folder below the top."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from lockstep.datasets import columns as cols
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import File, Files
from lockstep.datasets.formats.decoders import ImageDecoder
from lockstep.datasets.formats.encoded import Encoded
from lockstep.datasets.labels import choose_classes
from lockstep.datasets.source import checksum

# Reading every file before the first step would take as long as an epoch.
_MOST_BYTES_TO_CHECK = 1 << 30
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class Folder(Encoded):
    """Has the columns "label", if there are classes, and "path", which starts at the top."""

    def __init__(self, files: Files, name: str, classes: Sequence[str] | None) -> None:
        self._files, self.local, self.rows = files, files.local, len(files.found)
        # macOS spells an accent in a file's name with two characters, and other systems with one.
        paths = [
            unicodedata.normalize("NFC", files.relative(file) or file.path.rpartition("/")[2]) for file in files.found
        ]
        self._block: Block = {"path": _strings([path.encode(errors="replace") for path in paths])}
        below = paths
        while len({path.partition("/")[0] for path in below}) == 1 and all(path.count("/") > 1 for path in below):
            below = [path.partition("/")[2] for path in below]  # One folder that holds all is no class.
        folders = [path.partition("/")[0] for path in below if "/" in path]
        if classes is None and len(found := {f.lower() for f in set(folders)}) > 1 and found <= _SPLITS:
            raise Refused(
                f"{files.root} holds {sorted(set(folders))}, which would be its classes. Read each by itself."
            )
        self.classes: dict[str, list[str]] = {}
        if folders:
            if len(folders) < len(paths):
                stray = next(file.path for file, path in zip(files.found, below, strict=True) if "/" not in path)
                raise Refused(f"{stray} is in no class's folder, as the other files are. Move it, or use a glob.")
            self.classes["label"] = choose_classes(set(folders), classes, files.root)
            numbers = {folder: number for number, folder in enumerate(self.classes["label"])}
            self._block = {"label": np.array([numbers[folder] for folder in folders], np.int64), **self._block}
        self.names = [name, *self._block]

    def fingerprint(self) -> str:
        sizes = np.array([file.size for file in self._files.found], np.int64)
        sample = self._files.only(self._files.found[:: 1 + int(sizes.sum()) // _MOST_BYTES_TO_CHECK])
        plain = cols.Checksum()
        plain.add(self._block)
        return checksum(sample.checksum(), sizes, str(plain), self.names, self._decoders)

    def key(self) -> str:
        is_sampled = sum(file.size for file in self._files.found) >= _MOST_BYTES_TO_CHECK
        return super().key() + (self._files.stamps() if is_sampled else "")

    def _plain(self, rows: np.ndarray) -> Block:
        return dict(cols.pick(self._block, rows))

    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        def read(file: File) -> tuple[str, str, bytes]:
            cols.check_row_size(file.size, file.path)
            return names[0], file.path, self._files.read_bytes(file.path) if file.size else b""

        return self._files.each(read, [self._files.found[row] for row in rows.tolist()])


class Images(Folder):
    def __init__(
        self,
        files: Files,
        *,
        size: int | tuple[int, int] | None = None,
        channels: int = 3,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(files, "image", classes)
        self._decoders = {"image": ImageDecoder(size, channels)}
        self._measure()


class Sounds(Folder):
    def __init__(self, files: Files, *, rate: int | None = None, classes: Sequence[str] | None = None) -> None:
        super().__init__(files, "audio", classes)
        self._decoders = {"audio": (decoder := self._audio_decoder("audio", rate))}
        self._block["rate"] = np.full(self.rows, decoder.rate, np.int64)
        self.names.append("rate")
        self._measure()


def _strings(texts: list[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, texts)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)
