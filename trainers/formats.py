"""JSON files that name their product and their format, as run.json and sweep.json do."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.trainers.storage import Folder

_PRODUCT = "lockstep"


@dataclass(frozen=True)
class Format:
    """Of the file that makes a folder a run or a sweep."""

    kind: str
    """What such a folder is called."""
    name: str
    """Of the file."""
    latest: int

    def read(self, folder: Folder) -> bytes:
        """Refuses a folder without the file."""
        try:
            return folder.read(self.name)
        except FileNotFoundError, NotADirectoryError:
            raise Refused(f"{folder} is not a {self.kind}: it has no {self.name}.") from None

    def parse[T](self, text: bytes, where: str, make: Callable[[dict[str, Any], int], T]) -> T:
        """`make` is given the other entries, and the number of their format."""
        damaged = Refused(f"{where} is not a {self.kind}: its {self.name} is damaged, or another program's.")
        try:
            stored = json.loads(text)
            product, version = stored.pop("product"), stored.pop("format")
            if product == _PRODUCT and version in range(1, self.latest + 1):
                return make(stored, version)
        except ValueError, KeyError, TypeError, AttributeError:
            raise damaged from None
        if product != _PRODUCT:
            raise damaged
        raise Refused(f"{where} has format {version}, and this Lockstep reads up to {self.latest}. Upgrade Lockstep.")

    def text(self, entries: Mapping[str, Any]) -> bytes:
        """In the latest format."""
        return json.dumps({"product": _PRODUCT, "format": self.latest, **entries}, indent=2).encode()
