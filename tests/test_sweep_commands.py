"""Sweeps from the command line and from job files."""

import shlex
import sys
from typing import Any

import pytest
from scripts import write
from sweeps import Four, column
from toys import assert_close

import lockstep as ls
from lockstep import command_line
from lockstep.cluster.sweeps.notation import Choices, Range, parse
from lockstep.trainers.fields import Field


@pytest.mark.parametrize(
    ("kind", "text", "meaning"),
    [
        (float, "1e-4..1e-1", Range(1e-4, 0.1, True, False)),
        (float, "0.1..1", Range(0.1, 1, False, False)),
        (float, "0..1", Range(0, 1, False, False)),
        (float, "-1..-.5", Range(-1, -0.5, False, False)),
        (float, "0.1..0.5:log", Range(0.1, 0.5, True, False)),
        (int, "16..1024", Range(16, 1024, True, True)),
        (int, "16..1024:linear", Range(16, 1024, False, True)),
        (Any, "2..4", Range(2, 4, False, True)),
        (Any, "2..4.0", Range(2, 4, False, False)),
        (float, "1e-3..1e-1:3", Choices([1e-3, 1e-2, 1e-1], True)),
        (int, "1..3:5", Choices([1, 2, 3], True)),
        (int, "128,256", Choices([128, 256])),
        (int, "grid:128, 256", Choices([128, 256], True)),
        (str, "relu,gelu", Choices(["relu", "gelu"])),
        (str, '"a,b","c"', Choices(["a,b", "c"])),
        (float | None, "none,1", Choices([None, 1.0])),
        (bool, "true,false", Choices([True, False])),
        (Any, "mse,mae", Choices(["mse", "mae"])),
        (list[int], "[64,32],[16]", Choices([[64, 32], [16]])),
        (list[int], "64,32", None),
        (list[int], "[64,32]", None),
        (str, "../data", None),
        (float, "[0.1,0.2]", Choices([0.1, 0.2])),
        (float, "0.1", None),
    ],
)
def test_notation(kind, text, meaning):
    assert parse(text, Field("x", kind, None)) == meaning


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line, cls=Four, program=("python", "run.py")):
        words = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [program[-1], *words])
        monkeypatch.setattr(sys, "orig_argv", [*program, *words])
        ls.main(cls, device="cpu") if cls else command_line.lockstep()
        return capsys.readouterr().out

    return run


def test_the_display_names_the_scales_and_the_command_that_retrains_the_winner(command):
    class Needs(Four):
        width: int
        note: str = ""
        kind: Any = None

    output = command(
        "sweep lr=1e-4..1e-1 dropout=0..0.5 width=4,8 'kind=\"none\",\"1\"' 'note=[red]a b' trials=5 dir=s", Needs
    )
    assert "lr: 0.0001 to 0.1, log scale" in output and "dropout: 0 to 0.5, linear scale" in output
    result = ls.Sweep("s")
    assert f"retrain  {result.command}\n" in output and result.command.startswith("python run.py 'note=[red]a b' lr=")
    command(result.command.removeprefix("python run.py") + " dir=again", Needs)
    assert ls.Run("again").fields == result.best.fields
    assert_close(ls.Run("again").best.weights(), result.best.best.weights())
    assert f"{result.best.best.metrics['loss']:#.4g}" in command("evaluate dir=s", Needs)


def test_the_winner_of_a_population_is_replayed(command):
    command("sweep lr=1e-4..0.3 dropout=0..0.3 norm=false,true train_for=8ep seed=1 trials=4 stopping=pbt dir=s")
    assert ls.Sweep("s").command == "python run.py replay train_for=8ep seed=1 sweep=s"
    command("replay sweep=s dir=again")
    best = ls.Sweep("s").best
    assert_close(ls.Run(f"again/{best.folder.name}").best.weights(), best.best.weights())


def test_a_job_file(command, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write(
        "job.yaml",
        """
        trainer: sweeps.Four
        device: cpu
        optimizer: {type: SGD, momentum: 0.5}
        sweep:
          lr: 1e-3..1e-1
          optimizer.momentum: grid:0,0.9
          norm: [true, false]
          trials: 2
          stopping: none
          repeat: {seed: 0..1}
        """,
    )
    command("sweep job.yaml trials=4 norm=true dir=s", None, ["lockstep"])
    result = ls.Sweep("s")
    assert column(result, "optimizer.momentum") == [0, 0, 0.9, 0.9] * 2 and column(result, "seed") == [0, 1] * 4
    assert all(run.fields["norm"] and run.status == "finished" for run in result.runs)
    command(result.command.removeprefix("lockstep") + " dir=again", None, ["lockstep"])
    assert ls.Run("again").fields == result.best.fields


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep lrr=1e-4..1e-1", "Did you mean 'lr'"),
        ("sweep lr=0.1", "nothing to sweep"),
        ("sweep lr=0.1,fast", "lr='fast' is not valid"),
        ("sweep batch_size=1.5..9", "batch_size=1.5 is not valid"),
        ("sweep lr=0..1:log", "above zero"),
        ("sweep lr=0..1 trials=0", "trials='0' is not valid"),
        ("sweep lr=0..1 workers=1,2", "number of workers"),
        ("replay sweep=.", "not a sweep"),
    ],
)
def test_mistakes(command, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        command(line)
    assert message in capsys.readouterr().err


def test_the_live_leaderboard_shows_values_as_text(monkeypatch):
    import io

    from rich.console import Console

    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, width=100)
    monkeypatch.setattr("lockstep.trainers.sweeps.leaderboard.terminal", lambda: console)
    monkeypatch.setattr("lockstep.trainers.sweeps.leaderboard._REDRAW_SECONDS", 0)
    ls.sweep(Four(), {"description": ["[bold]a", "\x1b[31mb"]}, device="cpu")
    live = screen.getvalue().partition("Finished after")[0]
    assert any("[bold]a" in line and line.endswith("running") for line in live.splitlines())
    assert "\x1b[31m" not in screen.getvalue()
