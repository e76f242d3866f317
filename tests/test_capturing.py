"""Steps that the host does not wait for, and CUDA graphs. Each test runs on a pretended card, and on a real one."""

import math
import random

import cards
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_ready_made import SMALL, TWO, Kinds, TwoMasked
from torch import nn
from toys import Toy, assert_close, assert_same_run, fit_here, rows, values

import lockstep as ls
from lockstep.trainers import codec
from lockstep.trainers.stepper import Stepper


class Card:
    def __init__(self, is_real):
        self.is_real = is_real

    def fit(self, trainer, **options):
        with cards.counted() if self.is_real else cards.pretended() as self.graphs:
            return fit_here(trainer, device="cuda" if self.is_real else "cpu", **options)

    @property
    def replays(self):
        return [graph.replays for graph in self.graphs]

    def assert_compiling_changes_nothing(self, trainer, **options):
        expected = self.fit(trainer, **options)
        assert_same_run(self.fit(trainer, compile=True, **options), expected, 1e-7 * self.is_real)


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    return Card(request.param == "real")


class Busy(Toy):
    """All that a graph must get right: a schedule, batch norm, clipping, an average, two terms and bad batches."""

    norm = True
    clip = 1.0
    average_weights = 0.9
    train_for = "6ep"
    sgd: bool = False

    def build_data(self):
        train = rows(self.train_rows, 0)
        return {"train": train | {"bad": np.where(train["id"] == 3, math.nan, 0)}, "val": rows(11, 1)}

    def build_optimizer(self, model):
        groups = [{"params": model[:-1].parameters()}, {"params": model[-1].parameters(), "lr": 0.05}]
        return torch.optim.SGD(groups, self.lr, 0.9) if self.sgd else torch.optim.AdamW(groups, self.lr)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("3step").then(ls.schedules.cosine())

    def step(self, model, batch):
        logits = model(batch["x"])
        losses = F.cross_entropy(logits, batch["y"], reduction="none") + batch.get("bad", 0)
        loss = ls.Mean.of(losses) + 0.1 * ls.Mean.of(logits[:, 0] ** 2, mask=batch["id"] % 3 == 1)
        return {"loss": loss, "accuracy": logits.argmax(1) == batch["y"]}


class Half(Busy):
    """Its first steps overflow."""

    precision = "fp16"

    def build_model(self):
        return super().build_model().float()

    def step(self, model, batch):
        return {"loss": 20 * super().step(model, batch | {"x": batch["x"].float()})["loss"]}


@pytest.mark.parametrize("trainer", [Busy(), Busy(sgd=True, micro_batch=4), Half()], ids=["adam", "sgd", "fp16"])
def test_the_host_waits_in_no_step_and_a_skip_does_not_advance_the_schedule(card, trainer, monkeypatch):
    expected = fit_here(trainer, log_every="4step")
    train = Stepper.train

    def strict(self, step, *arguments):
        if not card.is_real:
            with cards.Waits() as waits:
                outcome = train(self, step, *arguments)
            assert not step or not waits.found
            return outcome
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            return train(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "train", strict)
    run = card.fit(trainer, log_every="4step")
    assert run.latest.standing.skipped >= 6 + (trainer.precision == "fp16")
    if not (card.is_real and trainer.precision == "fp16"):  # A card overflows in other places.
        assert_same_run(run, expected, 0.1 if trainer.precision == "fp16" else 1e-6)
        updaters = [codec.unpack(own.latest.read_all())["updater"] for own in (run, expected)]
        for key in ("schedule", "skipped_steps", "rates_checksum", "loss_scale"):
            assert updaters[0].get(key) == updaters[1].get(key)


def test_the_rates_outlast_their_table_and_follow_a_plateau(card):
    class Long(Toy):
        train_for, eval_every, lr = "1300step", "650step", 1e-4

        def build_model(self):
            return nn.Linear(6, 3).double()

        def eval_step(self, model, batch):
            return {"loss": float(self.progress.step)}

        def build_schedule(self, optimizer):
            return ls.schedules.linear("1200step", to=0.5).then(ls.schedules.plateau(patience=0))

    trainer = Long(first_eval="10step")
    assert_same_run(card.fit(trainer, compile=True, log_every="600step"), fit_here(trainer, log_every="600step"), 1e-7)
    assert card.replays[0] > 1000


@pytest.mark.parametrize("trainer", [Busy(dropout=0.3), Busy(sgd=True), Half()], ids=["dropout", "sgd", "fp16"])
def test_a_captured_run_is_the_run_uncaptured(card, trainer, capsys):
    if card.is_real and trainer.precision == "fp16":
        card.fit(trainer, compile=True)  # Compiled kernels round in other places.
    else:
        card.assert_compiling_changes_nothing(trainer)
    assert card.replays == [20]  # All but the 6 short batches, and 4 before the capture.
    assert "not captured" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "trainer", [TwoMasked(**TWO), Kinds(**SMALL, class_weights=[1, 2, 3])], ids=["masks", "classes"]
)
def test_ready_made_trainers_are_captured(card, trainer):
    card.assert_compiling_changes_nothing(trainer)
    assert card.replays == [4]


def test_a_captured_run_resumes_bit_for_bit(card):
    class Interrupts(ls.Hook):
        def after_epoch(self, now):
            if now.epoch == 3:
                raise KeyboardInterrupt

    class Stopped(Busy):
        def build_hooks(self):
            return [Interrupts()]

    options = {"compile": True, "deterministic": True}
    with pytest.raises(KeyboardInterrupt):
        card.fit(Stopped(dropout=0.3), dir="r", **options)
    resumed = card.fit(Busy(dropout=0.3), dir="r", **options)
    assert card.replays == [12]
    assert_same_run(resumed, card.fit(Busy(dropout=0.3), **options))


def test_augmentation_is_captured_with_the_step(card):
    class Noisy(Toy):
        def augment_batch(self, batch):
            batch["x"] = batch["x"] + torch.randn_like(batch["x"])
            return batch

    card.assert_compiling_changes_nothing(Noisy())
    assert card.replays == [8]


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return x


CALLS = []


@pytest.mark.parametrize(
    ("factor", "why"),
    [
        (lambda self, loss: 2.0 if self.progress.step > 9 else 1.0, "step reads self.progress.step"),
        (lambda self, loss: 1 + self.progress.fraction, "step reads self.progress.fraction"),
        (lambda self, loss: 2.0 if loss > 0.8 else 1.0, "step reads a tensor's value"),
        (lambda self, loss: 2.0 if random.random() < 0.3 else 1.0, "step draws from Python's"),
        (lambda self, loss: np.random.beta(1, 1), "step draws from Python's or NumPy's"),
        (lambda self, loss: loss[None][loss[None] > 0].numel(), "step makes a tensor whose shape depends on values"),
        (lambda self, loss: CALLS.append(1) or 1.0, "step changes the length of self.step's factor's CALLS"),
    ],
    ids=["step", "fraction", "value", "random", "numpy", "mask", "global"],
)
def test_a_step_that_needs_python_says_why_and_stays_right(card, factor, why, capsys):
    class Branching(Toy):
        def step(self, model, batch):
            loss = super().step(model, batch)["loss"]
            return {"loss": loss * factor(self, loss)}

    card.assert_compiling_changes_nothing(Branching())
    assert not card.graphs and f"not captured as a CUDA graph, since {why}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("methods", "why"),
    [
        ({"micro_batch": 4}, "a step has several micro-batches"),
        ({"after_update": lambda self, model: None}, "the Trainer has after_update"),
        ({"build_schedule": lambda self, o: torch.optim.lr_scheduler.StepLR(o, 4)}, "the schedule is not one of"),
        ({"build_optimizer": lambda self, m: torch.optim.RMSprop(m.parameters())}, "RMSprop has no fused kernel"),
        ({"build_data": lambda self: {"train": rows(50, 0) | {"name": ["a"] * 50}}}, "the batch holds more than"),
        ({"build_model": lambda self: nn.Sequential(Toy.build_model(self), Counts())}, "step changes model._modules"),
    ],
    ids=["accumulation", "after_update", "scheduler", "optimizer", "text", "counter"],
)
def test_what_else_cannot_be_captured_says_why(card, methods, why, capsys):
    card.assert_compiling_changes_nothing(type("Other", (Toy,), methods)())
    assert not card.graphs and why in capsys.readouterr().out


def test_a_branch_on_the_epoch_or_on_what_a_hook_sets_is_captured_again(card):
    class ByEpoch(Toy):
        train_rows = 240

        def step(self, model, batch):
            return {"loss": super().step(model, batch)["loss"] ** (1 + self.progress.epoch)}

    class Raises(ls.Hook):
        def after_epoch(self, now):
            now.model[3].p = 0.5 if now.epoch >= 2 else 0.1

    class ByHook(Toy):
        train_rows, dropout = 240, 0.1

        def build_hooks(self):
            return [Raises()]

    card.assert_compiling_changes_nothing(ByEpoch())
    assert card.replays == [16, 17, 17]
    card.assert_compiling_changes_nothing(ByHook())
    assert card.replays == [36, 17]


def test_a_capture_that_fails_leaves_the_run_as_it_was(card, capsys):
    class Fails(Busy):
        def step(self, model, batch):
            outputs = super().step(model, batch)
            if torch.cuda.is_current_stream_capturing() if card.is_real else is_taping():
                batch["x"].sum().item()
            return outputs

    def is_taping():
        return isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), cards.Tape)

    card.assert_compiling_changes_nothing(Fails(dropout=0.3))
    assert "capturing it fails with" in capsys.readouterr().out


class Pictures(ls.Trainer):
    train_for, batch_size, precision = "3step", 4, "bf16"
    flatten: str = "reshape"
    dropout: float = 0.0

    def build_data(self):
        pictures = {"x": np.random.RandomState(0).randn(12, 3, 6, 6).astype("f")}
        return {"train": pictures, "val": pictures}

    def build_model(self):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(self.dropout))

    def step(self, model, batch):
        maps = model(batch["x"])
        rows = getattr(maps, self.flatten)(len(maps), -1)
        return {"loss": rows[:, 0].float() ** 2, "turned": not maps.is_contiguous()}


@pytest.mark.parametrize(
    ("fields", "turned"), [({}, 1), ({"flatten": "view"}, 0), ({"dropout": 0.5}, 0), ({"precision": "fp32"}, 0)]
)
def test_images_go_channels_last_only_where_it_helps_and_cannot_be_noticed(card, fields, turned):
    run = card.fit(Pictures(**fields))
    assert values(run, "train", "turned") == [(3, turned)] and run.metrics["turned"] == 0
    assert run.latest.weights()["1.num_batches_tracked"] == 3
    if not card.is_real:
        assert_close(run.latest.weights(), fit_here(Pictures(**fields)).latest.weights(), 1e-2)
