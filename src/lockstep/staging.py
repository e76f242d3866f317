"""`ls.Stages`: runs that follow each other on the same workers."""

import copy
import re
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote, urlsplit

from lockstep.datasets.errors import Refused
from lockstep.trainers import directory, record
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.display import format_path
from lockstep.trainers.fields import without_credentials
from lockstep.trainers.options import Options
from lockstep.trainers.origin import OtherOrigin
from lockstep.trainers.run import Run
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer
from lockstep.warming import OF_THE_WORKERS, Cluster


class Stages:
    """Each stage has a folder in `dir`. The same program again passes over those that are finished."""

    how_to_resume: Callable[[str], str] = staticmethod(lambda dir: f"run the stages again with dir={dir!r}")

    def __init__(self, **options: Any) -> None:
        """Takes the options of `ls.fit`."""
        checked = Options(**options)
        if checked.fork:
            raise Refused("fork is for one run. Give it to the stage: stages.fit(name, trainer, fork=...).")
        self._cluster = Cluster(**options | {"dir": None})
        self._cluster.how_to_resume = lambda _: self.how_to_resume(without_credentials(self._location))
        self._folder = Folder.at(checked.dir) if checked.dir else directory.new_folder("stages")
        if self._folder.is_file or record.NAME in self._folder.entries():
            raise Refused(f"{self._folder} is a file or a run, not a folder of stages. Choose another dir.")
        self._location = checked.dir or format_path(str(self._folder))
        self._names: set[str] = set()
        self.checkpoint: Checkpoint | None = None
        """The best of the last stage that trained, or its latest if it has no best."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.close()

    @property
    def dir(self) -> str:
        return str(self._folder)

    def fit(self, name: str, trainer: Trainer, **options: Any) -> Run:
        """Train from the weights of `self.checkpoint`, unless the Trainer has an `init_from` of its own."""
        if isinstance(trainer, Trainer) and not trainer.init_from:
            trainer = copy.copy(trainer)
            trainer.init_from = self.checkpoint
        try:
            run = self._cluster.fit(trainer, **self._in_stage(name, options))
        except OtherOrigin as refusal:
            raise Refused(
                f"{refusal}\nIf an earlier stage has moved on, delete or rename this one, to train it anew."
            ) from None
        self.checkpoint = run.best or run.latest
        return run

    def evaluate(
        self, name: str, trainer: Trainer | type[Trainer], data: Any = None, **fields: Any
    ) -> dict[str, float]:
        """As `ls.evaluate` on `self.checkpoint`, with result.json in the stage's folder."""
        if not self.checkpoint:
            raise Refused("No stage has trained yet. Call stages.fit first, or set stages.checkpoint.")
        return self._cluster.evaluate(trainer, self.checkpoint, data, **self._in_stage(name, fields))

    def _in_stage(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        for option in options.keys() & {"dir", *OF_THE_WORKERS}:
            raise Refused(f"{option} holds for all stages. Give it to ls.Stages.")
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]*", name) or name in self._names:
            raise Refused(f"{name!r:.80} cannot name a stage. Give each its own name, of letters, digits and '-'.")
        self._names.add(name)
        if "://" not in self._location:
            return options | {"dir": str(self._folder / name)}
        uri = urlsplit(self._location)  # It keeps its credentials and its endpoint.
        return options | {"dir": uri._replace(path=f"{uri.path.rstrip('/')}/{quote(name)}").geturl()}
