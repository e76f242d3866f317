"""Chooses the values of each setting."""

import math
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import cloudpickle
from ray.tune.search import BasicVariantGenerator, Repeater

from lockstep.cluster import ray_internals
from lockstep.cluster.ray_internals import Searcher
from lockstep.cluster.sweeps.notation import Choices
from lockstep.cluster.sweeps.space import Space, choices_of
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.generators import borrowed
from lockstep.datasets.seeds import derive
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.settings import MOST_TRIALS, Settings

_USUAL_TRIALS = 16
_FILE = "searcher.pickle"


def search_for(space: Space, settings: Settings, monitor: Monitor, seed: int) -> Search:
    given = settings.search
    if not space.axes and (given == "tpe" or not (space.repeats or isinstance(given, Searcher))):
        raise Refused("There is nothing to sweep. Give a field a range or a list, like lr=1e-4..1e-1.")
    if isinstance(given, Repeater | BasicVariantGenerator):
        raise Refused(f"In place of Tune's {type(given).__name__}, use repeat= and search='random' or 'grid'.")
    if isinstance(given, Searcher) or given == "tpe":
        return Adaptive(space, settings, monitor, seed)
    if given not in ("random", "grid"):
        known = suggest(given, ["random", "grid", "tpe"]) if isinstance(given, str) else "Give a Tune Searcher."
        raise Refused(f"search={given!r} is not valid. {known}")
    return Drawn(space, settings, seed)


class Search:
    """Settings are numbered from 0, and asked for in that order."""

    learns = False

    def __init__(self, settings: Settings, natural: int | None) -> None:
        """`natural` is the number of settings that a grid has."""
        self.most = settings.trials or natural or (MOST_TRIALS if settings.time_limit else _USUAL_TRIALS)
        if self.most * math.prod(map(len, settings.repeat.values())) > MOST_TRIALS and not settings.time_limit:
            raise Refused(f"That is more than the limit of {MOST_TRIALS:,} trials. Give fewer with trials=.")

    def resume(self, sweep: Folder, taken: Sequence[dict[str, Any]]) -> None:
        """With the values of the settings so far."""

    def suggest(self, setting: int) -> dict[str, Any] | None:
        """None if it has nothing until a setting ends, or nothing more."""
        raise NotImplementedError

    def tell(self, setting: int, value: float | None) -> None:
        """Of a setting that has ended; None if it failed. It may be told again after a resume."""


class Drawn(Search):
    """Grids and random draws. They follow from the seed and the setting's number, so nothing needs saving."""

    def __init__(self, space: Space, settings: Settings, seed: int) -> None:
        self._space, self._seed = space, seed
        is_grid = settings.search == "grid"
        self._is_finite = is_grid or all(isinstance(axis, Choices) for axis in space.axes.values())
        self._grid: dict[str, list[Any]] = {}
        for name, axis in space.axes.items():
            if self._is_finite or (isinstance(axis, Choices) and axis.is_grid):
                if not (values := choices_of(axis)):
                    raise Refused(f"search=grid needs a list for {name}, or a number of points, like 1e-4..1e-1:7.")
                self._grid[name] = values
        self._size = math.prod(map(len, self._grid.values()))
        super().__init__(settings, self._size if self._is_finite or (self._grid and not settings.time_limit) else None)
        if self._is_finite:  # A run is decided by its Trainer, so a second one would only repeat it.
            self.most = min(self.most, self._size)
        self._in_order = is_grid or self.most == self._size

    def resume(self, sweep: Folder, taken: Sequence[dict[str, Any]]) -> None:
        self._grid = {name: self._grid[name] for name in self._space.axes if name in self._grid}
        self._points, self._taken = product(*self._grid.values()), set(map(repr, taken))

    def suggest(self, setting: int) -> dict[str, Any] | None:
        seed = derive(self._seed, "sweep", setting)
        if not self._is_finite:
            return self._space.draw(seed, self._point(setting % self._size))
        draws = random.Random(seed)
        points = (self._point(draws.randrange(self._size)) for _ in range(100 * min(self._size, MOST_TRIALS)))
        for point in (dict(zip(self._grid, p, strict=True)) for p in self._points) if self._in_order else points:
            if repr(values := self._space.record(point)) not in self._taken:
                self._taken.add(repr(values))
                return values
        return None

    def _point(self, number: int) -> dict[str, Any]:
        places = {}
        for name, values in reversed(self._grid.items()):
            number, places[name] = divmod(number, len(values))
        return {name: values[places[name]] for name, values in self._grid.items()}


class Adaptive(Search):
    """A Tune searcher. It is saved after each suggestion, and told again of what ended after the last."""

    learns = True

    def __init__(self, space: Space, settings: Settings, monitor: Monitor, seed: int) -> None:
        super().__init__(settings, None)
        self._space, self._seed, self._key = space, seed, monitor.key
        searcher = _tpe(seed) if settings.search == "tpe" else settings.search
        try:
            searcher = pickle.loads(cloudpickle.dumps(searcher))
        except Exception as error:
            raise Refused(f"The searcher cannot be pickled, so it could not be resumed: {error}") from None
        metric, mode = ray_internals.goal_of(searcher, monitor)
        with _asking(searcher):
            takes_it = searcher.set_search_properties(metric, mode, space.domains())
        if space.axes and not takes_it:
            raise Refused("The searcher has a space of its own, or takes none. Give ls.sweep an empty one.")
        self._searcher: Searcher = searcher
        self._awaited: dict[int, dict[str, Any]] = {}
        """The values of each setting that it has suggested, until it is told how that ended."""

    def resume(self, sweep: Folder, taken: Sequence[dict[str, Any]]) -> None:
        self._folder = sweep
        if taken and (sweep / _FILE).is_file:
            try:
                self._searcher, self._awaited = pickle.loads(sweep.read(_FILE))
            except Exception as error:
                raise Refused(
                    f"{sweep}/{_FILE} cannot be loaded ({error!r}). Delete it, and the searcher starts anew."
                ) from None

    def suggest(self, setting: int) -> dict[str, Any] | None:
        if setting in self._awaited:  # The sweep was killed before it had noted them.
            return self._awaited[setting]
        with borrowed(derive(self._seed, "sweep", setting)), _asking(self._searcher):
            values = self._searcher.suggest(str(setting))
        if values == Searcher.FINISHED:
            self.most = setting
        if not isinstance(values, dict):
            return None
        self._awaited[setting] = self._space.record(values)
        self._folder.write(_FILE, cloudpickle.dumps((self._searcher, self._awaited)))
        return self._awaited[setting]

    def tell(self, setting: int, value: float | None) -> None:
        if setting in self._awaited:
            del self._awaited[setting]
            result = None if value is None else {self._key: value}
            self._searcher.on_trial_complete(str(setting), result, error=value is None)


@contextmanager
def _asking(searcher: Searcher) -> Iterator[None]:
    """These are how Tune's searchers refuse a space."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise Refused(f"{type(searcher).__name__} cannot search this space: {error}") from None


def _tpe(seed: int) -> Searcher:
    try:
        import optuna
    except ImportError:
        raise Refused("search=tpe needs Optuna: pip install optuna") from None
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return OptunaSearch(seed=derive(seed, "tpe") % 2**32)
