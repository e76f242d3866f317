"""Trials that train as one batched model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sweeps import RATES, Four, assert_same_sweep, column, note, notes, sweep
from torch import nn
from toys import Average, assert_close, assert_same_run
from toys import rows as toy_rows

import lockstep as ls
from lockstep.trainers.sweeps.mapped import Mapped

THREE = {"lr": RATES[:5:2]}


def packed_as_alone(trainer, space, capsys, tolerance=1e-10, **options):
    """What the sweep said of packing, once each trial is found equal to its unpacked run."""
    options = {"parallel": 1, "log_every": "3step", **options}
    expected = sweep(trainer, space, **options)
    assert "failed" not in column(expected, "status")
    capsys.readouterr()
    result = sweep(trainer, space, pack=4, **options)
    assert_same_sweep(result, expected, max(tolerance, 1e-9))
    for run, other in zip(result.runs, expected.runs, strict=True):
        assert_same_run(run, other, tolerance)
    return [line for line in capsys.readouterr().out.splitlines() if " since " in line]


class Tuned(Four):
    decay: float = 0.0
    kind: str = "adam"
    warm: int = 3

    def build_optimizer(self, model):
        if self.kind == "adam":
            return torch.optim.AdamW(model.parameters(), self.lr, weight_decay=self.decay)
        return torch.optim.SGD(model.parameters(), self.lr, momentum=0.9, weight_decay=self.decay)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup(f"{self.warm}step").then(ls.schedules.cosine())


def test_step_runs_once_for_a_whole_pack():
    class Counted(Four):
        def step(self, model, batch):
            note("calls", "train" if model.training else "evaluate")
            return super().step(model, batch)

    sweep(Counted(), {"lr": RATES[:4]}, pack=4, parallel=1, stopping=None)
    # Each trial also tries one micro-batch of each kind, and so does the pack in training.
    assert notes("calls").count("train") == 32 + 5 and notes("calls").count("evaluate") == 4 * 4 + 4


def test_they_are_stopped_saved_and_reported_one_by_one(capsys):
    assert not packed_as_alone(Four(dropout=0.3), {"lr": RATES}, capsys)


def test_optimizers_schedules_and_clipping_may_differ(capsys):
    space = {"kind": ["adam", "sgd"], "decay": [0.0, 0.1], "warm": "2..9", "clip": [None, 0.1], "lr": "0.01..0.1"}
    assert not packed_as_alone(Tuned(), space, capsys, trials=8, stopping=None)


@pytest.mark.parametrize(
    "fields",
    [{"norm": True, "train_rows": 49}, {"norm": True, "dropout": 0.2, "micro_batch": 5}, {"average_weights": 0.9}],
)
def test_batch_norm_accumulation_and_averaged_weights(fields, capsys):
    assert not packed_as_alone(Four(**fields), THREE, capsys, stopping=None)


class Convolves(Four):
    def build_model(self):
        self.first = ls.freeze(nn.Linear(6, 6).double())
        tied = nn.Linear(8, 8)
        layers = nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 3), nn.Flatten(), tied, nn.Tanh(), tied, nn.Linear(8, 3)
        return nn.Sequential(*layers).double()

    def step(self, model, batch):
        logits = model(self.first(batch["x"]) + torch.randn(6, dtype=torch.float64) / 10)
        each = F.cross_entropy(logits, batch["y"], reduction="none")
        return {"loss": ls.Mean.of(each, batch["id"] % 3 > 0) + 0.1 * ls.Mean.of(logits**2), "rows": len(logits)}


class Attends(Tuned):
    kind = "sgd"  # Adam would blow up the rounding errors of weights that have no gradient.

    def build_model(self):
        layers = nn.Unflatten(1, (3, 2)), nn.TransformerEncoderLayer(2, 1, 8, batch_first=True), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(6, 3)).double()


class Noisy(Four):
    def step(self, model, batch):
        logits = model(batch["x"])
        return {"loss": F.cross_entropy(logits + self.progress.fraction * torch.randn_like(logits), batch["y"])}


class Views(Four):
    def step(self, model, batch):
        return {"loss": model(batch["x"]).view(-1).square().mean()}


class Collects(Four):
    def eval_step(self, model, batch):
        return {**self.step(model, batch), "scores": ls.Collect(model(batch["x"]))}

    def summarize(self, split, results):
        return {"top": results["scores"].max()}


class Classifies(ls.Classification):
    inputs = "x"
    targets = "y"
    train_for = "2ep"
    batch_size = 12
    build_model = Four.build_model
    norm: bool = False
    dropout: float = 0.0

    def build_data(self):
        data = toy_rows(50, 0)
        data["y"] = np.eye(3, dtype=bool)[data["y"]] if self.multilabel else data["y"]
        return {"train": data, "val": data}


@pytest.mark.parametrize(
    "trainer",
    [
        Convolves(),
        Attends(),
        Noisy(),
        Views(),
        Collects(),
        Classifies(label_smoothing=0.1, class_weights=[1, 2, 3]),
        Classifies(multilabel=True),
    ],
    ids=lambda trainer: type(trainer).__name__,
)
def test_other_models_and_losses(trainer, capsys):
    assert not packed_as_alone(trainer, THREE, capsys, stopping=None)


def test_in_float32():
    class Single(Four):
        def build_model(self):
            return super().build_model().float()

        def step(self, model, batch):
            return super().step(model, {**batch, "x": batch["x"].float()})

    packed, alone = (sweep(Single(), THREE, pack=pack, parallel=1, stopping=None) for pack in (3, 1))
    for run, other in zip(packed.runs, alone.runs, strict=True):
        assert_close(run.latest.weights(), other.latest.weights(), 1e-4)


def test_one_that_diverges_or_fails_leaves_the_others_as_they_would_be():
    class Picky(Tuned):
        def build_optimizer(self, model):
            assert self.lr != 0.5, "not this one"
            return super().build_optimizer(model)

        def step(self, model, batch):
            return {"loss": model(batch["x"]).square().mean()}

    trainer, space = Picky(kind="sgd", train_for="8ep"), {"lr": [0.01, 1e30, 0.5, 0.1]}
    result = sweep(trainer, space, pack=4, parallel=1, stopping=None)
    assert [cause and cause[:8] for cause in column(result, "cause")] == [None, "Diverged", "Assertio", None]
    assert_same_sweep(result, sweep(trainer, space, stopping=None))


class Smooths(Four):
    smoothing: float = 0.0

    def step(self, model, batch):
        smoothing = self.smoothing if self.progress.step > 10 else 0.0
        return {"loss": F.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=smoothing)}


class Disturbs(Four):
    noise: float = 0.0

    def build_data(self):
        data = super().build_data()
        return {**data, "train": ls.data(data["train"]).augment(lambda row: {**row, "x": row["x"] + self.noise})}


@pytest.mark.parametrize(
    ("trainer", "field", "reader"),
    [
        (Four(), "dropout", "build_model"),
        (Smooths(), "smoothing", "step"),
        (Disturbs(), "noise", "a function of its data"),
    ],
)
def test_trials_that_differ_in_more_than_the_optimizer_do_not_share_a_pack(trainer, field, reader, capsys):
    said = packed_as_alone(trainer, {"lr": RATES[:2], field: [0.1, 0.4]}, capsys, stopping=None)
    assert said == [f"Only trials with the same {field} share a pack, since {reader} reads {field}."]


class Reads(Four):
    def step(self, model, batch):
        outputs = super().step(model, batch)
        return {**outputs, "copy": outputs["loss"].item()}


class Remembers(Four):
    def build_model(self):
        self.average = Average()
        return super().build_model()


class Replaces(Four):
    def build_optimizer(self, model):
        class Plain(torch.optim.Optimizer):
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data = parameter.data - self.defaults["lr"] * parameter.grad

        return Plain(model.parameters(), {"lr": self.lr})


class Hooked(Four):
    def build_model(self):
        model = super().build_model()
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        return model


class Rescales(Four):
    def build_optimizer(self, model):
        model[3].p = self.lr
        return super().build_optimizer(model)


@pytest.mark.parametrize(
    ("trainer", "why"),
    [
        (Reads(), ".item()"),
        (Remembers(), "self.average"),
        (Replaces(), "replaces the weights"),
        (Rescales(), "something besides build_model"),
        (Hooked(), "gradients differ"),
        (Four(rollbacks=1), "roll back"),
    ],
)
def test_what_cannot_be_packed_says_why_and_runs_unpacked(trainer, why, capsys):
    [said] = packed_as_alone(trainer, THREE, capsys, stopping=None)
    assert said.startswith("Trials run unpacked, since") and why in said


def test_a_pack_refuses_what_a_run_refuses():
    class Freezes(Four):
        def step(self, model, batch):
            if self.progress.step == 3:
                model[0].weight.requires_grad = False
            return super().step(model, batch)

    with pytest.raises(ls.RunFailed, match="requires_grad changed"):
        sweep(Freezes(), THREE, pack=3, parallel=1)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "label_smoothing": 0.1}, {"reduction": "none"}])
@pytest.mark.parametrize("bias", [True, False])
def test_rows_last_gives_what_vmap_does(options, bias):
    """A pack would fall back on vmap's own rules in silence."""
    x, y = torch.randn(5, 4), torch.tensor([0, 2, -100, 1, 1])
    stacks = [torch.randn(2, *shape, requires_grad=True) for shape in ((6, 4), (6,), (3, 6), (3,))]

    def forward(first, first_bias, last, last_bias):
        hidden = F.linear(x, first, first_bias if bias else None).relu()
        logits = F.linear(hidden, last, last_bias if bias else None)
        strides.append(logits.stride(0))
        return F.cross_entropy(logits, y, **options)

    def mapped(*tensors):
        with Mapped(True, x.device):
            return forward(*tensors)

    strides, results = [], []
    for function in (forward, mapped):
        losses = torch.vmap(function)(*stacks)
        results.append([losses, *torch.autograd.grad(losses.sum(), stacks, materialize_grads=True)])
    torch.testing.assert_close(*results)
    assert strides == [3, 1]


def test_a_step_that_changes_its_batch(capsys):
    class Scales(Four):
        def step(self, model, batch):
            batch["x"] = batch["x"] / 2
            batch["x"] += 1 + 0 * torch.rand(1)  # A draw makes the pack try again, in another layout.
            batch["y"] += 1
            return super().step(model, {**batch, "y": batch["y"] % 3})

    assert not packed_as_alone(Scales(dropout=0.3), THREE, capsys, stopping=None)
