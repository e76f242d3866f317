"""Folders on any pyarrow filesystem, in which a file is either whole or absent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import fs

from lockstep.datasets.errors import RunFailed
from lockstep.datasets.locations import is_local, locate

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
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        filesystem, path = locate(location)
        return cls(filesystem, path, "" if is_local(filesystem) else str(location).partition("://")[0] + "://")

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}", self.scheme)

    def __str__(self) -> str:
        """The path or URI, without any credentials that it was given with."""
        return self.scheme + self.path

    @property
    def parent(self) -> "Folder":
        return Folder(self.filesystem, self.path.rpartition("/")[0], self.scheme)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_file(self) -> bool:
        """Whether the path is taken by a file."""
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.File)

    @property
    def local(self) -> bool:
        return is_local(self.filesystem)

    def entries(self) -> dict[str, int | None]:
        """The names in the folder, in order, each with its size unless it is a folder."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return dict(sorted((entry.base_name, entry.size) for entry in found))

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(f"{self.path}/{name}") as stream:
            data: bytes = stream.read()
        return data

    def write(self, name: str, data: bytes | memoryview | pa.Buffer) -> None:
        """Put a file in place in one move, and make sure that it survives a power cut."""
        path = f"{self.path}/{name}"
        with writing(f"{self}/{name}"):
            if not self.local:  # An object store shows a file only once it is complete.
                with self.filesystem.open_output_stream(path) as stream:
                    stream.write(data)
                return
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

    def stream(self, name: str) -> pa.NativeFile:
        """A file to write bit by bit. An object store shows it once it is closed."""
        with writing(f"{self}/{name}"):
            self.create()
            return self.filesystem.open_output_stream(f"{self.path}/{name}")

    def create(self) -> None:
        if self.local and not os.path.isdir(self.path):
            with writing(str(self)):
                os.makedirs(self.path, exist_ok=True)
                _sync(os.path.dirname(self.path))

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        with writing(f"{self}/{name}"), suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_all(self) -> None:
        with writing(str(self)), suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)

    def move_to(self, other: "Folder") -> None:
        """Move the files one by one, as an object store must."""
        with writing(str(other)):
            other.create()
            for name in self.entries():
                self.filesystem.move(f"{self.path}/{name}", f"{other.path}/{name}")
        self.delete_all()


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turns a failed write into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"Cannot write {what}: {error.strerror or error}. Fix that, or choose another dir.") from None


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
