"""Checkpoints on disk: a folder of files, made whole by the manifest that is written last."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.datasets.errors import LockstepError
from lockstep.trainers.events import Snapshot
from lockstep.trainers.standing import Standing
from lockstep.trainers.storage import Folder

MANIFEST = "manifest.json"


class Damaged(LockstepError):
    """A checkpoint's files are not those that were written."""


class Unfinished(Damaged):
    """A checkpoint has no manifest: it is being written, or its run was killed meanwhile."""


class Checkpoint:
    """The whole state of a run after some step."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        try:
            stored = json.loads(folder.read(MANIFEST))
            self._manifest = stored["manifest"]
            intact = stored["crc32"] == _checksum_of(self._manifest)
        except FileNotFoundError:
            raise Unfinished(f"The checkpoint {folder} is damaged: it was only half written.") from None
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise self._damaged(f"{MANIFEST} is not as it was written")
        self.step: int = self._manifest["standing"]["step"]
        """Steps done."""
        self.metrics: dict[str, float] = self._manifest["metrics"]
        """The evaluation at this step, if there was one. Sets other than "val" appear as "set/name"."""
        self.history_rows: int = self._manifest["history_rows"]

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, metrics={self.metrics}, path={self.path!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self.step) == (other.path, other.step)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def path(self) -> str:
        """The checkpoint's folder, as a path or URI."""
        return str(self.folder)

    @property
    def standing(self) -> Standing:
        return Standing(**self._manifest["standing"])

    def weights(self) -> dict[str, Any]:
        """The model's state dict, on the CPU."""
        from lockstep.trainers import codec

        return codec.unpack_model(self.read)

    def read(self, name: str) -> bytes:
        """One file, checked against the manifest."""
        try:
            data = self.folder.read(name)
        except FileNotFoundError:
            raise self._damaged(f"{name} is missing") from None
        if _describe(data) != self._manifest["files"][name]:
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def read_all(self) -> dict[str, bytes]:
        return {name: self.read(name) for name in self._manifest["files"]}

    def verify(self) -> None:
        """Check every file against the manifest."""
        for name in self._manifest["files"]:
            self.read(name)

    def check_sizes(self) -> None:
        """The check that needs no file to be read."""
        sizes = self.folder.entries()
        for name, expected in self._manifest["files"].items():
            if sizes.get(name) != expected["bytes"]:
                raise self._damaged(f"{name} is missing or has the wrong size")

    def _damaged(self, cause: str) -> Damaged:
        return Damaged(f"The checkpoint {self.folder} is damaged: {cause}.")


def folders(run: Folder) -> list[Folder]:
    """The checkpoint folders of a run, whole or not, oldest first."""
    root = run / "checkpoints"
    names = [name for name, size in root.entries().items() if size is None]
    steps = {int(match[1]): name for name in names if (match := re.fullmatch(r"step-(\d+)", name))}
    return [root / name for _, name in sorted(steps.items())]


def write(run: Folder, snapshot: Snapshot, history_rows: int, same_step: Checkpoint | None) -> Checkpoint:
    """Write a checkpoint. If the step has one, as after a stop in mid-evaluation, only its manifest changes."""
    folder = run / "checkpoints" / f"step-{snapshot.standing.step:06d}"
    files = same_step._manifest["files"] if same_step else _write_files(folder, snapshot.files)
    manifest = {
        "standing": dataclasses.asdict(snapshot.standing),
        "metrics": dict(snapshot.metrics),
        "history_rows": history_rows,
        "files": files,
    }
    folder.write(MANIFEST, json.dumps({"manifest": manifest, "crc32": _checksum_of(manifest)}, indent=1).encode())
    return Checkpoint(folder)


def delete(folder: Folder) -> None:
    """The manifest goes first, so that a kill leaves nothing that looks whole."""
    folder.delete(MANIFEST)
    folder.delete_all()


def _write_files(folder: Folder, files: Mapping[str, np.ndarray]) -> dict[str, dict[str, int]]:
    for name, data in files.items():
        folder.write(name, data.data)
    return {name: _describe(data.data) for name, data in files.items()}


def _describe(data: bytes | memoryview) -> dict[str, int]:
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def _checksum_of(manifest: Any) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
