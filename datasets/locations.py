"""Paths and URIs, as pyarrow filesystems."""

import os

import pyarrow as pa
from pyarrow import fs

from lockstep.datasets.errors import Refused


def locate(location: str | os.PathLike[str]) -> tuple[fs.FileSystem, str]:
    """The filesystem of a path or URI, and the absolute path within it."""
    if not isinstance(location, str | os.PathLike):
        raise Refused(f"Expected one path or URI, and got a {type(location).__name__}.")
    text = os.fspath(location)
    if "://" not in text:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    try:
        filesystem, path = fs.FileSystem.from_uri(text)
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"Cannot open the URI: {error}") from None
    return filesystem, path.rstrip("/")


def is_local(filesystem: fs.FileSystem) -> bool:
    """Whether only this machine is sure to see the filesystem."""
    return isinstance(filesystem, fs.LocalFileSystem)
