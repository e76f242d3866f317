"""Which trials may share a pack. It assumes the best, and learns from each pack that turns out not to work."""

from collections.abc import Callable, Collection, Sequence

from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.sweeps.pack import Unpackable

# The engine reads these for a pack as a whole.
_SHARED = ("batch_size", "micro_batch", "seed", "precision", "train_for", "rollbacks")


class Packing:
    def __init__(self, size: int, read_by_data: Collection[str], say: Callable[[str], None]) -> None:
        """`read_by_data` may grow."""
        self.size, self._read_by_data, self._say = size, read_by_data, say
        self._shared = set(_SHARED)
        self._unpacked: set[str] = set()
        self._said: set[str] = set()

    def groups(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """In the order of their first trials. Each can be cut into packs."""
        groups: dict[object, list[Trial]] = {}
        for trial in trials:
            step = trial.parent["step"] if trial.parent and trial.step is None else trial.step or 0
            groups.setdefault((self._key(trial), step) if self.size > 1 else trial.number, []).append(trial)
        return list(groups.values())

    def size_for(self, trial: Trial) -> int:
        return 1 if self.size == 1 or self._key(trial) in self._unpacked else self.size

    def learn(self, pack: Sequence[Trial], why: Unpackable) -> None:
        own = [[v for name, v in trial.values.items() if name.partition(".")[0] == why.field] for trial in pack]
        if why.field and any(values != own[0] for values in own):
            self._shared.add(why.field)
            line = f"Only trials with the same {why.field} share a pack, since {why.reason}."
        else:
            self._unpacked.add(self._key(pack[0]))
            line = f"Trials run unpacked, since {why.reason.rstrip('.')}."
        if line not in self._said:
            self._said.add(line)
            self._say(line)

    def _key(self, trial: Trial) -> str:
        fields = self._shared.union(self._read_by_data)
        return repr([value for name, value in trial.values.items() if name.partition(".")[0] in fields])
