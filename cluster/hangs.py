"""Tells a hang from slow work, and names the ranks that hang. Pure decisions."""

from collections.abc import Mapping, Sequence

from lockstep.cluster.mailbox import Present

ANSWER_SECONDS = 5.0
_PATIENCE_FOR_STORAGE = 6


class Watch:
    """Holds roll calls while rank 0 is silent. A run hangs when no rank has moved for `limit` seconds."""

    def __init__(self, workers: int, limit: float, now: float, hosts: Mapping[int, str] | None = None) -> None:
        """`hosts` has the address of each rank, if a report should give it."""
        self._workers, self._limit, self._hosts = workers, limit, hosts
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
        return self._blame(answers, now - self._moved_at) if now > self._moved_at + limit else None

    def _blame(self, answers: Mapping[int, Present], seconds: float) -> str:
        stalled = f"no progress for {seconds:.0f} s (hang_after sets the limit)"
        if silent := [rank for rank in range(self._workers) if rank not in answers]:
            return f"{self._name(silent)} hung and stopped answering: {stalled}."
        if sending := sorted(rank for rank, answer in answers.items() if answer.is_sending):
            return f"{self._name(sending)} hung while writing to storage: {stalled}."
        fewest = min(answer.meetings for answer in answers.values())
        behind = sorted(rank for rank, answer in answers.items() if answer.meetings == fewest)
        stack = answers[behind[0]].stack.rstrip()
        return f"{self._name(behind)} hung: {stalled}. The stack of rank {behind[0]}:\n{stack}"

    def _name(self, ranks: Sequence[int]) -> str:
        if not self._hosts:
            return format_ranks(ranks)
        return " and ".join(format_hosts({rank: self._hosts[rank] for rank in ranks}))


def format_ranks(ranks: Sequence[int]) -> str:
    """As "rank 1" or "ranks 1, 2"."""
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


def format_hosts(hosts: Mapping[int, str]) -> list[str]:
    """From the address of each rank, a phrase like "ranks 1, 2 on 10.0.0.3" for each host."""
    ranks: dict[str, list[int]] = {}
    for rank, host in sorted(hosts.items()):
        ranks.setdefault(host, []).append(rank)
    return [f"{format_ranks(own)} on {host}" for host, own in ranks.items()]
