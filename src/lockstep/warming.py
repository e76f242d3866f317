"""`ls.Cluster`: workers that stay up from one job to the next."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from lockstep.cluster import sources
from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused
from lockstep.evaluating import evaluate_on
from lockstep.fitting import start
from lockstep.predicting import predict_on
from lockstep.trainers.options import Options
from lockstep.trainers.run import Run
from lockstep.trainers.trainer import Trainer

OF_THE_WORKERS = ("workers", "device", "gpu_share", "max_failures", "hang_after")


class Cluster:
    """Its workers start with the first job, and hold their CPUs or GPUs until it is closed."""

    how_to_resume: Callable[[str], str] = staticmethod(lambda dir: f"call fit again with dir={dir!r}")

    def __init__(self, **options: Any) -> None:
        """Takes the options of `ls.fit` but `dir` and `fork`. They hold for each job that does not give its own."""
        checked = Options(**options)
        for name in filter(options.get, ("dir", "fork")):
            raise Refused(f"{name} is for one run. Give it to fit.")
        self._options, self._launcher = options, Launcher(checked)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers, and an embedded Ray."""
        self._is_closed = True
        self._launcher.close()

    def fit(self, trainer: Trainer, **options: Any) -> Run:
        """As `ls.fit`."""
        return start(trainer, Options(**self._with(options)), self._launcher, self.how_to_resume)

    def evaluate(
        self, trainer: Trainer | type[Trainer], checkpoint: Any, data: Any = None, **options: Any
    ) -> dict[str, float]:
        """As `ls.evaluate`."""
        return evaluate_on(self._launcher, trainer, checkpoint, data, self._with(options))

    def predict(
        self,
        trainer: Trainer | type[Trainer],
        checkpoint: Any,
        data: Any,
        out: str | os.PathLike[str],
        *,
        columns: Sequence[str] = (),
        **options: Any,
    ) -> str:
        """As `ls.predict`."""
        return predict_on(self._launcher, trainer, checkpoint, data, out, columns, self._with(options))

    def _with(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if self._is_closed:
            raise Refused("This ls.Cluster is closed. Make a new one.")
        for name in options.keys() & OF_THE_WORKERS:
            raise Refused(f"{name} holds for all jobs of these workers. Give it to ls.Cluster.")
        if not hasattr(sys.modules["__main__"], "__file__"):  # A notebook may take up edits without a reload.
            sources.forget()
        return {**self._options, **options}
