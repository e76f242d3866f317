"""Checkpoints on disk: a folder of files, made whole by the manifest that is written last."""

import dataclasses
import json
import re
import zlib
from functools import reduce
from operator import xor
from typing import Any

import numpy as np

from lockstep.datasets.errors import LockstepError, Refused
from lockstep.trainers import record
from lockstep.trainers.events import Delivered, Snapshot
from lockstep.trainers.record import Record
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
        except ValueError, KeyError, TypeError:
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
        try:
            return Standing(**self._manifest["standing"])
        except TypeError:
            raise Refused(f"The checkpoint {self.folder} is from a newer Lockstep. Upgrade Lockstep.") from None

    @property
    def record(self) -> Record:
        """What its run had been given."""
        if record.NAME in self._manifest["files"]:
            return Record.parse(self.read(record.NAME), str(self.folder))
        return Record.read(self.folder.parent.parent)

    @property
    def checksum(self) -> int:
        """Of the weights."""
        return reduce(xor, (int(f["crc32"]) for name, f in self._manifest["files"].items() if name.startswith("model")))

    @property
    def size(self) -> int:
        """Of its files, in bytes."""
        return sum(file["bytes"] for file in self._manifest["files"].values())

    def weights(self, averaged: bool = True) -> dict[str, Any]:
        """The model's state dict, on the CPU. With `average_weights` these are the averaged ones, unless declined."""
        from lockstep.trainers import codec

        state = codec.unpack_parts(self.read, *([] if averaged else ["average"]))
        return {**state["model"], **state.get("average", {}).get("trained", {})}

    def read(self, name: str) -> bytes:
        """One file, checked against the manifest."""
        try:
            data = self.folder.read(self._stored_as(name))
        except FileNotFoundError:
            raise self._damaged(f"{name} is missing") from None
        if not _describe(data).items() <= self._manifest["files"][name].items():
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def read_all(self) -> dict[str, bytes]:
        return {name: self.read(name) for name in self._manifest["files"]}

    def verify(self) -> None:
        """Check every file against the manifest."""
        for name in self._manifest["files"]:
            self.read(name)

    def check_format(self) -> None:
        """Refuse one that a newer Lockstep wrote. Those with no record of their own are older."""
        if record.NAME in self._manifest["files"]:
            _ = self.record

    def check_sizes(self) -> None:
        """The check that needs no file to be read."""
        sizes = self.folder.entries()
        for name, expected in self._manifest["files"].items():
            if sizes.get(self._stored_as(name)) != expected["bytes"]:
                raise self._damaged(f"{name} is missing or has the wrong size")

    def _stored_as(self, name: str) -> str:
        return str(self._manifest["files"][name].get("as", name))

    def _damaged(self, cause: str) -> Damaged:
        return Damaged(f"The checkpoint {self.folder} is damaged: {cause}.")


def name_at(step: int) -> str:
    """The path of a checkpoint within its run."""
    return f"checkpoints/step-{step:06d}"


def folders(run: Folder) -> list[Folder]:
    """The checkpoint folders of a run, whole or not, oldest first."""
    root = run / "checkpoints"
    names = [name for name, size in root.entries().items() if size is None]
    steps = {int(match[1]): name for name in names if (match := re.fullmatch(r"step-(\d+)", name))}
    return [root / name for _, name in sorted(steps.items())]


def write(run: Folder, snapshot: Snapshot, history_rows: int, same_step: Checkpoint | None) -> Checkpoint:
    """Write a checkpoint. If the step has one, as after a stop in mid-evaluation, that stays whole meanwhile."""
    folder = run / name_at(snapshot.standing.step)
    before = same_step._manifest["files"] if same_step else {}
    files = {name: _write_file(folder, name, data, before.get(name)) for name, data in snapshot.files.items()}
    manifest = {
        "standing": dataclasses.asdict(snapshot.standing),
        "metrics": dict(snapshot.metrics),
        "history_rows": history_rows,
        "files": files,
    }
    folder.write(MANIFEST, json.dumps({"manifest": manifest, "crc32": _checksum_of(manifest)}, indent=1).encode())
    for name, entry in before.items():
        if files[name] != entry:
            folder.delete(entry.get("as", name))
    return Checkpoint(folder)


def delete(folder: Folder) -> None:
    """The manifest goes first, so that a kill leaves nothing that looks whole."""
    folder.delete(MANIFEST)
    folder.delete_all()


def _write_file(
    folder: Folder, name: str, data: np.ndarray | Delivered, before: dict[str, Any] | None
) -> dict[str, Any]:
    entry = {"bytes": data.size, "crc32": data.crc32} if isinstance(data, Delivered) else _describe(data.data)
    if before and entry.items() <= before.items():
        return before
    stored_as = name.replace(".", "-2.") if before and "as" not in before else name
    if isinstance(data, Delivered):
        folder.take(stored_as, data.path)
    else:
        folder.write(stored_as, data.data)
    return entry if stored_as == name else {**entry, "as": stored_as}


def _describe(data: bytes | memoryview) -> dict[str, Any]:
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def _checksum_of(manifest: Any) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
