"""Where the loop stands, as a checkpoint records it, and whether that is the end."""

from dataclasses import dataclass, field

from lockstep.trainers.ranking import Metrics, Monitor


@dataclass
class Standing:
    """The loop's own state. It is the same on every rank."""

    total_steps: int
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_score: float | None = None
    evaluations_since_best: int = 0
    owes_evaluation: bool = False
    """The run was stopped at a step whose evaluation was due."""
    unlogged: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The training totals and counts since the last log."""
    unlogged_skips: int = 0
    samples: int | None = None
    """The rows of the steps so far."""
    rollbacks: list[list[int]] = field(default_factory=list)
    """The first step and the end of each range of steps that was given up after a divergence."""
    is_permanent: bool = False
    is_sound: bool = False
    """A run that diverges later may come back here."""

    def count_step(self, updated: bool) -> None:
        self.skipped += not updated
        self.unlogged_skips += not updated
        self.skipped_in_a_row = 0 if updated else self.skipped_in_a_row + 1

    def count_evaluation(self, metrics: Metrics, monitor: Monitor) -> None:
        score = monitor.score(metrics)
        if score is not None and (self.best_score is None or score < self.best_score):
            self.best_score, self.evaluations_since_best = score, 0
        else:
            self.evaluations_since_best += 1

    def ending(self, total_steps: int, patience: int | None) -> str | None:
        """Why there is nothing left to do, if so."""
        if self.owes_evaluation:
            return None
        if self.step >= total_steps:
            return "Finished"
        if patience is not None and self.evaluations_since_best >= patience:
            return "Stopped early"
        return None
