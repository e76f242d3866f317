"""The cache's folder: small notes, and entries that are pruned once nothing uses them."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from lockstep.datasets.errors import Refused
from lockstep.datasets.locations import is_local, locate

VARIABLE = "LOCKSTEP_CACHE"
_VERSION = 1
_KEPT = "kept"
_UNUSED_SECONDS = 30 * 86400
_SHARE_OF_DISK = 0.25


def root(*, on_disk: bool = False) -> tuple[fs.FileSystem, str]:
    """Where the cache is. With `on_disk`, never in an object store."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep")
    filesystem, path = locate(os.environ.get(VARIABLE) or default)
    return locate(default) if on_disk and not is_local(filesystem) else (filesystem, path)


def is_on_disk() -> bool:
    return is_local(root()[0])


def recall(key: str) -> Any:
    """What was noted under a key, or None."""
    filesystem, path = _note(key)
    with suppress(OSError, ValueError), filesystem.open_input_stream(path) as stream:
        return json.loads(stream.read())
    return None


def note(key: str, value: Any) -> None:
    """Keep a JSON value. A note that is lost or cut short only has to be worked out again."""
    filesystem, path = _note(key)
    with suppress(OSError):
        if is_local(filesystem):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with filesystem.open_output_stream(path) as stream:
            stream.write(json.dumps(value).encode())


def remember[T](key: str, compute: Callable[[], T]) -> T:
    """A JSON value that is worked out once."""
    value = recall(key)
    if value is None:
        note(key, value := compute())
    return value


class Entry:
    """A folder in the cache. Pruning spares it while this object lives; after that, a new one goes unless kept."""

    def __init__(self, name: str | None = None, *, on_disk: bool = False) -> None:
        self.filesystem, base = root(on_disk=on_disk)
        self.name = name or f"rows-{uuid.uuid4().hex}"
        self.path = f"{base}/{self.name}"
        if is_local(self.filesystem):
            if not name:
                os.makedirs(base, 0o700, exist_ok=True)
                _prune(Path(base))
                os.mkdir(self.path, 0o700)
            descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            with suppress(OSError):
                os.utime(self.path)
        self._removal = None if name else weakref.finalize(self, _remove, self.filesystem, self.path, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removal": None}

    def keep(self) -> None:
        assert self._removal
        self.filesystem.open_output_stream(f"{self.path}/{_KEPT}").close()
        self._removal.detach()

    def remove(self) -> None:
        assert self._removal
        self._removal()


def check_room(size: int) -> None:
    """Refuse at once what would fill the disk."""
    filesystem, path = root()
    if is_local(filesystem):
        free = shutil.disk_usage(next(filter(Path.exists, [Path(path), *Path(path).parents]))).free
        if size > free:
            raise cannot_write(f"it needs about {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def cannot_write(cause: object) -> Refused:
    return Refused(f"Cannot write to the cache in {root()[1]}: {cause}. Set {VARIABLE} to another path or a URI.")


def _note(key: str) -> tuple[fs.FileSystem, str]:
    filesystem, base = root()
    digest = hashlib.blake2b(f"{_VERSION} {key}".encode(errors="backslashreplace"), digest_size=16).hexdigest()
    return filesystem, f"{base}/note-{digest}"


def _remove(filesystem: fs.FileSystem, path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            filesystem.delete_dir(path)


def _prune(base: Path) -> None:
    """Delete what a killed process left, what is long unused, and the oldest of what is too much."""
    room = shutil.disk_usage(base).total * _SHARE_OF_DISK
    ages = {}
    for path in base.iterdir():
        if re.fullmatch("(note|rows)-[0-9a-f]{32}", path.name):
            with suppress(OSError):  # Another process may be pruning too.
                ages[path] = time.time() - path.stat().st_mtime
    for path, age in sorted(ages.items(), key=lambda pair: pair[1]):
        with suppress(OSError):
            if path.name.startswith("note"):
                if age > _UNUSED_SECONDS:
                    path.unlink()
                continue
            room -= sum(file.stat().st_size for file in path.iterdir())
            # A folder is locked an instant after it is made.
            if age > 60 and (age > _UNUSED_SECONDS or room < 0 or not (path / _KEPT).exists()):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
                finally:
                    os.close(descriptor)
