"""Folders of images or sounds, with a class for each folder below the top."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import columns as cols
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import File, Files, find
from lockstep.datasets.formats.decoders import IMAGE_SUFFIXES, ImageDecoder, MaskDecoder, upright_size
from lockstep.datasets.formats.encoded import Encoded
from lockstep.datasets.labels import choose_classes
from lockstep.datasets.source import checksum

# Reading every file before the first step would take as long as an epoch.
_MOST_BYTES_TO_CHECK = 1 << 30
_MASK_ENDINGS = ("", "_mask")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class Folder(Encoded):
    """Has the columns "label", if there are classes, and "path", which starts at the top."""

    def __init__(self, files: Files, name: str, classes: Sequence[str] | None) -> None:
        self._files, self.local, self.rows = files, files.local, len(files.found)
        paths = _paths(files)
        self._block: Block = {"path": _strings([path.encode(errors="replace") for path in paths])}
        self.classes: dict[str, list[str]] = {}
        self._find_classes(paths, classes)
        self.names = [name, *self._block]

    def _find_classes(self, paths: list[str], classes: Sequence[str] | None) -> None:
        files = self._files
        below = paths
        while len({path.partition("/")[0] for path in below}) == 1 and all(path.count("/") > 1 for path in below):
            below = [path.partition("/")[2] for path in below]  # One folder that holds all is no class.
        folders = [path.partition("/")[0] for path in below if "/" in path]
        if classes is None and len(found := {f.lower() for f in set(folders)}) > 1 and found <= _SPLITS:
            raise Refused(
                f"{files.root} holds {sorted(set(folders))}, which would be its classes. Read each by itself."
            )
        if folders:
            if len(folders) < len(paths):
                stray = next(file.path for file, path in zip(files.found, below, strict=True) if "/" not in path)
                raise Refused(f"{stray} is in no class's folder, as the other files are. Move it, or use a glob.")
            self.classes["label"] = choose_classes(set(folders), classes, files.root)
            numbers = {folder: number for number, folder in enumerate(self.classes["label"])}
            self._block = {"label": np.array([numbers[folder] for folder in folders], np.int64), **self._block}

    def fingerprint(self) -> str:
        plain = cols.Checksum()
        plain.add(self._block)
        return checksum(*_contents(self._files), str(plain), self.names, self._decoders)

    def key(self) -> str:
        return super().key() + _stamps(self._files)

    def _plain(self, rows: np.ndarray) -> Block:
        return dict(cols.pick(self._block, rows))

    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        return _read(self._files, names[0], rows)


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


class MaskedImages(Folder):
    """Each picture's "label" is the mask of its name, and folders are no classes."""

    def __init__(
        self, files: Files, masks: Files, size: int | tuple[int, int] | None, channels: int, values: Mapping[Any, int]
    ) -> None:
        super().__init__(files, "image", None)
        self._masks, self.local = _paired(files, masks), files.local or masks.local
        self._decoders = {"image": ImageDecoder(size, channels), "label": MaskDecoder(size, values)}
        self.names.insert(1, "label")
        self._measure()

    def fingerprint(self) -> str:
        return checksum(super().fingerprint(), *_contents(self._masks))

    def key(self) -> str:
        return super().key() + _stamps(self._masks)

    def _find_classes(self, paths: list[str], classes: Sequence[str] | None) -> None:
        return

    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        for row in zip(
            *(_read(self._masks if name == "label" else self._files, name, rows) for name in names), strict=True
        ):
            sizes = [upright_size(data) for _, _, data in row] if len(row) > 1 else [None]
            if None not in sizes and sizes[0] != sizes[1]:
                raise Refused(
                    f"{row[0][1]} has the size {sizes[0]} once upright, and {row[1][1]} has {sizes[1]}. "
                    "Give a mask the size of its picture."
                )
            yield from row


def images(
    files: Files,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int = 3,
    classes: Sequence[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    mask_values: Mapping[Any, int] = {},
) -> Folder:
    """Pictures that are labelled by their folders, or by masks."""
    if masks is None and mask_values:
        raise Refused("mask_values= is for masks. Give their folder as masks=, or leave it out.")
    if masks is None:
        return Images(files, size=size, channels=channels, classes=classes)
    if classes is not None:
        raise Refused("classes= names folders, and with masks= those are no classes. Leave it out.")
    return MaskedImages(files, find(masks), size, channels, mask_values)


class Sounds(Folder):
    def __init__(self, files: Files, *, rate: int | None = None, classes: Sequence[str] | None = None) -> None:
        super().__init__(files, "audio", classes)
        self._decoders = {"audio": (decoder := self._audio_decoder("audio", rate))}
        self._block["rate"] = np.full(self.rows, decoder.rate, np.int64)
        self.names.append("rate")
        self._measure()


def _paths(files: Files) -> list[str]:
    # macOS spells an accent in a file's name with two characters, and other systems with one.
    return [unicodedata.normalize("NFC", files.relative(file) or file.path.rpartition("/")[2]) for file in files.found]


def _paired(pictures: Files, masks: Files) -> Files:
    """The mask of each picture, in their order."""
    by_name: dict[str, list[File]] = {}
    for path, file in zip(_paths(masks), masks.found, strict=True):
        if path.lower().endswith(IMAGE_SUFFIXES):
            by_name.setdefault(os.path.splitext(path)[0], []).append(file)
    own, found = {file.path for file in pictures.found}, []
    for path, file in zip(_paths(pictures), pictures.found, strict=True):
        stem = os.path.splitext(path)[0]
        fitting = [mask for end in _MASK_ENDINGS for mask in by_name.get(stem + end, ())]
        if any(mask.path in own for mask in fitting):
            raise Refused(f"{pictures.root} holds the masks too. Read only the pictures, by their folder or a glob.")
        if len(fitting) != 1:
            raise Refused(
                f"{file.path} has {len(fitting) or 'no'} masks in {masks.root}. "
                f"Give it one, named {stem}.png or {stem}_mask.png, or leave the picture out."
            )
        found += fitting
    return masks.only(found)


def _read(files: Files, name: str, rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
    def read(file: File) -> tuple[str, str, bytes]:
        cols.check_row_size(file.size, file.path)
        return name, file.path, files.read_bytes(file.path) if file.size else b""

    return files.each(read, [files.found[row] for row in rows.tolist()])


def _contents(files: Files) -> tuple[str, np.ndarray]:
    """A checksum of the files, or of an even sample, and all their sizes."""
    sizes = np.array([file.size for file in files.found], np.int64)
    return files.only(files.found[:: 1 + int(sizes.sum()) // _MOST_BYTES_TO_CHECK]).checksum(), sizes


def _stamps(files: Files) -> str:
    """For the cache, where `_contents` takes only a sample."""
    return files.stamps() if sum(file.size for file in files.found) >= _MOST_BYTES_TO_CHECK else ""


def _strings(texts: list[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, texts)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)
