"""Folders on any pyarrow filesystem, in which a file is either whole or absent."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import fs

from lockstep.datasets.errors import RunFailed
from lockstep.datasets.locations import is_local, locate
from lockstep.datasets.retries import patiently

PARTIAL = ".partial"


class CannotWrite(RunFailed):
    """The storage is at fault, and not what is trained."""


@dataclass(frozen=True)
class Folder:
    """A folder that need not exist yet."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Folder:
        filesystem, path = locate(location)
        return cls(filesystem, path, "" if is_local(filesystem) else str(location).partition("://")[0] + "://")

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.filesystem, f"{self.path}/{name}", self.scheme)

    def __str__(self) -> str:
        """The path or URI, without any credentials that it was given with."""
        return self.scheme + self.path

    @property
    def parent(self) -> Folder:
        return Folder(self.filesystem, self.path.rpartition("/")[0], self.scheme)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_file(self) -> bool:
        """Whether the path is taken by a file."""
        return bool(self._do(lambda: self.filesystem.get_file_info(self.path)).type == fs.FileType.File)

    @property
    def local(self) -> bool:
        return is_local(self.filesystem)

    def entries(self) -> dict[str, int | None]:
        """The names in the folder, in order, each with its size unless it is a folder."""
        found = self._do(lambda: self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True)))
        return dict(sorted((entry.base_name, entry.size) for entry in found))

    def read(self, name: str) -> bytes:
        path = f"{self.path}/{name}"

        def read() -> bytes:
            while True:
                with self.filesystem.open_input_stream(path, compression=None) as stream:
                    data: bytes = stream.read()
                # An object store is asked for the size and then for that many bytes, and a rewrite may come between.
                if self.local or self.filesystem.get_file_info(path).size == len(data):
                    return data

        return self._do(read)

    def write(self, name: str, data: bytes | memoryview | pa.Buffer, create: bool = True) -> None:
        """Put a file in place in one move, and make sure that it survives a power cut."""
        path = f"{self.path}/{name}"

        def upload() -> None:
            with self.filesystem.open_output_stream(path) as stream:
                stream.write(data)

        with writing(f"{self}/{name}"):
            if not self.local:  # An object store shows a file only once it is complete.
                return patiently(upload)
            if create:
                self.create()
            # Beside its final place, since a move across filesystems is not atomic.
            partial = f"{self.path}/.{name}{PARTIAL}"
            try:
                with open(partial, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(partial, path)
            finally:
                with suppress(FileNotFoundError):
                    os.remove(partial)
            _sync(self.path)

    def stream(self, name: str) -> Any:
        """A file to write bit by bit. An object store gets it when it is closed."""
        with writing(f"{self}/{name}"):
            self.create()
            return self.filesystem.open_output_stream(f"{self.path}/{name}") if self.local else _Upload(self, name)

    def take(self, name: str, path: str) -> None:
        """Move a file of the same filesystem here."""
        with writing(f"{self}/{name}"):
            if self.local:
                self.create()
                os.replace(path, f"{self.path}/{name}")
                _sync(self.path)
            else:
                patiently(lambda: self.filesystem.copy_file(path, f"{self.path}/{name}"))
                self._delete(path)

    def create(self) -> None:
        if self.local and not os.path.isdir(self.path):
            with writing(str(self)):
                os.makedirs(self.path, exist_ok=True)
                _sync(os.path.dirname(self.path))

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        with writing(f"{self}/{name}"):
            self._delete(f"{self.path}/{name}")

    def delete_all(self) -> None:
        with writing(str(self)), suppress(FileNotFoundError):
            self._do(lambda: self.filesystem.delete_dir(self.path))

    def move_to(self, other: Folder) -> None:
        """Move the files one by one, as an object store must."""
        for name in self.entries():
            other.take(name, f"{self.path}/{name}")
        self.delete_all()

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._do(lambda: self.filesystem.delete_file(path))

    def _do[T](self, operation: Callable[[], T]) -> T:
        return operation() if self.local else patiently(operation)


class _Upload(io.RawIOBase):
    """Waits on this machine's disk, since an upload that is under way cannot be tried again."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._kept = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: Any) -> int:
        return self._kept.write(data)

    def close(self) -> None:
        if not self._kept.closed:
            with self._kept:
                self._kept.seek(0)
                self._folder.write(self._name, self._kept.read())


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turns a failed write into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise CannotWrite(
            f"Cannot write {what}: {error.strerror or error}. Fix that, or choose another place."
        ) from None


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
