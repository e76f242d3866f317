"""The engine: the same loop in the caller's process and on every Ray Train worker."""

import copy
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from lockstep.datasets import generators
from lockstep.datasets.errors import Refused, RunFailed, suggest
from lockstep.datasets.feed import Seat, Share, Supply, open_feeds
from lockstep.datasets.splits import Split
from lockstep.trainers import codec, precision
from lockstep.trainers.durations import Duration
from lockstep.trainers.events import Advanced, Event, Link, Logged, Snapshot, Started
from lockstep.trainers.group import Group
from lockstep.trainers.learner import Learner
from lockstep.trainers.means import Sums, means, read_back, to_floats
from lockstep.trainers.options import Options
from lockstep.trainers.ranking import Metrics, Monitor, metric_key
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.standing import Standing
from lockstep.trainers.stepper import Outcome, Stepper
from lockstep.trainers.trainer import Progress, Trainer, plan

MOST_SKIPS_IN_A_ROW = 20
_REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class Resume:
    """A checkpoint to continue from."""

    standing: Standing
    files: dict[str, bytes]


class Loop:
    """One rank's part in a run."""

    def __init__(
        self, trainer: Trainer, options: Options, splits: Mapping[str, Split], supply: Supply, group: Group, link: Link
    ) -> None:
        assert trainer.micro_batch is not None
        self._trainer, self._group, self._link = trainer, group, link
        seat = Seat(trainer.micro_batch, group.rank, group.size)
        self._feeds = open_feeds(splits, supply, seat, trainer.seed, group.device)
        self._order, self._total = plan(trainer, splits["train"])
        self._log_every, self._eval_every, self._save_every = map(
            Duration.parse, (options.log_every, trainer.eval_every, options.save_every)
        )
        monitor = trainer.monitor and Monitor.parse(trainer.monitor)
        self._monitor = monitor if monitor and monitor.split in splits else None
        self._standing = Standing(self._total)
        self._unread: list[Outcome] = []
        self._loss = math.nan
        self._waited = 0.0
        self._stepper: Stepper | None = None

    @property
    def passes(self) -> int:
        """Forward passes so far. May be read from another thread."""
        return self._stepper.passes if self._stepper else 0

    def run(self, resume: Resume | None) -> str | None:
        """Train to the end, and say what ended it. None means that a stop was requested."""
        device = self._group.device
        with generators.borrowed(self._trainer.seed, device), precision.matmuls(self._trainer.precision, device):
            vars(self._trainer)["_progress"] = Progress(0, self._total, self._order)
            self._learner = Learner(self._trainer, self._group)
            if resume:
                self._restore(resume)
            self._stepper = Stepper(self._learner, self._group)
            self._trainer._sealed = True
            self._send(Started(self._standing.step))
            shares = self._feeds["train"].steps(self._order, self._standing.step, self._total)
            with torch.enable_grad(), ExitStack() as stack:
                for feed in self._feeds.values():
                    stack.callback(feed.close)
                stack.callback(shares.close)
                return self._train(self._stepper, shares)

    def _train(self, stepper: Stepper, shares: Iterator[Share]) -> str | None:
        standing, order = self._standing, self._order
        self._report(time.perf_counter())
        self._save_at = time.perf_counter() + self._save_every.seconds
        stopped = standing.owes_evaluation and self._evaluate_and_save(stepper, stop=False)

        while not stopped and not standing.ending(self._total, self._trainer.patience):
            log_at, evaluate_at, save_at = (
                min(cadence.next_after(standing.step, order), self._total)
                for cadence in (self._log_every, self._eval_every, self._save_every)
            )
            wishes = Wishes()
            while standing.step < min(log_at, evaluate_at, save_at) and not any(wishes):
                before = time.perf_counter()
                share = next(shares)
                now = time.perf_counter()
                self._waited += now - before
                outcome = stepper.train(standing.step, share, self._wishes(now))
                standing.step += 1
                wishes = outcome.wishes
                self._unread.append(outcome)
                if now > self._report_at or outcome.updated is False:
                    self._report(time.perf_counter())

            stopped = wishes.stop
            if standing.step == log_at:
                self._log()
            if standing.step == evaluate_at:
                stopped = self._evaluate_and_save(stepper, stopped)
            elif standing.step == save_at or any(wishes):
                self._save({})
        return standing.ending(self._total, self._trainer.patience)

    def _wishes(self, now: float) -> Wishes:
        # Clocks differ between ranks, so rank 0's decides.
        save = now > self._save_at and self._group.rank == 0
        if save:
            self._save_at = math.inf
        return Wishes(self._link.stop_requested(), save)

    def _evaluate_and_save(self, stepper: Stepper, stop: bool) -> bool:
        """Says whether the run is to stop. If so, the evaluation is left for the next start."""
        self._report(time.perf_counter())
        results, failure = (None, None) if stop else self._evaluate(stepper)
        self._standing.owes_evaluation = results is None
        metrics = {metric_key(split, k): v for split, values in (results or {}).items() for k, v in values.items()}
        if results:
            if self._monitor:
                self._standing.count_evaluation(metrics, self._monitor)
            if self._standing.ending(self._total, self._trainer.patience):
                self._log()
            self._send_values(results)
        self._save(metrics)
        if results is None:  # No rank raises before the checkpoint is safe.
            self._link.wait_until_saved()
            self._group.any(False)
        if failure:
            raise failure
        return results is None

    def _evaluate(self, stepper: Stepper) -> tuple[dict[str, dict[str, float]] | None, Exception | None]:
        """The metrics of each evaluation set, unless a stop or an error on any rank cuts it short.

        This rank's error is handed back, so that the training done so far can be saved first.
        """
        results = {}
        for split in [name for name in self._feeds if name != "train"]:
            sums: Sums = {}
            cut_short, failure = False, None
            with stepper.evaluating():
                try:
                    for micro_batch in self._feeds[split].once():
                        if cut_short := self._link.stop_requested():
                            break
                        stepper.evaluate(split, micro_batch, sums)
                except Exception as error:
                    cut_short, failure = True, error
            if self._group.any(cut_short):
                return None, failure
            results[split] = means(self._group.sum_totals(read_back([sums])))
        if self._monitor and self._monitor.name not in (names := results[self._monitor.split]):
            found = f"monitor={self._trainer.monitor!r} names a metric that the evaluation does not return."
            return None, Refused(f"{found} {suggest(self._monitor.name, names)}")
        return results, None

    def _read_outcomes(self) -> None:
        """Count the steps taken since the last call. On a GPU, only this makes the host wait for them."""
        standing = self._standing
        outcomes, self._unread = self._unread, []
        updated = to_floats([outcome.updated for outcome in outcomes])
        for flag in updated:
            standing.count_step(bool(flag))
            if standing.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW or standing.skipped >= self._total:
                raise RunFailed(
                    f"The loss or its gradient was non-finite (NaN or infinite) in {standing.skipped_in_a_row} "
                    f"steps in a row, by step {standing.step}. Lower lr, set clip, or look for NaN in the data: "
                    f"ls.batch(trainer, {standing.step - 1}) gives the last batch."
                )
        if fresh := read_back(outcome.sums for outcome, flag in zip(outcomes, updated, strict=True) if flag):
            self._loss = means(fresh)["loss"]
            standing.unlogged = read_back([standing.unlogged, fresh])

    def _report(self, now: float) -> None:
        self._read_outcomes()
        self._report_at = now + _REPORT_SECONDS
        step = self._standing.step
        self._send(
            Advanced(step, self._order.samples_after(step), self._loss, self._standing.skipped, now, self._waited)
        )

    def _log(self) -> None:
        self._read_outcomes()
        standing = self._standing
        values = means(self._group.sum_totals(standing.unlogged))
        if values:
            values.setdefault("lr", self._learner.updater.last_lr)
        if standing.unlogged_skips:
            values["skipped"] = standing.unlogged_skips
        standing.unlogged, standing.unlogged_skips = {}, 0
        if values:
            self._send_values({"train": values})

    def _save(self, metrics: Metrics) -> None:
        self._read_outcomes()
        unlogged = self._group.sum_totals(self._standing.unlogged)
        if self._group.rank == 0:
            self._link.wait_until_saved()
            standing = dataclasses.replace(self._standing, unlogged=unlogged)
            self._link.send(Snapshot(standing, metrics, self._learner.snapshot()))
            self._save_at = time.perf_counter() + self._save_every.seconds

    def _restore(self, resume: Resume) -> None:
        self._learner.restore(codec.unpack(resume.files), resume.standing.total_steps)
        resume.files.clear()  # They would otherwise stay in memory for the whole run.
        self._learner.set_step(resume.standing.step)
        self._standing = copy.deepcopy(resume.standing)
        self._standing.total_steps = self._total
        if self._group.rank:
            self._standing.unlogged = {}  # They were summed over the ranks, so only one may hold them.

    def _send_values(self, splits: dict[str, dict[str, float]]) -> None:
        step = self._standing.step
        self._send(Logged(step, self._order.samples_after(step) / self._order.rows, time.time(), splits))

    def _send(self, event: Event) -> None:
        if self._group.rank == 0:
            self._link.send(event)
