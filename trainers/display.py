"""What a person sees: a line for each evaluation, and on a terminal one live line below them."""

import io
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lockstep.trainers.control import Pulse
from lockstep.trainers.events import Advanced, Event, Logged, Started
from lockstep.trainers.ranking import metric_key

_PLAIN_SECONDS = 30.0


class Display:
    """Draws only when told something, so it keeps out of the way of a debugger's prompt."""

    def __init__(self, total_steps: int, quiet: bool = False) -> None:
        self._total, self._quiet = total_steps, quiet
        self._recent: deque[Advanced] = deque(maxlen=120)
        self._printed_at = -math.inf
        self._live: Live | None = None
        self._console = None if quiet else terminal()

    def say(self, line: str) -> None:
        """Print a line as it is, never as markup."""
        if self._live:
            self._live.console.print(Text(line), soft_wrap=True)
        elif not self._quiet:
            print(line, flush=True)

    def show(self, event: Event) -> None:
        if self._quiet:
            return
        if isinstance(event, Started):  # New workers have another speed, and another host has another clock.
            self._recent.clear()
        elif isinstance(event, Advanced):
            self._advance(event)
        elif isinstance(event, Logged) and event.is_evaluation:
            metrics = {metric_key(s, name): v for s, values in event.splits.items() for name, v in values.items()}
            speed = "" if self._console or self._recent[0].step == event.step else f"  |  train {self._status()}"
            self._say_plain(f"epoch {round(event.epoch, 2):<4g} {self._steps()}  {format_metrics(metrics)}{speed}")

    def pulse(self, note: str = "") -> Pulse | None:
        """What it shows, for other terminals."""
        if self._quiet:
            return None
        step, pace = (self._recent[-1].step, self._pace()) if self._recent else (None, None)
        speed, left = pace or (None, None)
        return Pulse(step, self._total, speed, left, time.time(), note)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _advance(self, event: Advanced) -> None:
        before = self._recent[-1] if self._recent else None
        self._recent.append(event)
        if before and event.skipped and not before.skipped:
            self.say(f"Skipped a step by step {event.step}: its loss or gradient was non-finite.")
        if before is None:
            self._printed_at = event.clock
        if self._console:
            self._draw(self._console, event)
        elif event.clock > self._printed_at + _PLAIN_SECONDS:
            self._say_plain(f"{self._steps()}  {self._status()}")

    def _draw(self, console: Console, event: Advanced) -> None:
        row = Table.grid(padding=(0, 2))
        row.add_column(width=max(4, min(24, console.width - 80)))
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(self._total, event.step), Text(f"{self._steps()}  {self._status()}"))
        if not self._live:
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._live.start()
            console.show_cursor()  # A killed run could not bring it back.
        self._live.update(row, refresh=True)

    def _say_plain(self, line: str) -> None:
        self._printed_at = self._recent[-1].clock
        self.say(line)

    def _steps(self) -> str:
        return f"step {self._recent[-1].step:>{len(str(self._total))}}/{self._total}"

    def _pace(self) -> tuple[float, float] | None:
        """Samples a second, and the seconds left."""
        first, last = self._recent[0], self._recent[-1]
        seconds = last.clock - first.clock
        if last.step == first.step or seconds <= 0:
            return None
        return (last.samples - first.samples) / seconds, (self._total - last.step) * seconds / (last.step - first.step)

    def _status(self) -> str:
        first, last = self._recent[0], self._recent[-1]
        if not (pace := self._pace()):
            return "starting"
        parts = [
            f"loss {last.loss:.4g}",
            format_speed(pace[0]),
            f"data wait {(last.waited - first.waited) / (last.clock - first.clock):.0%}",
            f"{format_time(pace[1])} left",
        ]
        return "  ".join(parts + [f"{last.skipped} skipped"] * bool(last.skipped))


def terminal() -> Console | None:
    """The console, if lines on it can be redrawn."""
    console = Console()
    return console if sys.stdout.isatty() and console.is_interactive and not console.is_jupyter else None


@contextmanager
def printing_to(say: Callable[[str], None]) -> Iterator[None]:
    """Pass on each line that user code prints."""
    with redirect_stdout(_Lines(say)), redirect_stderr(_Lines(say)):
        yield


class _Lines(io.TextIOBase):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._rest = say, ""

    def fileno(self) -> int:
        return 2  # What is written past Python goes where the process's errors do.

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            self._say(line)
        return len(text)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:#.4g}" for name, value in metrics.items())


def format_speed(speed: float) -> str:
    return f"{speed:,.{0 if speed >= 10 else 2}f} samples/s"


def format_time(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def format_path(path: str) -> str:
    """Relative to the working directory where it lies below it."""
    return path.removeprefix(os.getcwd() + os.sep)
