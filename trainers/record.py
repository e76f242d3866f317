"""run.json: what a run was given, and how it stands."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.trainers.storage import Folder

NAME = "run.json"
FORMAT = 4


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
    def read(cls, run: Folder) -> "Record":
        try:
            return cls.parse(run.read(NAME), str(run))
        except (FileNotFoundError, NotADirectoryError):
            raise Refused(f"{run} is not a run: it has no {NAME}.") from None

    @classmethod
    def parse(cls, text: bytes, run: str) -> "Record":
        try:
            stored = json.loads(text)
            version = stored.pop("format")
            if stored.pop("product") == "lockstep" and version in range(1, FORMAT + 1):
                return cls(**(_from_format_1(stored) if version == 1 else stored))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refused(f"{run} is not a run: its {NAME} is damaged, or another program's.") from None
        raise Refused(f"{run} has format {version}, and this Lockstep reads up to {FORMAT}. Upgrade Lockstep.")

    def text(self) -> bytes:
        return json.dumps({"product": "lockstep", "format": FORMAT, **vars(self)}, indent=2).encode()

    def write(self, run: Folder) -> None:
        run.write(NAME, self.text())


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Its data was never in windows, however large."""
    data = {name: {**entry, "window": None, "skipped": 0} for name, entry in stored["data"].items()}
    return {**stored, "data": data, "classes": {}, "scales": {}}
