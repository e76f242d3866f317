"""What the tests of sweeps share."""

import os
from pathlib import Path

import pytest
from toys import Toy

import lockstep as ls

RATES = [0.02, 1e-5, 0.1, 1e-4, 0.05, 3e-4, 0.01, 0.2, 1e-3]


class Four(Toy):
    train_for = "4ep"
    train_rows = 96
    val_rows = 40


class Told(Four):
    """Its loss at each evaluation is whatever `curve` says."""

    curve: list[float] = [1.0]  # noqa: RUF012

    def eval_step(self, model, batch):
        return {"loss": self.curve[min(max(self.progress.epoch, 1), len(self.curve)) - 1]}


def sweep(trainer, space, trials=None, **options):
    return ls.sweep(trainer, space, trials, **{"device": "cpu", **options})


def rows(result):
    """By number."""
    return sorted(result.table.to_pylist(), key=lambda row: row["trial"])


def column(result, name):
    return [row[name] for row in rows(result)]


def assert_same_sweep(result, expected, tolerance=1e-9):
    tables = [one.table.drop(["dir"]).to_pylist() for one in (result, expected)]
    for row, other in zip(*tables, strict=True):
        assert row == {n: pytest.approx(v, abs=tolerance) if isinstance(v, float) else v for n, v in other.items()}


def note(path, text="x"):
    """From any process."""
    with open(path, "a") as file:
        print(text, file=file)


def notes(path):
    return Path(path).read_text().split() if os.path.exists(path) else []


def once(name):
    """True for the first caller in any process."""
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True
