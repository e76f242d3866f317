"""Reads what the steps came to, and tells the run directory, the display and the hooks."""

import math
import time
from collections.abc import Mapping

from lockstep.trainers.events import Advanced, Event, Link, Logged, Measured, Shown
from lockstep.trainers.forecast import MOST_STEPS_AHEAD
from lockstep.trainers.group import Group
from lockstep.trainers.hooks import Hooks
from lockstep.trainers.learner import Diverged, Learner
from lockstep.trainers.means import means, read_back, to_floats, total_loss
from lockstep.trainers.media import Medium
from lockstep.trainers.meter import Meter
from lockstep.trainers.standing import Standing
from lockstep.trainers.stepper import Outcome

MOST_SKIPS_IN_A_ROW = 20
_REPORT_SECONDS = 0.5
_MEASURE_SECONDS = 5.0


class Reporter:
    """On every rank, though only rank 0 sends."""

    def __init__(self, learner: Learner, standing: Standing, hooks: Hooks, group: Group, link: Link) -> None:
        self._updaters, self._order = learner.updaters, learner.trainer.progress.order
        self._standing, self._hooks, self._group, self._link = standing, hooks, group, link
        self._unread: list[Outcome] = []
        self._loss = math.nan
        self._since_evaluation: dict[str, tuple[float, float]] = {}
        self._waited = self._report_at = 0.0
        self.meter = Meter(group, self._order.samples_after(standing.step))

    def add(self, outcome: Outcome, now: float, waited: float) -> None:
        """After each step."""
        self._unread.append(outcome)
        self._waited += waited
        self.meter.add("data", waited)
        if now > self._report_at or outcome.updated is False or len(self._unread) >= MOST_STEPS_AHEAD:
            self.report()

    def read_outcomes(self) -> None:
        """Count the steps taken since the last call. On a GPU, only this makes the host wait for them."""
        standing = self._standing
        outcomes, self._unread = self._unread, []
        updated = list(map(bool, to_floats([outcome.updated for outcome in outcomes])))
        self._updaters[0].catch_up(updated)
        for flag in updated:
            standing.count_step(flag)
            in_a_row = max(standing.skipped_in_a_row, *(updater.skips_in_a_row for updater in self._updaters))
            if in_a_row >= MOST_SKIPS_IN_A_ROW or standing.skipped >= standing.total_steps:
                raise Diverged(
                    f"The loss or its gradient was non-finite (NaN or infinite) in {in_a_row} "
                    f"steps in a row, by step {standing.step}. Lower lr, set clip or rollbacks, or look for NaN in "
                    f"the data: ls.batch(trainer, {standing.step - 1}) gives the last batch."
                )
        if fresh := read_back(outcome.sums for outcome, flag in zip(outcomes, updated, strict=True) if flag):
            self._loss = self._means(fresh).get("loss", self._loss)
            standing.unlogged = read_back([standing.unlogged, fresh])
            self._since_evaluation = read_back([self._since_evaluation, fresh])

    def report(self, evaluating: bool = False) -> None:
        """To the display: the loss of the last moments or, for an evaluation's line, since the one before."""
        self.read_outcomes()
        if evaluating:
            self._loss, self._since_evaluation = self._means(self._since_evaluation).get("loss", self._loss), {}
        now, step = time.perf_counter(), self._standing.step
        self._report_at = now + _REPORT_SECONDS
        self.send(
            Advanced(step, self._order.samples_after(step), self._loss, self._standing.skipped, now, self._waited)
        )
        if self.meter.seconds > _MEASURE_SECONDS:
            self.measure()

    def measure(self, **values: float) -> None:
        """Send these values, or else the meter's."""
        values = values or self.meter.read(self._order.samples_after(self._standing.step))
        self.send(Measured(*self._moment(), values))

    def log_training(self) -> None:
        """The means since the last call. Every rank must call it."""
        self.read_outcomes()
        standing = self._standing
        if values := self._means(self._group.sum_totals(standing.unlogged)):
            for updater in self._updaters:
                values.setdefault(f"{updater.prefix}lr", updater.pacer.last_lr)
        if standing.unlogged_skips:
            values["skipped"] = standing.unlogged_skips
        standing.unlogged, standing.unlogged_skips = {}, 0
        if values:
            self.log({"train": values})

    def log(self, splits: dict[str, dict[str, float]], is_evaluation: bool = False) -> None:
        self._send_values(splits, is_evaluation)
        for split, values in splits.items():
            self.call_hooks("after_log", split, dict(values))

    def call_hooks(self, moment: str, *arguments: object) -> None:
        self._hooks.call(moment, *arguments)
        self.show()

    def show(self, media: Mapping[str, Medium] = {}) -> None:
        """These, and whatever the hooks have logged."""
        values, logged = self._hooks.take_logged()
        if values:
            self._send_values({"hooks": values}, False)
        for name, medium in {**media, **logged}.items():
            self.send(Shown(self._standing.step, name, medium.suffix, medium.data))

    def send(self, event: Event) -> None:
        if self._group.rank == 0:
            self._link.send(event)

    def _means(self, totals: Mapping[str, tuple[float, float]]) -> dict[str, float]:
        values = means(totals, of_nothing=None)
        return total_loss(values, [updater.prefix for updater in self._updaters]) | values

    def _send_values(self, splits: dict[str, dict[str, float]], is_evaluation: bool) -> None:
        self.send(Logged(*self._moment(), splits, is_evaluation))

    def _moment(self) -> tuple[int, float, float]:
        step = self._standing.step
        return step, self._order.samples_after(step) / self._order.epoch_rows, time.time()
