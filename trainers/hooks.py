"""Hooks: objects that watch a run from rank 0."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.generators import seed_all
from lockstep.datasets.seeds import derive
from lockstep.trainers import codec
from lockstep.trainers.attributes import placed_like
from lockstep.trainers.group import Group
from lockstep.trainers.means import Mean, Terms
from lockstep.trainers.media import Medium
from lockstep.trainers.network import Network
from lockstep.trainers.pools import numbers_in


class Now:
    """The run as a hook sees it."""

    def __init__(self, network: Network, dir: str, log: Callable[[str, Any], None]) -> None:
        self.trainer, self.model, self.dir, self._log = network.trainer, network.model, dir, log

    @property
    def step(self) -> int:
        """Steps done."""
        return self.trainer.progress.step

    @property
    def epoch(self) -> int:
        """Whole epochs done."""
        return self.trainer.progress.epoch

    def log(self, name: str, value: Any) -> None:
        """Put a number in the history, or an `ls.Image`, `ls.Audio` or `ls.Text` in TensorBoard."""
        self._log(name, value)


class Hook:
    """Override the moments of interest. They run with gradients off, and must leave the weights as they are."""

    def before_training(self, now: Now) -> None:
        """At each start, once any checkpoint is restored."""

    def after_step(self, now: Now, batch: Any, outputs: Mapping[str, Any]) -> None:
        """With the step's first micro-batch and what `step` returned for it. The gradients are still there."""

    def after_epoch(self, now: Now) -> None:
        """Before an evaluation that is due at the same step."""

    def after_eval_batch(self, now: Now, split: str, batch: Any, outputs: Mapping[str, Any]) -> None:
        """For each micro-batch that rank 0 evaluates, which always includes the first."""

    def after_evaluation(self, now: Now, metrics: Mapping[str, float]) -> None:
        """With the model still as it was evaluated. It is called even if there is no set to evaluate on."""

    def after_log(self, now: Now, split: str, values: Mapping[str, float]) -> None:
        """With the means of training, or of an evaluation set, as they go into the history."""

    def after_checkpoint(self, now: Now, path: str) -> None:
        """Once it is written, and again when a start continues from it, since its state is from before the call."""

    def after_training(self, now: Now) -> None:
        """When a start ends, finished or stopped."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint saves: by default every attribute that it can hold."""
        return {name: value for name, value in vars(self).items() if codec.can_hold(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            fresh = vars(self).get(name)
            vars(self)[name] = defaultdict(fresh.default_factory, value) if isinstance(fresh, defaultdict) else value


_MOMENTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


class Hooks:
    """Those of a run. Other ranks than 0 have none."""

    def __init__(self, network: Network, group: Group, dir: str) -> None:
        self._network, self._device = network, group.device
        self._now = Now(network, dir, self._log)
        self._values: dict[str, float] = {}
        self._media: dict[str, Medium] = {}
        hooks = _checked(network.trainer.build_hooks() if group.rank == 0 else ())
        counts: Counter[str] = Counter()
        self._named: dict[str, Hook] = {}
        for hook in hooks:
            counts[name := type(hook).__name__] += 1
            self._named[f"{name} {counts[name]}"] = hook
        self._calls = {m: [getattr(h, m) for h in hooks if getattr(type(h), m) is not vars(Hook)[m]] for m in _MOMENTS}
        codec.check(self.state_dict())

    def watch(self, moment: str) -> bool:
        return bool(self._calls[moment])

    def call(self, moment: str, *arguments: Any) -> None:
        if calls := self._calls[moment]:
            seed_all(
                derive(self._network.trainer.seed, moment, self._now.step if moment == "after_step" else 0),
                self._device,
            )
            with self._network.untouched():
                for call in calls:
                    call(self._now, *arguments)

    def take_logged(self) -> tuple[dict[str, float], dict[str, Medium]]:
        """What they have logged since the last call."""
        logged, self._values, self._media = (self._values, self._media), {}, {}
        return logged

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._named.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Hooks may come and go between starts."""
        for name, hook in self._named.items():
            if name in state:
                hook.load_state_dict(placed_like(state[name], hook.state_dict(), self._device))

    def undo_point(self) -> Callable[[], None]:
        """Gives a call that puts their state back, for an evaluation that will be done again."""
        state = copy.deepcopy(self.state_dict())

        def undo() -> None:
            self.load_state_dict(state)
            self.take_logged()

        return undo

    def _log(self, name: str, value: Any) -> None:
        if isinstance(value, Medium):
            self._media[name] = value
        elif numbers := numbers_in(name, float(value) if isinstance(value, Mean | Terms) else value):
            self._values |= numbers
        else:
            raise Refused(
                f"Cannot log a {type(value).__name__} as {name!r}. Give a number, ls.Image, ls.Audio or ls.Text."
            )


def _checked(hooks: Sequence[Hook]) -> Sequence[Hook]:
    if not isinstance(hooks, list | tuple) or not all(isinstance(hook, Hook) for hook in hooks):
        raise Refused(f"build_hooks returned {hooks!r:.100}. Return a list of instances of ls.Hook.")
    for hook in hooks:
        for name in dir(type(hook)):
            if name.startswith(("before_", "after_", "on_")) and name not in _MOMENTS and callable(getattr(hook, name)):
                raise Refused(f"{type(hook).__name__}.{name} would never be called. {suggest(name, _MOMENTS)}")
    return hooks
