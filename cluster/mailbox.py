"""The actor through which the driver and its workers talk, and what they say besides the loop's events.

Ray Train's own channel, `ray.train.report`, is a barrier and is read only at the controller's polls.
"""

import asyncio
from dataclasses import dataclass
from typing import Any


class Mailbox:
    """A queue of letters to the driver, and one of orders to each worker."""

    def __init__(self, workers: int) -> None:
        self._letters: list[Any] = []
        self._new_letter = asyncio.Event()
        self._orders: list[asyncio.Queue[Any]] = [asyncio.Queue() for _ in range(workers)]

    async def post(self, letters: list[Any]) -> None:
        self._letters += letters
        self._new_letter.set()

    async def collect(self) -> list[Any]:
        await self._new_letter.wait()
        self._new_letter.clear()
        letters, self._letters = self._letters, []
        return letters

    async def order(self, order: Any, rank: int | None = None) -> None:
        for orders in self._orders if rank is None else [self._orders[rank]]:
            orders.put_nowait(order)

    async def orders(self, rank: int) -> list[Any]:
        own = self._orders[rank]
        return [await own.get(), *(own.get_nowait() for _ in range(own.qsize()))]


# Orders.


@dataclass(frozen=True)
class Begin:
    """Run a job, after joining the process group if it is the first."""

    job: Any
    """A reference to the `Job`."""
    store: tuple[str, int] | str
    """Where the ranks find each other: rank 0's address or, if all are on one host, a file."""


@dataclass(frozen=True)
class Answer:
    trials: list[int]


SAVED, STOP, ROLL_CALL, QUIT = "saved", "stop", "roll call", "quit"


# Letters.


@dataclass(frozen=True)
class Hello:
    rank: int
    node: str
    address: str
    actor: Any
    placement_group: Any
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
    is_sending: bool = False
    """A checkpoint or predictions are on their way."""


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class Raised:
    rank: int
    pickled: bytes | None
    traceback: str
    is_of_the_cluster: bool
    """A connection broke, or a node was lost: the user's code is not at fault."""


@dataclass(frozen=True)
class Died:
    causes: dict[int, str]
