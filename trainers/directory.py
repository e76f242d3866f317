"""Finds or makes the directory of a start, and never takes a folder that holds something else."""

import os
import time
from itertools import count

from lockstep.datasets.errors import Refused
from lockstep.trainers import lock, record, synced
from lockstep.trainers.storage import PARTIAL, Folder, writing

# What a start that was killed in its first instant, an evaluation, a file manager or a fresh volume leaves in a folder.
_HARMLESS = {lock.NAME, ".DS_Store", "lost+found", "result.json"}


def claim(location: str | Folder | None, name: str, kind: str = "run") -> Folder:
    """The given folder if it is empty or of this kind, "run" or "sweep"; with none given, a new one under runs/."""
    if location is None:
        return new_folder(name)
    folder = location if isinstance(location, Folder) else Folder.at(location)
    with writing(str(folder)):
        synced.settle()
        if folder.is_file:
            raise Refused(f"{folder} is a file, not a {kind}. Choose another dir.")
        names = sorted(folder.entries().keys() - _HARMLESS - {f".{kind}.json{PARTIAL}"})
    if kind == "run" and record.NAME in names:
        record.Record.read(folder)
    elif names and f"{kind}.json" not in names:
        raise Refused(f"{folder} is not a {kind}, and is not empty (it holds {names[0]!r}). Choose another dir.")
    with writing(str(folder)):
        return Folder.at(synced.sheltered(folder.path)) if folder.local else folder


def new_folder(name: str) -> Folder:
    """An empty one under runs/."""
    stem = f"runs/{name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    with writing(stem):
        synced.settle()
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        numbers = count(2)
        path = stem
        while True:
            try:
                os.mkdir(path)
                return Folder.at(path)
            except FileExistsError:
                path = f"{stem}-{next(numbers)}"
