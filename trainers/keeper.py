"""The checkpoint manager: writes checkpoints, keeps the best and the latest, and finds where to resume."""

import time
from collections.abc import Callable

from lockstep.trainers import checkpoints
from lockstep.trainers.checkpoints import Checkpoint, Damaged, Unfinished
from lockstep.trainers.events import Snapshot
from lockstep.trainers.ranking import kept, ranked
from lockstep.trainers.storage import Folder


class Keeper:
    """Only the holder of the run's lock may have one."""

    def __init__(self, run: Folder, say: Callable[[str], None]) -> None:
        """Look at what is there, and change nothing."""
        self._run = run
        self._whole: dict[int, Checkpoint] = {}
        self._broken: list[tuple[Folder, Damaged]] = []
        for folder in reversed(checkpoints.folders(run)):
            try:
                checkpoint = Checkpoint(folder)
                checkpoint.verify()  # Older ones too: a damaged best must not push out a whole one.
                self._whole[checkpoint.step] = checkpoint
            except Damaged as damage:
                self._broken.append((folder, damage))
                if not self._whole or not isinstance(damage, Unfinished):
                    say(str(damage))
        if self._broken and not self._whole:
            say("No checkpoint is whole, so the run starts from the beginning.")

    @property
    def latest(self) -> Checkpoint | None:
        return self._whole[max(self._whole)] if self._whole else None

    @property
    def size(self) -> int:
        """The bytes of the whole checkpoints."""
        return sum(checkpoint.size for checkpoint in self._whole.values())

    @property
    def has_past(self) -> bool:
        """Whether any checkpoint was ever completed."""
        return bool(self._whole) or any(not isinstance(damage, Unfinished) for _, damage in self._broken)

    @property
    def has_evaluation(self) -> bool:
        return any(self._evaluations().values())

    @property
    def sound(self) -> Checkpoint | None:
        """The newest that a diverged run may go back to."""
        return next((c for _, c in sorted(self._whole.items(), reverse=True) if c.standing.is_sound), None)

    def drop_after(self, step: int) -> None:
        """Newest first, so that a kill leaves a past that the run has really been through."""
        for later in sorted((other for other in self._whole if other > step), reverse=True):
            checkpoints.delete(self._whole.pop(later).folder)

    def check_writable(self) -> None:
        """Fail now, and not at the first checkpoint."""
        (self._run / "checkpoints").write(".probe", b"")
        (self._run / "checkpoints").delete(".probe")

    def best(self, monitor: str | None) -> Checkpoint | None:
        steps = ranked(self._evaluations(), monitor)
        return self._whole[steps[0]] if steps else None

    def clear_broken(self) -> None:
        """Delete what was half written. What was damaged later is set aside, since part of it may be of use."""
        while self._broken:
            folder, damage = self._broken.pop()
            if isinstance(damage, Unfinished):
                checkpoints.delete(folder)
            else:
                folder.move_to(self._run / "damaged" / f"{folder.name}-{time.time():.0f}")

    def save(self, snapshot: Snapshot, history_rows: int, monitor: str | None, keep: int, keep_sound: bool) -> None:
        """Write a checkpoint, and only then delete those that it replaces."""
        step = snapshot.standing.step
        self._whole[step] = checkpoints.write(self._run, snapshot, history_rows, self._whole.get(step))
        sound = self.sound if keep_sound else None
        for old in self._whole.keys() - kept(self._evaluations(), monitor, keep):
            if not self._whole[old].standing.is_permanent and self._whole[old] != sound:
                checkpoints.delete(self._whole.pop(old).folder)

    def _evaluations(self) -> dict[int, dict[str, float]]:
        return {step: checkpoint.metrics for step, checkpoint in self._whole.items()}
