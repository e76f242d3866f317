"""The checkpoint manager, and resuming."""

import errno
import itertools
import math
import os
import pickle
import threading
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from toys import Average, Everything, Toy, assert_board_agrees, assert_same_run, fit_here, stopping_at, values

import lockstep as ls
from lockstep.trainers import codec, history
from lockstep.trainers.attributes import placed_like
from lockstep.trainers.storage import Folder

NAN = math.nan


def scored(scores, losses=None):
    class Scored(Toy):
        train_for = f"{len(scores)}step"
        eval_every = "1step"
        monitor = "score:max"

        def eval_step(self, model, batch):
            at = self.progress.step - 1
            return {"score": scores[at], "loss": losses[at] if losses else 0}

    return Scored


@pytest.mark.parametrize(
    ("scores", "losses", "monitor", "keep", "best", "steps"),
    [
        ([1, 9, 2, 3], None, "score:max", 1, 2, [2, 4]),
        ([5, 1, 2, 9, 3], None, "score:min", 2, 2, [2, 3, 5]),
        ([7, 7, 7, 1], [3, 2, 2, 0], "score:max", 1, 2, [2, 4]),
        ([7, 7, 1], [NAN, 2, 0], "score:max", 1, 2, [2, 3]),
        ([NAN, 1, NAN], None, "score:max", 3, 2, [2, 3]),
        ([NAN, 1, NAN], None, "score:min", 1, 2, [2, 3]),
        ([NAN, NAN], None, "score:min", 1, None, [2]),
        ([1, 2, 3], None, None, 2, None, [2, 3]),
    ],
)
def test_best_latest_and_keep(scores, losses, monitor, keep, best, steps):
    run = fit_here(scored(scores, losses)(monitor=monitor), keep=keep)
    assert (run.best and run.best.step, run.latest.step) == (best, len(scores))
    assert sorted(os.listdir(f"{run.dir}/checkpoints")) == [f"step-{step:06d}" for step in steps]


def test_early_stopping_survives_a_resume_and_more_patience_goes_on(capsys):
    trainer = stopping_at(scored([1, 3, 2, 3, 1, 1, 9, 1]), 3)
    with pytest.raises(KeyboardInterrupt):
        fit_here(trainer(patience=3), dir="r")
    assert fit_here(trainer(patience=3), dir="r").latest.step == 5
    assert "Stopped early at step 5" in capsys.readouterr().out
    assert fit_here(trainer(patience=3), dir="r").latest.step == 5
    run = fit_here(trainer(patience=5), dir="r")
    assert (run.best.step, run.latest.step, run.status) == (7, 8, "finished")


@pytest.mark.parametrize(
    ("step", "evaluating", "saved"),
    [(6, False, 8), (8, False, 10), (10, True, 10), (13, False, 15)],
    ids=["mid-epoch", "at an epoch's end", "in an evaluation", "at the last step"],
)
def test_a_stopped_run_resumes_bit_for_bit(step, evaluating, saved, capsys):
    trainer = stopping_at(Everything, step, evaluating=evaluating)
    with pytest.raises(KeyboardInterrupt):
        fit_here(trainer(), dir="r", log_every="3step")
    assert "call ls.fit again with dir='r'" in capsys.readouterr().out
    assert (ls.Run("r").status, ls.Run("r").latest.step) == ("stopped", saved)
    run = fit_here(trainer(), dir="r", log_every="3step")
    assert_same_run(run, fit_here(Everything(), log_every="3step"))
    assert_board_agrees(run)


def test_a_failure_at_any_write_or_delete_fails_the_run_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(history, "ROWS_PER_FILE", 7)
    options = {"keep": 1, "log_every": "2step"}
    expected = fit_here(Everything(), **options)
    for failing in itertools.count():
        calls = itertools.count()

        def full_disk(real, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) >= failing:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", full_disk(os.replace))
            try:
                fit_here(Everything(), dir=f"r{failing}", **options)
                break
            except ls.RunFailed as error:
                assert "Cannot write" in str(error) and "No space left" in str(error)
        run = fit_here(Everything(), dir=f"r{failing}", **options)
        assert_same_run(run, expected)
        assert_board_agrees(run)
    assert failing > 15


def test_saving_goes_on_behind_training(monkeypatch):
    trained_on = threading.Event()
    write = Folder.write

    def slow(folder, name, data):
        assert name != "model.safetensors" or trained_on.wait(20)
        write(folder, name, data)

    class Signalling(Toy):
        def step(self, model, batch):
            if self.progress.step == 8:
                trained_on.set()
            return super().step(model, batch)

    expected = fit_here(Toy(train_for="1ep")).latest.weights()
    monkeypatch.setattr(Folder, "write", slow)
    torch.testing.assert_close(fit_here(Signalling()).checkpoints[0].weights(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("every", "steps"), [("4step", [4, 5, 8, 10]), ("0.000001s", list(range(1, 11)))])
def test_save_every(every, steps):
    run = fit_here(Toy(train_for="2ep", monitor=None), save_every=every, keep=99)
    assert [c.step for c in run.checkpoints] == steps


def flip(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore:The checkpoint")
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "manifest.json").write_text("{"),
        lambda folder: flip(folder / "manifest.json"),
        lambda folder: flip(folder / "model.safetensors"),
        lambda folder: os.truncate(folder / "state.safetensors", 100),
        lambda folder: (folder / "state.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, capsys):
    damage(Path(fit_here(Everything(), dir="r").latest.path))
    assert ls.Run("r").latest.step == 10
    capsys.readouterr()
    run = fit_here(Everything(), dir="r")
    output = capsys.readouterr().out
    assert "step-000015 is damaged" in output and "Resuming from step 10" in output
    assert_same_run(run, fit_here(Everything()))
    assert_board_agrees(run)


def test_with_every_checkpoint_damaged_the_files_are_set_aside(capsys):
    checkpoint = fit_here(Toy(train_for="1ep"), dir="r").latest
    flip(Path(checkpoint.path, "model.safetensors"))
    with pytest.raises(ls.LockstepError, match="does not match its checksum"):
        checkpoint.weights()
    with pytest.warns(UserWarning, match="is damaged"):
        assert ls.Run("r").best is None
    assert fit_here(Toy(train_for="1ep"), dir="r").latest.step == 5
    assert "starts from the beginning" in capsys.readouterr().out
    assert len(list(Path("r/damaged").glob("step-000005-*/state.safetensors"))) == 1


class Awkward(nn.Module):
    """Tied weights, a channels-last layer, a compiled layer and extra state."""

    def __init__(self, compiled=False):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2, padding=1).to(memory_format=torch.channels_last)
        self.first, self.second, last = nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 3)
        self.second.weight = self.first.weight
        self.last = torch.compile(last, backend="eager") if compiled else last

    def forward(self, x):
        return self.last(self.second(self.first(self.conv(x.float().view(-1, 2, 3, 1)).flatten(1)).tanh()))

    def get_extra_state(self):
        return {"name": "awkward"}

    def set_extra_state(self, state):
        assert state == {"name": "awkward"}


def test_an_awkward_model_resumes_and_loads_into_the_plain_one(monkeypatch):
    class Trains(Toy):
        def build_model(self):
            return Awkward(compiled=True)

        def build_optimizer(self, model):
            self.scale = nn.Parameter(torch.ones(()))
            return torch.optim.Adam([*model.parameters(), self.scale], self.lr)

        def step(self, model, batch):
            return {"loss": F.cross_entropy(model(batch["x"]) * self.scale, batch["y"])}

    expected = fit_here(Trains())
    fit_here(Trains(train_for="1ep"), dir="r")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_: pytest.fail("unpickled"))
    run = fit_here(Trains(), dir="r")
    assert values(run, "val", "loss") == values(expected, "val", "loss")
    Awkward().load_state_dict(run.latest.weights())


def test_state_comes_back_as_it_was():
    state = {
        "model": {},
        "mixed": [None, True, 2**70, math.inf, "é", b"\0", (1, 2), {3}, Counter([4]), deque([5], 2), {(1, 2): {3: 4}}],
        "scalar": np.float32(0.1),
    }
    arrays = {"array": np.arange(4).reshape(2, 2).T, "tensor": torch.ones(2, dtype=torch.bfloat16)}
    back = codec.unpack({name: file.tobytes() for name, file in codec.pack(state | arrays).items()})
    assert np.array_equal(back.pop("array"), arrays["array"]) and torch.equal(back.pop("tensor"), arrays["tensor"])
    assert repr(back) == repr(state)


def test_the_safetensors_library_reads_every_kind_of_tensor_back():
    tensors = {
        "odd bytes": torch.ones(3, dtype=torch.bool),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(7),
        "strided": torch.arange(6.0).view(2, 3).T.half(),
        "é": torch.ones(1, dtype=torch.float64).expand(2),
    }
    Path("file").write_bytes(codec.pack({"model": tensors})[codec.MODEL])
    torch.testing.assert_close(safetensors.torch.load_file("file"), tensors, rtol=0, atol=0)


def test_saved_tensors_go_back_to_where_the_object_keeps_them():
    saved = {"here": [torch.ones(1), 2], "late": (torch.ones(1),)}
    placed = placed_like(saved, {"here": [torch.zeros(1)], "late": None}, torch.device("meta"))
    assert (placed["here"][0].device.type, placed["here"][1], placed["late"][0].device.type) == ("cpu", 2, "meta")


def test_state_that_cannot_be_saved_is_refused_before_training():
    class Holder:
        def state_dict(self):
            return {"path": Path("x")}

        def load_state_dict(self, state):
            raise AssertionError

    class Holding(Toy):
        def build_model(self):
            self.holder = Holder()
            return super().build_model()

        def step(self, model, batch):
            raise AssertionError

    with pytest.raises(ls.Refused, match=r"\['holder'\]\['path'\] is a PosixPath"):
        fit_here(Holding())


def test_state_in_containers_and_in_the_class_body_is_saved():
    class Scattered(Toy):
        shared = Average()

        def build_model(self):
            self.nested = {"fast": [Average()]}
            return super().build_model()

        def after_update(self, model):
            self.shared.updates += 1
            self.nested["fast"][0].updates += 2

        def eval_step(self, model, batch):
            return {"loss": self.shared.updates, "nested": self.nested["fast"][0].updates}

    fit_here(Scattered(train_for="1ep"), dir="r")
    assert fit_here(Scattered(), dir="r").metrics == {"loss": 15, "nested": 30}
    assert Scattered.shared.updates == 0


def test_every_save_of_a_large_model_fills_memory_that_was_got_ahead(monkeypatch):
    expected, reused = fit_here(Everything(), save_every="2step"), []

    def pack(state, spent, part, pack=codec.pack):
        files = pack(state, spent, part)
        reused.append(files[codec.MODEL] is spent.get(codec.MODEL) and files[codec.TENSORS] is spent.get(codec.TENSORS))
        return files

    monkeypatch.setattr("lockstep.trainers.loop.LARGE_BYTES", 0)
    monkeypatch.setattr(codec, "pack", pack)
    assert_same_run(fit_here(Everything(), save_every="2step"), expected)
    assert len(reused) == 9 and all(reused)
