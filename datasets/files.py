"""Finds the files of a path, folder, glob or URI, and takes their checksum."""

import fnmatch
import hashlib
import os
import re
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import fs

from lockstep.datasets import cache
from lockstep.datasets.errors import Refused
from lockstep.datasets.locations import is_local, locate
from lockstep.datasets.retries import patiently
from lockstep.datasets.threads import in_threads

_READ_BYTES = 4 << 20
_WORTH_A_NOTE = 1 << 20
_REQUESTS_AT_ONCE = 32


class File(NamedTuple):
    path: str
    size: int
    changed: int
    """In nanoseconds. On a disk it is the time that a program cannot set back."""


@dataclass(frozen=True)
class Files:
    """Files in order of name."""

    filesystem: fs.FileSystem
    root: str
    """The folder or file that was asked for, or the part of a glob before its first pattern."""
    found: Sequence[File]

    @property
    def local(self) -> bool:
        return is_local(self.filesystem)

    def relative(self, file: File) -> str:
        return file.path[len(self.root) :].lstrip("/")

    def only(self, found: Sequence[File]) -> Files:
        return Files(self.filesystem, self.root, found)

    def each[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In order. An object store answers slowly, and many requests at once."""
        if self.local:
            return map(function, items)
        return in_threads(lambda item: patiently(lambda: function(item)), items, _REQUESTS_AT_ONCE)

    @contextmanager
    def opened(self, path: str, what: str) -> Iterator[pa.NativeFile]:
        """Whatever goes wrong in reading is said to be the file's fault."""
        try:
            with self.filesystem.open_input_file(path) as stream:
                yield stream
        except Refused:
            raise
        except (pa.ArrowException, OSError, ValueError, EOFError, zlib.error, zipfile.BadZipFile) as error:
            raise Refused(f"{path} cannot be read as {what}: {error}") from None

    def read_bytes(self, path: str) -> bytes:
        with self.opened(path, "a file") as stream:
            return bytes(stream.read())

    def stamps(self) -> str:
        """Changes when a file is written."""
        return hashlib.blake2b(ascii(list(map(tuple, self.found))).encode()).hexdigest()

    def settled(self) -> bool:
        """A write within the same tick of the filesystem's clock would leave the stamps as they are."""
        now = time.time_ns()
        return all(now - file.changed > (2e9 if file.changed % 10**6 == 0 else 5e7) for file in self.found)

    def checksum(self, start: int = 0) -> str:
        """The CRC-32 of all files end to end. It is noted, and not taken again until one of them is written."""
        key = f"checksum {start} {self.stamps()}"
        if known := cache.recall(key):
            return str(known)
        settled = self.settled()
        spans = [(file.path, at) for file in self.found for at in range(0, file.size, _READ_BYTES)]
        for data in self.each(self._read_span, spans):
            start = zlib.crc32(data, start)
        if settled and sum(file.size for file in self.found) > _WORTH_A_NOTE:
            cache.note(key, f"{start:08x}")
        return f"{start:08x}"

    def _read_span(self, span: tuple[str, int]) -> bytes:
        with self.opened(span[0], "a file") as stream:
            return bytes(stream.read_at(min(_READ_BYTES, stream.size() - span[1]), span[1]))


def find(location: str | os.PathLike[str]) -> Files:
    """A file, all files under a folder, or those that a glob matches. Names that begin with a dot are passed over."""
    filesystem, root = locate(location)
    patterns: list[str] = []
    look = filesystem.get_file_info if is_local(filesystem) else partial(_look_patiently, filesystem)
    info = look(root)
    if info.type == fs.FileType.File:
        file = _on_disk(root) if is_local(filesystem) else File(root, info.size, info.mtime_ns or 0)
        return Files(filesystem, root, [file])
    asked = root
    while info.type == fs.FileType.NotFound and re.search(r"[*?\[]", root) and "/" in root:
        root, _, pattern = root.rpartition("/")
        patterns.insert(0, pattern)
        info = look(root or "/")
    if info.type != fs.FileType.Directory:
        raise Refused(f"There is no file or folder {asked}.")

    if is_local(filesystem):
        found = list(_walk(root, patterns, frozenset()))
    else:
        listed = look(fs.FileSelector(root, recursive=True))
        found = [File(info.path, info.size, info.mtime_ns or 0) for info in listed if info.is_file]
    files = Files(filesystem, root, [])
    found = [f for f in found if "/." not in f.path[len(root) :] and _matches(files.relative(f).split("/"), patterns)]
    if patterns and not found:
        raise Refused(f"No file matches {asked}.")
    return files.only(sorted(found))


def _look_patiently(filesystem: fs.FileSystem, what: str | fs.FileSelector) -> Any:
    return patiently(lambda: filesystem.get_file_info(what))


def read_spans(stream: pa.NativeFile, starts: np.ndarray, sizes: np.ndarray, local: bool) -> list[memoryview]:
    """Ascending spans of bytes. Those that lie closer than a read costs are read as one."""
    gap = 4 << 10 if local else 32 << 10
    stops = starts + sizes
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] - stops[:-1] > gap])).tolist()
    spans = []
    for first, end in zip(firsts, [*firsts[1:], len(starts)], strict=True):
        at, size = int(starts[first]), int(stops[end - 1] - starts[first])
        data = memoryview(stream.read_at(size, at))
        if len(data) < size:
            raise EOFError("it ends too soon")
        spans += [
            data[a - at : b - at] for a, b in zip(starts[first:end].tolist(), stops[first:end].tolist(), strict=True)
        ]
    return spans


def _walk(folder: str, patterns: Sequence[str], above: frozenset[int]) -> Iterator[File]:
    """Follows links, but not in a circle, and enters no folder that the patterns rule out."""
    try:
        inode = os.stat(folder or "/").st_ino
        entries = [] if inode in above else list(os.scandir(folder or "/"))
    except OSError as error:
        raise Refused(f"{folder} cannot be listed: {error.strerror}.") from None
    deep = not patterns or patterns[0] == "**"
    for entry in entries:
        if entry.name[0] != "." and entry.name != "lost+found" and (deep or _matches([entry.name], patterns[:1])):
            if entry.is_dir():
                yield from _walk(entry.path, () if deep else patterns[1:], above | {inode})
            else:
                yield _on_disk(entry.path)


def _on_disk(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError:  # A broken link is an error only if it is read.
        return File(path, 0, 0)
    return File(path, status.st_size, status.st_ctime_ns)


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    """A folder that matches brings all that is in it."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return any(_matches(parts[skip:], patterns[1:]) for skip in range(len(parts)))
    # Letter case is ignored in the suffix, as it is in folders.
    stem, suffix = os.path.splitext(parts[0])
    is_match = fnmatch.fnmatchcase(parts[0], patterns[0]) or fnmatch.fnmatchcase(stem + suffix.lower(), patterns[0])
    return is_match and _matches(parts[1:], patterns[1:])
