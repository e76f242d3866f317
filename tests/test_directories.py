"""The rules for starting in a directory."""

import importlib
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from samples import Drawn, Episodic, toy, toy_files
from scripts import TESTS, write
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, here, plain_loop, rows, shown, values

import lockstep as ls
from lockstep.trainers.continuation import choose_micro_batch


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_with_no_dir_every_start_makes_a_new_one():
    dirs = {fit_here(Toy(train_for="1step")).dir for _ in range(3)}
    assert dirs == {str(path.absolute()) for path in Path("runs").iterdir()}
    assert len(dirs) == 3


def test_a_finished_run_is_not_trained_again_even_after_a_move(capsys):
    before = fit_here(Toy(), dir="r").history
    os.rename("r", "moved [here]")
    assert fit_here(Toy(), dir=Path("moved [here]")).history.equals(before)
    output = capsys.readouterr().out
    assert "Nothing to do" in output and "tensorboard --logdir 'moved [here]/tensorboard'" in output


class OtherData(Toy):
    def build_data(self):
        return {**super().build_data(), "val": rows(11, 5)}


class OtherModel(Toy):
    def build_model(self):
        return torch.nn.Linear(6, 3)


class OtherOptimizer(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)


class NewField(Toy):
    extra: int = 1


@pytest.mark.parametrize(
    ("trainer", "difference"),
    [
        (Toy(lr=0.5, seed=3), "lr: 0.02 -> 0.5\n  seed: 0 -> 3"),
        (Toy(train_for="2ep"), "train_for: '3ep' -> '2ep'"),
        (Toy(micro_batch=4), "micro_batch: 12 -> 4"),
        (Toy(monitor=None), "monitor: 'loss:min' -> None"),
        (NewField(extra=2), "extra: 1 -> 2"),
        (OtherData(), "'val' data: 11 rows"),
        (OtherOptimizer(train_for="4ep"), "trained with AdamW, and the Trainer now builds SGD"),
        (OtherModel(train_for="4ep"), "model no longer fits"),
    ],
)
def test_a_change_that_would_rewrite_the_past_is_refused(trainer, difference):
    fit_here(Toy(), dir="r")
    before = contents("r")
    with pytest.raises(ls.Refused, match=difference):
        fit_here(trainer, dir="r")
    assert contents("r") == before


def test_allowed_changes():
    fit_here(Toy(train_for="7step"), dir="r")
    run = fit_here(NewField(patience=9, eval_every="4step", description="longer"), dir="r", keep=1)
    assert_close(run.latest.weights(), fit_here(Toy()).latest.weights(), 0)
    assert (run.fields["description"], run.fields["train_for"], run.fields["extra"]) == ("longer", "3ep", 1)
    assert [step for step, _ in values(run, "val", "loss")] == [5, 7, 8, 12, 15]


class FailsToTrain(Toy):
    def step(self, model, batch):
        raise ArithmeticError


def test_a_start_that_never_saved_binds_nothing():
    with pytest.raises(ArithmeticError):
        fit_here(FailsToTrain(lr=1.0), dir="r")
    fit_here(Toy(train_for="1ep"), dir="r")
    with pytest.raises(ArithmeticError):
        fit_here(FailsToTrain(train_for="3000ep"), dir="r")
    assert_close(fit_here(Toy(), dir="r").latest.weights(), fit_here(Toy()).latest.weights(), 0)


def test_a_misspelt_monitor_shows_before_any_step():
    with pytest.raises(ls.Refused, match="Did you mean 'loss'"):
        fit_here(Toy(monitor="los:min"), dir="r")
    assert not ls.Run("r").checkpoints


def test_an_evaluation_that_fails_later_loses_no_training(capsys):
    class Late(Toy):
        def eval_step(self, model, batch):
            return {"loss": 1 / (5 - self.progress.step)}

    with pytest.raises(ZeroDivisionError):
        fit_here(Late(), dir="r")
    assert_same_run(fit_here(Toy(), dir="r"), fit_here(Toy()))
    assert "Resuming from step 5" in capsys.readouterr().out


def test_a_longer_run_is_refused_if_the_learning_rate_was_set_by_hand():
    class ByHand(Toy):
        def build_optimizer(self, model):
            self.optimizer = super().build_optimizer(model)
            return self.optimizer

        def after_update(self, model):
            self.optimizer.param_groups[0]["lr"] = self.lr * (1 - self.progress.fraction)

    fit_here(ByHand(), dir="r")
    with pytest.raises(ls.Refused, match="outside build_schedule"):
        fit_here(ByHand(train_for="4ep"), dir="r")


def test_a_schedule_that_reads_the_epoch_is_on_time_and_can_be_extended_past_a_skip():
    class ByEpoch(Toy):
        def build_schedule(self, optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5**self.progress.epoch)

        def step(self, model, batch):
            return {"loss": super().step(model, batch)["loss"] / (self.progress.step != 1)}

    fit_here(ByEpoch(train_for="2ep"), dir="r", log_every="1step")
    rates = dict(values(fit_here(ByEpoch(), dir="r", log_every="1step"), "train", "lr"))
    assert [rates[step] for step in (5, 6, 10, 11)] == [0.02, 0.01, 0.01, 0.005]


def test_a_longer_run_is_refused_if_its_schedule_alters_the_past():
    class Cosine(Toy):
        def build_schedule(self, optimizer):
            return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.progress.total_steps)

    fit_here(Cosine(), dir="r")
    before = contents("r")
    with pytest.raises(ls.Refused, match="other learning rates"):
        fit_here(Cosine(train_for="4ep"), dir="r")
    assert contents("r") == before


def test_a_longer_run_follows_its_new_schedule_if_the_past_agrees():
    class DropsAtTheEnd(Toy):
        def build_schedule(self, optimizer):
            return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, self.progress.total_steps], 0.5)

    fit_here(DropsAtTheEnd(train_for="1ep"), dir="r", log_every="1step")
    assert_same_run(fit_here(DropsAtTheEnd(), dir="r", log_every="1step"), fit_here(DropsAtTheEnd(), log_every="1step"))


def test_changed_source_code_is_pointed_out(monkeypatch, capsys):
    monkeypatch.syspath_prepend(".")
    write("edited.py", "import toys, edited_part\nclass Edited(toys.Toy): pass")
    write("edited_part.py", "SIZE = 1")
    trainer = importlib.import_module("edited").Edited
    fit_here(trainer(train_for="1ep"), dir="r")
    fit_here(trainer(train_for="2ep"), dir="r")
    assert "source code" not in capsys.readouterr().out
    write("edited_part.py", "SIZE = 2")
    fit_here(trainer(), dir="r")
    assert "source code has changed since the last start: edited_part.py\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "recorded", "workers", "chosen", "remark"),
    [
        (None, None, 3, 43, None),
        (None, 32, 2, 32, None),
        (None, 64, 4, 32, "cut from 64 to 32"),
        (64, 64, 3, 64, "1 of 3 workers are idle"),
    ],
)
def test_the_choice_of_micro_batch(given, recorded, workers, chosen, remark):
    result = choose_micro_batch(128, given, recorded, workers)
    assert result[0] == chosen
    assert remark in result[1] if remark else result[1] is None


@pytest.mark.parametrize("files", [{"notes.txt": "mine"}, {"run.json": '{"format": 1}'}, {"run.json": "[]"}])
def test_a_folder_that_is_not_a_run_is_left_alone(files):
    for name, text in files.items():
        write(f"r/{name}", text)
    before = contents("r")
    for call in (lambda: fit_here(Toy(), dir="r"), lambda: ls.Run("r")):
        with pytest.raises(ls.Refused, match="is not a run"):
            call()
    assert contents("r") == before


@pytest.mark.parametrize("dir", ["file", "file/below", "/proc/lockstep"])
def test_a_directory_that_cannot_be_written_is_an_error_before_training(dir):
    class Untouched(Toy):
        def build_model(self):
            raise AssertionError

    Path("file").write_text("mine")
    with pytest.raises(ls.LockstepError, match=dir):
        fit_here(Untouched(), dir=dir)


def test_a_second_start_is_refused_while_the_run_can_be_read():
    seen = []

    class Meddling(Toy):
        def step(self, model, batch):
            if self.progress.step == 11:
                with pytest.raises(ls.Refused, match="in use"):
                    fit_here(Toy(), dir="r")
                run = ls.Run("r")
                seen.append((run.status, run.latest.step >= 5, "loss" in run.metrics))
            return super().step(model, batch)

    assert_same_run(fit_here(Meddling(), dir="r"), fit_here(Toy()))
    assert seen == [("running", True, True)]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second filesystem")
def test_the_temporary_folder_may_be_on_another_filesystem(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    moves = []
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: moves.append(Path(a).parent == Path(b).parent) or replace(a, b))
    assert fit_here(Toy()).latest.step == 15
    assert moves and all(moves)


def test_format_1_opens_and_continues():
    """The fixture is `Everything(train_for="2ep")` with keep=1 and log_every="3step", stopped after 8 steps."""
    shutil.copytree(TESTS / "fixtures/format-1", "r")
    run = ls.Run("r")
    assert (run.status, run.best.step, run.latest.step, run.fields["micro_batch"]) == ("stopped", 5, 8, 4)
    assert run.metrics == run.best.metrics
    assert run.best.weights()["0.weight"].shape == (16, 6)
    options = {"keep": 1, "log_every": "3step"}
    assert_same_run(fit_here(Everything(), dir="r", **options), fit_here(Everything(), **options), 1e-6)


def test_a_run_of_format_1_stays_in_one_window_however_large_its_data(monkeypatch):
    """Its fingerprint of Parquet is the CRC-32 of the sorted column names and then of the files."""
    fit_here(toy(toy_files(), train_for="1ep"), dir="r")
    record = json.loads(Path("r/run.json").read_text())
    del record["classes"], record["scales"]
    for name, paths in {"train": ["train/0-1.parquet", "train/1-50.parquet"], "val": ["val.parquet"]}.items():
        checksum = zlib.crc32(b"['id', 'x', 'y']" + b"".join(Path(path).read_bytes() for path in paths))
        record["data"][name] = {"rows": record["data"][name]["rows"], "fingerprint": f"{checksum:08x}"}
    write("r/run.json", json.dumps(record | {"format": 1}))
    monkeypatch.setattr("lockstep.datasets.splits.WINDOW_BYTES", 2000)
    assert_close(fit_here(toy(toy_files()), dir="r").latest.weights(), plain_loop(Toy(), 15))


def test_format_2_opens_and_continues():
    """The fixture is `Drawn(train_for="3ep")` with keep=1 and log_every="3step", stopped after 7 steps."""
    shutil.copytree(TESTS / "fixtures/format-2", "r")
    run = ls.Run("r")
    assert (run.latest.step, run.classes, run.data["train"]["window"]) == (7, {"y": [0, 1, 2]}, 24)
    options = {"keep": 1, "log_every": "3step"}
    assert_same_run(fit_here(Drawn(), dir="r", **options), fit_here(Drawn(), **options), 1e-6)


def test_format_3_opens_and_continues():
    """The fixture is `Episodic()` with keep=1 and log_every="3step". It was stopped before the evaluation of step 10,
    which the next start made, and again after 13 steps."""
    shutil.copytree(TESTS / "fixtures/format-3", "r")
    run = ls.Run("r")
    assert [checkpoint.step for checkpoint in run.checkpoints] == [10, 13]
    assert here(ls.evaluate, Episodic, run.best) == pytest.approx(run.best.metrics)
    options = {"keep": 1, "log_every": "3step"}
    assert_same_run(fit_here(Episodic(), dir="r", **options), fit_here(Episodic(), **options), 1e-6)
    assert [event.step for event in shown(run, "tensors")["note"]] == [5, 10, 15]


def test_format_4_opens_and_continues():
    """The fixture is `Toy(norm=True, train_for="1ep")` with keep=1 and log_every="5step", sharded over two workers."""
    shutil.copytree(TESTS / "fixtures/format-4", "r")
    run = ls.Run("r")
    assert run.best.weights()["0.weight"].shape == (16, 6) and "workers" in run.usage["name"].to_pylist()
    options = {"keep": 1, "log_every": "5step"}
    expected = fit_here(Toy(norm=True, micro_batch=6), **options)
    assert_close(
        fit_here(Toy(norm=True, micro_batch=6), dir="r", **options).latest.weights(), expected.latest.weights(), 1e-6
    )


def test_a_newer_format_is_refused():
    write("r/run.json", json.dumps({"product": "lockstep", "format": 5}))
    with pytest.raises(ls.Refused, match=r"format 5.*Upgrade"):
        fit_here(Toy(), dir="r")
