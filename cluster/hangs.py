"""Tells a hang from slow work, and names the ranks that hang. Pure decisions."""

from collections.abc import Mapping, Sequence

from lockstep.cluster.mailbox import Present

ANSWER_SECONDS = 5.0
_PATIENCE_FOR_STORAGE = 6


class Watch:
    """Holds roll calls while rank 0 is silent. A run hangs when no rank has moved for `limit` seconds."""

    def __init__(self, workers: int, limit: float, now: float) -> None:
        self._workers, self._limit = workers, limit
        self._moved_at = now
        self._called_at = self._sending_at = -limit
        self._answers: dict[int, Present] | None = None
        self._positions: dict[int, tuple[int, int]] = {}

    def moved(self, now: float) -> None:
        self._moved_at = now

    def wants_roll_call(self, now: float) -> bool:
        """Says yes once for each roll call."""
        due = self._answers is None and now > max(self._moved_at, self._called_at) + self._limit / 4
        if due:
            self._called_at, self._answers = now, {}
        return due

    def answered(self, answer: Present, now: float) -> None:
        if self._answers is not None:
            self._answers[answer.rank] = answer
        position = (answer.passes, answer.meetings)
        if self._positions.get(answer.rank) != position:
            self._positions[answer.rank], self._moved_at = position, now
        elif answer.is_sending:
            self._sending_at = now

    def verdict(self, now: float) -> str | None:
        """The report on a hang, once a roll call has shown one."""
        answers = self._answers
        if answers is None or (len(answers) < self._workers and now < self._called_at + ANSWER_SECONDS):
            return None
        self._answers = None
        limit = self._limit * (_PATIENCE_FOR_STORAGE if self._sending_at >= self._called_at else 1)
        return _blame(answers, self._workers, now - self._moved_at) if now > self._moved_at + limit else None


def _blame(answers: Mapping[int, Present], workers: int, seconds: float) -> str:
    stalled = f"no progress for {seconds:.0f} s (hang_after sets the limit)"
    if silent := [rank for rank in range(workers) if rank not in answers]:
        return f"{format_ranks(silent)} hung and stopped answering: {stalled}."
    if sending := [rank for rank, answer in answers.items() if answer.is_sending]:
        return f"{format_ranks(sorted(sending))} hung while writing to storage: {stalled}."
    fewest = min(answer.meetings for answer in answers.values())
    behind = sorted(rank for rank, answer in answers.items() if answer.meetings == fewest)
    return (
        f"{format_ranks(behind)} hung: {stalled}. The stack of rank {behind[0]}:\n{answers[behind[0]].stack.rstrip()}"
    )


def format_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
