"""Settings that name a checkpoint, a run or a weights file."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator

if TYPE_CHECKING:
    from lockstep.trainers.storage import Folder


class Pointer(str):
    """Its text is the path or URI without credentials, so it can be shown and recorded."""

    folder: Folder

    @classmethod
    def to(cls, given: Any) -> Pointer:
        from lockstep.trainers.storage import Folder

        if isinstance(given, Pointer):
            return given
        is_path = isinstance(given, str | os.PathLike) and given != ""
        folder = Folder.at(given) if is_path else getattr(given, "folder", given)
        if not isinstance(folder, Folder):
            raise ValueError("give a checkpoint, a run, or the path of either")
        pointer = cls(os.fspath(given) if is_path and folder.local else str(folder))
        pointer.folder = folder
        return pointer


OptionalPointer = Annotated[Any, PlainValidator(lambda given: None if given is None else Pointer.to(given))]
