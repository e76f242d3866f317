"""Evaluates a network on whole data sets, with every row counted once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.feed import Feed, MicroBatch
from lockstep.datasets.generators import seed_all
from lockstep.datasets.seeds import derive
from lockstep.trainers import gathering, means
from lockstep.trainers.group import Group
from lockstep.trainers.media import Medium
from lockstep.trainers.network import Network
from lockstep.trainers.pools import Pool, numbers_in
from lockstep.trainers.ranking import Metrics, Monitor, metric_key
from lockstep.trainers.trainer import overrides

Watcher = Callable[[str, Any, dict[str, Any]], None]
"""Is given the set's name, a micro-batch and its outputs."""


@dataclass
class Verdict:
    """The same on every rank, but for the failure and the media."""

    is_whole: bool = True
    """Otherwise a stop or an error on some rank cut it short."""
    failure: Exception | None = None
    """This rank's error. It is handed back, so that the training done so far can be saved first."""
    splits: dict[str, dict[str, float]] = field(default_factory=dict)
    media: dict[str, Medium] = field(default_factory=dict)

    @property
    def metrics(self) -> Metrics:
        return {metric_key(split, name): v for split, values in self.splits.items() for name, v in values.items()}


class Evaluator:
    """Every rank must make the same calls, in the network's evaluation mode."""

    def __init__(
        self, network: Network, feeds: Mapping[str, Feed], group: Group, stop_requested: Callable[[], bool]
    ) -> None:
        self._network, self._trainer = network, network.trainer
        self._feeds, self._group, self._stop_requested = feeds, group, stop_requested
        self._in_batches = False
        self.known: dict[str, means.Sums] = {}
        """What the next pass over a set comes to, if a pack has worked it out."""
        own_step = overrides(self._trainer, "eval_step")
        self._phases = [updater for updater in network.updaters if updater.phase is not None and not own_step]

    def run(self, monitor: Monitor | None, watcher: Watcher | None = None, most: int | None = None) -> Verdict:
        """With `most`, each rank takes only so many micro-batches of each set."""
        verdict = Verdict()
        for split in self._feeds:
            sums = self.known.pop(split, {})
            pool, stopped, gathers = Pool(self._group), False, False
            try:
                stopped = not sums and not self._pass_over(split, sums, pool, watcher, most)
            except gathering.NeedsWholeBatches:
                gathers = True
            except Exception as error:
                verdict.failure = error
            finally:
                gathering.sharers.set(None)
            if self._group.any(stopped or bool(verdict.failure)):
                return Verdict(False, verdict.failure)
            if not self._in_batches and self._group.any(gathers):
                self._in_batches = True
                return self.run(monitor, watcher, most)

            values = means.means(self._group.sum_totals(means.read_back([sums])))
            pool.share()
            try:
                values = self._summarize(split, values, pool, verdict.media, monitor) if self._group.rank == 0 else {}
            except Exception as error:
                verdict.failure = error
            verdict.splits[split] = self._group.gather(None if verdict.failure else values)[0]
            if verdict.splits[split] is None:
                return Verdict(False, verdict.failure)
        return verdict

    def _pass_over(self, split: str, sums: means.Sums, pool: Pool, watcher: Watcher | None, most: int | None) -> bool:
        """Says whether it came to the end. A micro-batch has the same random numbers at every evaluation."""
        gathering.sharers.set(None if self._in_batches else gathering.NeedsWholeBatches())
        own = self._feeds[split].once(self._trainer.batch_size if self._in_batches else None)
        with closing(own), closing(self._network.evenly(islice(own, most))) as micro_batches:
            for micro_batch in micro_batches:
                if self._stop_requested():
                    return False
                seed_all(derive(self._trainer.seed, f"evaluate {split}", micro_batch.number), self._group.device)
                seen: dict[str, Any] = {}
                for prefix, outputs in self._outputs(micro_batch):
                    if not micro_batch.rows:
                        continue
                    means.add_outputs(sums, outputs, micro_batch.rows, "eval_step", prefix)
                    pool.add(outputs, prefix)
                    if micro_batch.padding:
                        means.refuse_bare_loss(outputs, micro_batch.padding)
                    if watcher:
                        seen |= {prefix + name: value for name, value in outputs.items()}
                self._network.put_buffers_back()
                if watcher and micro_batch.rows:
                    watcher(split, micro_batch.columns, seen)
        return True

    def _outputs(self, micro_batch: MicroBatch) -> Iterator[tuple[str, Any]]:
        if not self._phases:
            yield "", self._network.call("eval_step", micro_batch.columns)
        for updater in self._phases:
            if (outputs := self._network.call("step", micro_batch.columns, updater.phase)) is None:
                raise Refused(
                    f"step returned None for {updater.phase!r} in an evaluation, whose loss would then differ in kind "
                    "from the others. Let it rest only if model.training, or write an eval_step."
                )
            yield updater.prefix, outputs

    def _summarize(
        self, split: str, values: dict[str, float], pool: Pool, media: dict[str, Medium], monitor: Monitor | None
    ) -> dict[str, float]:
        values |= means.total_loss(values, [updater.prefix for updater in self._phases])
        scores, collected = pool.scores(), pool.collected()
        for name, score in scores.items():
            values |= numbers_in(name, score)
        if collected and not overrides(self._trainer, "summarize"):
            raise Refused(f"{next(iter(collected))!r} is an ls.Collect, and the Trainer has no summarize to take it.")
        given = scores | collected | values
        seed_all(derive(self._trainer.seed, f"summarize {split}"), self._group.device)
        summary = self._trainer.summarize(split, dict(given))
        if not isinstance(summary, Mapping | None):
            raise Refused(f'summarize returned a {type(summary).__name__}. Return a dict, like {{"bleu": bleu}}.')
        for name, value in (summary or {}).items():
            if isinstance(value, Medium):
                media[f"{split}/{name}"] = value
            elif value is not given.get(name):
                if not (numbers := numbers_in(str(name), value)):
                    raise Refused(
                        f"summarize returned a {type(value).__name__} under {name!r}. Return numbers or media."
                    )
                values |= numbers
        if monitor and monitor.split == split and monitor.name not in values:
            found = f"monitor={self._trainer.monitor!r} names a metric that the evaluation does not return."
            raise Refused(f"{found} {suggest(monitor.name, values)}")
        return values
