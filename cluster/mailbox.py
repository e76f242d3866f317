"""The actor through which the driver and its workers talk, and what they say besides the loop's events.

Ray Train's own channel, `ray.train.report`, is a barrier and is read only at the controller's polls.
"""

import asyncio
from dataclasses import dataclass
from typing import Any


class Mailbox:
    """A queue to the driver, and a list of orders that every worker reads in full."""

    def __init__(self) -> None:
        self._letters: list[Any] = []
        self._orders: list[Any] = []
        self._dropped = self._begun_at = 0
        self._new_letter = asyncio.Event()
        self._new_order = asyncio.Condition()

    async def post(self, letters: list[Any]) -> None:
        self._letters += letters
        self._new_letter.set()

    async def collect(self) -> list[Any]:
        await self._new_letter.wait()
        self._new_letter.clear()
        letters, self._letters = self._letters, []
        return letters

    async def order(self, order: Any) -> None:
        async with self._new_order:
            if isinstance(order, Begin):  # Every worker has read as far as the one before, which holds on to its job.
                del self._orders[: self._begun_at - self._dropped]
                self._dropped, self._begun_at = self._begun_at, self._begun_at + len(self._orders)
            self._orders.append(order)
            self._new_order.notify_all()

    async def orders_after(self, count: int) -> list[Any]:
        async with self._new_order:
            await self._new_order.wait_for(lambda: self._dropped + len(self._orders) > count)
            return self._orders[count - self._dropped :]


# Orders.


@dataclass(frozen=True)
class Begin:
    """Run a job, after joining the process group if it is the first."""

    job: Any
    """A reference to the `Job`."""
    store: tuple[str, int] | str
    """Where the ranks find each other: rank 0's address or, if all are on one host, a file."""


@dataclass(frozen=True)
class Saved:
    """What this rank sent is written."""

    rank: int


@dataclass(frozen=True)
class Answer:
    trials: list[int]


STOP, ROLL_CALL, QUIT = "stop", "roll call", "quit"


# Letters.


@dataclass(frozen=True)
class Hello:
    rank: int
    node: str
    actor: Any
    store: tuple[str, int] | None
    """Where rank 0 awaits the others."""


@dataclass(frozen=True)
class Printed:
    rank: int
    line: str


@dataclass(frozen=True)
class Present:
    """The answer to a roll call."""

    rank: int
    passes: int
    meetings: int
    stack: str


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class Raised:
    rank: int
    pickled: bytes | None
    traceback: str


@dataclass(frozen=True)
class Died:
    causes: dict[int, str]
