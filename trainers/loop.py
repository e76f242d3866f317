"""The engine: the same loop in the caller's process and on every Ray Train worker."""

import copy
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import Feed, Share
from lockstep.trainers import codec, layout
from lockstep.trainers.checkpoints import name_at
from lockstep.trainers.durations import Duration
from lockstep.trainers.evaluator import Evaluator, Verdict
from lockstep.trainers.events import Snapshot, Started
from lockstep.trainers.hooks import Hooks
from lockstep.trainers.learner import Diverged, Learner
from lockstep.trainers.packer import LARGE_BYTES, Packer
from lockstep.trainers.profiling import Profiler
from lockstep.trainers.ranking import Metrics, Monitor
from lockstep.trainers.replicas import Wishes
from lockstep.trainers.reporter import Reporter
from lockstep.trainers.standing import Standing
from lockstep.trainers.stepper import Outcome, Stepper
from lockstep.trainers.tasks import Rank
from lockstep.trainers.trainer import pass_rows

if TYPE_CHECKING:
    from lockstep.trainers.training import Resume, Training


@dataclass(frozen=True)
class Rollback:
    """The run diverged, and may go back."""

    step: int
    cause: str


class Loop:
    """One rank's part in a run. `run` takes its steps; a pack of trials calls the other methods in the same way."""

    def __init__(self, task: Training, rank: Rank, feeds: Mapping[str, Feed]) -> None:
        trainer, group, options = rank.trainer, rank.group, task.options
        self._task, self._trainer, self._group, self._link, self._feed = task, trainer, group, rank.link, feeds["train"]
        self._order, self._total = trainer.progress.order, trainer.progress.total_steps
        self._end = min(self._total, task.rehearsal.last_step) if task.rehearsal else self._total
        self._log_every, self._eval_every, self._save_every = map(
            Duration.parse, (options.log_every, trainer.eval_every, options.save_every)
        )
        self._keep_every = Duration.parse(options.keep_every) if options.keep_every else None
        self._first_eval = (
            Duration.parse(trainer.first_eval, zero=True).steps(self._order) if trainer.first_eval else None
        )
        monitor = trainer.monitor and Monitor.parse(trainer.monitor)
        self._monitor = monitor if monitor and monitor.split in feeds else None

        self.learner = Learner(trainer, group, task.initial, options.shard)
        if not self._monitor and any(updater.pacer.needs_monitor for updater in self.learner.updaters):
            raise Refused("A plateau schedule follows the value of monitor. Set monitor, and give its evaluation set.")
        self.hooks = Hooks(self.learner, group, task.dir)
        self.standing = (
            self._restore(task.resume) if task.resume else Standing(self._total, owes_evaluation=self._first_eval == 0)
        )
        evaluated = {name: feed for name, feed in feeds.items() if name != "train"}
        self.evaluator = Evaluator(self.learner, evaluated, group, rank.link.stop_requested)
        self._reporter = Reporter(self.learner, self.standing, self.hooks, group, rank.link)
        self._watches_steps = self.hooks.watch("after_step")
        self._part = codec.Part(group.rank, group.size) if self.learner.shards else codec.WHOLE
        self._saves = group.rank == self._part.rank
        self._packer = Packer(group.device, self._part)
        is_large = sum(weight.nbytes for weight in self.learner.modules.parameters()) >= LARGE_BYTES
        self._prepares_to_save = is_large and self._saves
        self.stopped = False
        trainer._sealed = True

    def run(self, goes_on: Callable[[], bool]) -> str | Rollback | None:
        standing, stepper = self.standing, self._stepper()
        profiler = Profiler(None if self._group.rank else self._task.options.profile, self._link)
        try:
            self.begin()
            evaluated = True
            with closing(self._feed.steps(self._order, standing.step, self._end)) as shares, profiler:
                while self.has_steps and (not evaluated or goes_on()):
                    with profiler.step(standing.step):
                        before = time.perf_counter()
                        share = next(shares)
                        now = time.perf_counter()
                        outputs: dict[str, Any] | None = {} if self._watches_steps else None
                        outcome = stepper.train(standing.step, share, self.wishes(now), outputs)
                        evaluated = self.count(outcome, now, now - before, share, outputs)
        except Diverged as error:
            if len(standing.rollbacks) >= self._trainer.rollbacks:
                raise
            return Rollback(standing.step, str(error))
        return self.finish()

    def begin(self) -> None:
        """All that comes before the first step."""
        standing, resume = self.standing, self._task.resume
        if not standing.owes_evaluation:
            with self._reporter.meter.timing("evaluation"):
                self._try_evaluating()
        self._reporter.send(Started(dict(self._feed.pads), pass_rows(self._trainer)))
        self._reporter.measure(workers=self._group.size)
        self._reporter.call_hooks("before_training")
        self._reporter.report()
        self._save_time = time.perf_counter() + self._save_every.seconds
        if resume and resume.skip_to is not None:
            self._reporter.log({"train": {"rolled_back": resume.skip_to - resume.standing.step}})
        if resume and not resume.is_fork and resume.skip_to is None:
            self._reporter.call_hooks("after_checkpoint", self._checkpoint_path())
        elif not standing.owes_evaluation and (resume or self._task.options.keep_initial or self._trainer.rollbacks):
            self._save({}, is_sound=True)
        self.stopped = standing.owes_evaluation and self._evaluate_and_save(stop=False)
        self._look_ahead()

    @property
    def has_steps(self) -> bool:
        return not self.stopped and not self._is_at_end

    @property
    def needs_only_means(self) -> bool:
        """Whether the coming step ends with an evaluation, of the weights as they are, that no hook looks into."""
        is_due = self.standing.step + 1 == self._evaluate_at
        return is_due and not self.learner.average and not self.hooks.watch("after_eval_batch")

    def wishes(self, now: float) -> Wishes:
        """Before each step."""
        # Clocks differ between ranks, so rank 0's decides.
        save = now > self._save_time and self._group.rank == 0
        if save:
            self._save_time = math.inf
        return Wishes(self._link.stop_requested(), save)

    def count(self, outcome: Outcome, now: float, waited: float, share: Share, outputs: Any = None) -> bool:
        """After each step: does whatever is due. Says whether that was an evaluation."""
        standing, reporter, wishes = self.standing, self._reporter, outcome.wishes
        step = standing.step = standing.step + 1
        reporter.add(outcome, now, waited)
        if self._watches_steps:
            reporter.call_hooks("after_step", share.micro_batches[0].columns, outputs)
        if self._prepares_to_save:  # Only now has the optimizer its state.
            self._prepares_to_save = False
            with suppress(Diverged):  # That is for all ranks to find together.
                self._packer.prepare(self._state())
        if step < self._busy_at and not any(wishes):
            return False

        self.stopped = wishes.stop
        if step == self._log_at:
            reporter.log_training()
        if step == self._epoch_at:
            reporter.call_hooks("after_epoch")
        if evaluates := step == self._evaluate_at:
            self.stopped = self._evaluate_and_save(wishes.stop)
        elif step == self._save_at or any(wishes):
            self._save({})
        self._look_ahead()
        return evaluates

    def finish(self) -> str | None:
        """Says what ended the run, unless it was stopped."""
        self._reporter.call_hooks("after_training")
        self._reporter.measure()
        return self._ending()

    def _stepper(self) -> Stepper:
        learner, group = self.learner, self._group
        if not self._task.options.compile:
            return (layout.ChannelsLast if layout.helps(learner) else Stepper)(learner, group)
        from lockstep.trainers.capturing import Captured, Compiled  # The compiler takes seconds to import.

        if learner.parameters[0].is_cpu:
            return Compiled(learner, group, self._feed.shapes_vary)
        return Captured(learner, group, self._feed.shapes_vary, self._watches_steps)

    def _look_ahead(self) -> None:
        epoch = self._order.steps_per_epoch
        self._log_at, self._evaluate_at = self._due(self._log_every), self._evaluation_due()
        self._save_at = min(self._due(every) for every in (self._save_every, self._keep_every) if every)
        self._epoch_at = (self.standing.step // epoch + 1) * epoch
        self._busy_at = min(self._log_at, self._evaluate_at, self._save_at, self._epoch_at)
        self._is_at_end = bool(self._ending())

    def _ending(self) -> str | None:
        return self.standing.ending(self._end, self._trainer.patience)

    def _due(self, cadence: Duration) -> int:
        return min(cadence.next_after(self.standing.step, self._order), self._end)

    def _evaluation_due(self) -> int:
        is_first = self._first_eval is not None and self.standing.step < self._first_eval
        return min(self._first_eval or 0, self._end) if is_first else self._due(self._eval_every)

    def _try_evaluating(self) -> None:
        """So that a fault shows now. A summary may fail for want of rows, so a whole evaluation must confirm it."""
        with self.learner.evaluating(), warnings.catch_warnings(action="ignore"):  # Metrics warn of too few rows.
            if self._group.any(bool(self.evaluator.run(self._monitor, most=1).failure)):
                self.learner.check_shapes()
                self._raise_together(self.evaluator.run(self._monitor))

    def _evaluate_and_save(self, stop: bool) -> bool:
        """Says whether the run is to stop. If so, the evaluation is left for the next start."""
        standing, reporter = self.standing, self._reporter
        reporter.report(evaluating=True)
        if self._trainer.rollbacks and (divergence := self.learner.divergence()):
            raise divergence
        with reporter.meter.timing("evaluation"):
            verdict = Verdict(False) if stop else self._evaluate()
        standing.owes_evaluation = not verdict.is_whole
        if verdict.splits:
            if self._monitor:
                standing.count_evaluation(verdict.metrics, self._monitor)
            if self._ending():
                reporter.log_training()
            for updater in self.learner.updaters:
                updater.evaluated(verdict.metrics)
            reporter.log(verdict.splits, is_evaluation=True)
        reporter.show(verdict.media)
        in_trouble = standing.skipped_in_a_row or any(updater.skips_in_a_row for updater in self.learner.updaters)
        is_sound = not in_trouble and math.isfinite(verdict.metrics.get("loss", 0))
        self._save(verdict.metrics, is_sound=(is_sound and verdict.is_whole) or not standing.step)
        if not verdict.is_whole:
            self._link.wait_until_saved()
            self._raise_together(verdict)
        return not verdict.is_whole

    def _evaluate(self) -> Verdict:
        hooks, rehearsal = self.hooks, self._task.rehearsal
        undo = hooks.undo_point()
        watcher = (lambda *seen: hooks.call("after_eval_batch", *seen)) if hooks.watch("after_eval_batch") else None
        with self.learner.evaluating():
            verdict = self.evaluator.run(self._monitor, watcher, rehearsal.eval_micro_batches if rehearsal else None)
            try:
                if verdict.is_whole:
                    hooks.call("after_evaluation", dict(verdict.metrics))
            except Exception as error:
                verdict.failure = error
        if self._group.any(bool(verdict.failure)) or not verdict.is_whole:
            undo()
            return Verdict(False, verdict.failure)
        return verdict

    def _raise_together(self, verdict: Verdict) -> None:
        """No rank raises before the others are here, and so before a checkpoint is safe."""
        self._group.any(False)
        if verdict.failure:
            raise verdict.failure

    def _save(self, metrics: Metrics, is_sound: bool = False) -> None:
        self._reporter.read_outcomes()
        with self._reporter.meter.timing("saving"):
            self._send_snapshot(metrics, is_sound)
        self._save_time = time.perf_counter() + self._save_every.seconds

    def _send_snapshot(self, metrics: Metrics, is_sound: bool) -> None:
        standing, step = self.standing, self.standing.step
        unlogged = self._group.sum_totals(standing.unlogged)
        # Where a run goes back to, and from, must not depend on when it happened to save.
        if self._saves and not (self._trainer.rollbacks and self.learner.divergence()):
            self._link.wait_until_saved()
            marks: dict[str, Any] = {"is_permanent": self._is_permanent(step), "is_sound": is_sound}
            standing = dataclasses.replace(
                standing, unlogged=unlogged, samples=self._order.samples_after(step), **marks
            )
            self._link.send(Snapshot(standing, metrics, self._packer.pack(self._state()), *self._part))
            if self.hooks.watch("after_checkpoint"):
                self._link.wait_until_saved()
                self._reporter.call_hooks("after_checkpoint", self._checkpoint_path())

    def _state(self) -> dict[str, Any]:
        return self.learner.state() | {"hooks": self.hooks.state_dict(), "attributes": self._task.attributes}

    def _is_permanent(self, step: int) -> bool:
        if not step:
            return self._task.options.keep_initial
        return self._keep_every is not None and self._keep_every.next_after(step - 1, self._order) == step

    def _checkpoint_path(self) -> str:
        return f"{self._task.dir}/{name_at(self.standing.step)}"

    def _restore(self, resume: Resume) -> Standing:
        state, standing = self.learner.unpack(resume.files), copy.deepcopy(resume.standing)
        resume.files.clear()  # They would otherwise stay in memory for the whole run.
        if resume.is_fork:
            self.learner.fork(state, standing.step)
        else:
            self.learner.resume(state, standing.total_steps)
            self.hooks.load_state_dict(state.get("hooks", {}))
        if resume.skip_to is not None:
            for updater in self.learner.updaters:
                for _ in range(standing.step, resume.skip_to):
                    updater.pacer.advance(False)
            standing.rollbacks.append([standing.step, resume.skip_to])
            standing.step, standing.owes_evaluation = resume.skip_to, resume.skip_to >= self._end
        self.learner.set_step(standing.step)
        standing.total_steps = self._total
        if self._group.rank:
            standing.unlogged = {}  # They were summed over the ranks, so only one may hold them.
        return standing
