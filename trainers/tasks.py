"""What a worker can be asked to do, in the caller's process or on Ray."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from lockstep.datasets.feed import Feed, Seat, Supply, open_feeds
from lockstep.datasets.splits import Split
from lockstep.trainers import memory, precision
from lockstep.trainers.events import Link
from lockstep.trainers.group import Group
from lockstep.trainers.network import at_work
from lockstep.trainers.options import Options
from lockstep.trainers.trainer import Progress, Trainer, pass_rows


@dataclass(frozen=True)
class Rank:
    """What one worker has to work with."""

    trainer: Trainer
    splits: Mapping[str, Split]
    supply: Supply
    group: Group
    link: Link

    @contextmanager
    def working(self, progress: Progress, options: Options) -> Iterator[dict[str, Feed]]:
        """Gives the feed of each data set."""
        trainer, group = self.trainer, self.group
        feeds = open_feeds(
            self.splits, self.supply, Seat(pass_rows(trainer), group.rank, group.size), trainer.seed, group.device
        )
        shapes_vary = any(feed.shapes_vary for feed in feeds.values())
        with (
            at_work(trainer, progress, group.device),
            precision.kernels(group.device, options.deterministic, shapes_vary),
            memory.explaining(trainer, options),
            ExitStack() as stack,
        ):
            for feed in feeds.values():
                stack.callback(feed.close)
            yield feeds


class Task(Protocol):
    """It is pickled for each worker."""

    def run(self, rank: Rank) -> Any:
        """Gives the same result on every rank."""
