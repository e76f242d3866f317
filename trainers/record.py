"""run.json: what a run was given, and how it stands."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lockstep.trainers.formats import Format
from lockstep.trainers.storage import Folder

NAME = "run.json"
_FORMAT = Format("run", NAME, 4)


@dataclass
class Record:
    """The contents of run.json. docs/run-directory.md describes each entry."""

    trainer: str
    fields: dict[str, Any]
    options: dict[str, Any]
    data: dict[str, dict[str, Any]]
    classes: dict[str, list[Any]]
    scales: dict[str, dict[str, Any]]
    code: dict[str, str]
    versions: dict[str, str]
    status: str = "running"
    message: str = ""
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: dict[str, Any] | None = None

    @classmethod
    def read(cls, run: Folder) -> Record:
        return cls.parse(_FORMAT.read(run), str(run))

    @classmethod
    def parse(cls, text: bytes, run: str) -> Record:
        return _FORMAT.parse(text, run, lambda own, version: cls(**(_from_format_1(own) if version == 1 else own)))

    def text(self) -> bytes:
        return _FORMAT.text(vars(self))

    def write(self, run: Folder) -> None:
        run.write(NAME, self.text())


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Its data was never in windows, however large."""
    data = {name: {**entry, "window": None, "skipped": 0} for name, entry in stored["data"].items()}
    return {**stored, "data": data, "classes": {}, "scales": {}}
