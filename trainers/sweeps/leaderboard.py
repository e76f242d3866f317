"""What a person sees of a sweep: a line for each trial that ends, and the ranking."""

import json
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.live import Live
from rich.text import Text

from lockstep.trainers.display import format_path, format_time, terminal
from lockstep.trainers.sweeps.ledger import SweepRecord, Trial, ranked
from lockstep.trainers.sweeps.sweep import Sweep

_ROWS = 10
_REDRAW_SECONDS = 0.5


class Leaderboard:
    """On a terminal the ranking is live, below the lines."""

    def __init__(self, record: SweepRecord, trials: Sequence[Trial]) -> None:
        self._record, self._trials, self._monitor = record, trials, record.monitor
        console = terminal()
        self._live = console and Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._draw_at = 0.0

    def say(self, line: str) -> None:
        """Print a line as it is, never as markup."""
        if self._live:
            self._live.console.print(Text(line), soft_wrap=True)
        else:
            print(line, flush=True)

    def introduce(self, where: str, trials: int | None) -> None:
        record, method = self._record, self._record.method
        self.say(
            f"{record.trainer} in {where}: {'' if trials is None else f'{trials:,} '}trial{'s' * (trials != 1)} "
            f"for the best {record.fields['monitor']}, search={method['search']}, stopping={method['stopping']}"
        )
        repeated = {name: f"the mean over {values}" for name, values in method["repeat"].items()}
        for name, text in (record.space | repeated).items():
            self.say(f"  {name}: {text if len(text) < 200 else f'{text[:150]} ... {text[-40:]}'}")

    def summarise(self, ending: str, result: Sweep) -> None:
        lines = [f"{ending} after {format_time(self._record.seconds)}: {self.counts()}.", "", *self.ranking(), ""]
        if best := result.best:
            lines += [f"best     {format_path(best.dir)}", f"retrain  {result.command}"]
        for line in [*lines, f"tensorboard --logdir {shlex.quote(format_path(result.dir))}"]:
            self.say(line)

    def ended(self, trial: Trial) -> None:
        values = " ".join(f"{name}={_short(value)}" for name, value in trial.values.items())
        value = trial.metrics.get(self._monitor.key)
        result = trial.cause or ("" if value is None else f"{self._monitor.key} {value:#.4g}")
        self.say(f"trial {trial.number:<4} {trial.status:<8} epoch {round(trial.epoch, 2):<4g} {values}  {result}")

    def draw(self) -> None:
        """May be called at any rate."""
        if self._live and time.monotonic() > self._draw_at:
            if not self._live.is_started:
                self._live.start()
                self._live.console.show_cursor()  # A killed sweep could not bring it back.
            lines = [
                "",
                *self.ranking()[: max(0, self._live.console.height - 4)],
                f"{self.counts()}, after {format_time(self._record.seconds)}",
            ]
            self._live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
            self._draw_at = time.monotonic() + _REDRAW_SECONDS

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def counts(self) -> str:
        counts = Counter(trial.status for trial in self._trials)
        order = ("finished", "stopped", "failed", "running", "waiting")
        return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status]) or "No trials"

    def ranking(self) -> list[str]:
        """The best settings, each by its best trial."""
        key, repeat = self._monitor.key, self._record.method["repeat"]
        rows: dict[int, dict[str, str]] = {}
        for trial, mean in ranked(self._trials, self._monitor):
            if len(rows) == _ROWS:
                break
            value = mean if repeat else trial.metrics.get(key)
            rows.setdefault(
                trial.setting,
                {
                    " trial": str(trial.number),
                    f" mean {key}" if repeat else f" {key}": "" if value is None else f"{value:#.4g}",
                    **{name: _short(value) for name, value in trial.values.items() if name not in repeat},
                    " epoch": f"{round(trial.epoch, 2):g}",
                    " status": trial.status,
                },
            )
        return _aligned(list(rows.values()))


def _short(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    text = f"{value:.4g}" if isinstance(value, float) else value if is_plain else json.dumps(value)
    return text if len(text) <= 40 else f"...{text[-37:]}"


def _aligned(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """A name of the table's own begins with a space, so that no field has it."""
    header = {name: name.strip() for row in rows for name in row}
    widths = {name: max(cell_len(row.get(name, "")) for row in (header, *rows)) for name in header}
    return [
        "  ".join((cell := row.get(name, "")) + " " * (widths[name] - cell_len(cell)) for name in header).rstrip()
        for row in (header, *rows)
    ]
