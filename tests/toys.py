"""Small Trainers in float64, and the plain PyTorch loop that they are compared with."""

import os
import signal
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lockstep as ls
from lockstep.datasets.order import cut
from lockstep.datasets.seeds import derive


def rows(count, seed):
    random = np.random.RandomState(seed)
    x = random.randn(count, 6)
    return {"x": x, "y": (x[:, :3] + 0.5 * random.randn(count, 3)).argmax(1), "id": np.arange(count)}


class Toy(ls.Trainer):
    train_rows: int = 50
    val_rows: int = 11
    dropout: float = 0.0
    norm: bool = False
    train_for = "3ep"
    batch_size = 12
    lr = 0.02

    def build_data(self):
        return {"train": rows(self.train_rows, 0), "val": rows(self.val_rows, 1)}

    def build_model(self):
        # Before batch norm a bias has no gradient, and Adam would blow its rounding errors up.
        first = nn.Linear(6, 16, bias=not self.norm)
        norm = nn.BatchNorm1d(16) if self.norm else nn.Identity()
        return nn.Sequential(first, norm, nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(16, 3)).double()

    def step(self, model, batch):
        logits = model(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"]), "accuracy": logits.argmax(1) == batch["y"]}


class Average:
    """State on the Trainer that is not the model's."""

    def __init__(self):
        self.weight, self.updates = torch.zeros(3, 16, dtype=torch.float64), 0

    def state_dict(self):
        return {"weight": self.weight, "updates": self.updates}

    def load_state_dict(self, state):
        self.weight, self.updates = state["weight"], state["updates"]


class Everything(Toy):
    """Uses each kind of state that a resume must bring back."""

    dropout = 0.2
    norm = True
    clip = 1.0
    micro_batch = 4

    def build_model(self):
        self.average = Average()
        return super().build_model()

    def build_schedule(self, optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9], 0.5)

    def step(self, model, batch):
        noise = torch.as_tensor(np.random.randn(6), device=batch["x"].device) * 0.1 * model.training
        outputs = super().step(model, {**batch, "x": batch["x"] + noise})
        return {**outputs, "updates": self.average.updates, "average": self.average.weight.sum()}

    def after_update(self, model):
        self.average.weight = 0.9 * self.average.weight + 0.1 * model[-1].weight.cpu()
        self.average.updates += 1


def stopping_at(base, step, *, evaluating=False):
    """A Trainer that gets Ctrl-C during a step, or during the evaluation after `step` steps."""

    class Stopping(base):
        def step(self, model, batch, *phase):
            if self.progress.step == step and model.training != evaluating and not os.path.exists("signalled"):
                open("signalled", "w").close()
                signal.raise_signal(signal.SIGINT)
            return super().step(model, batch, *phase)

    return Stopping


def here(function, *arguments, **options):
    """In this process on the CPU, even while a cluster is joined."""
    with mock.patch("lockstep.cluster.address.cluster_address", return_value=None):
        return function(*arguments, **{"device": "cpu", **options})


def fit_here(trainer, **options):
    return here(ls.fit, trainer, **options)


def stop_and_resume(cls, step, *, evaluating=False, options={}, **fields):  # noqa: B006
    """A run that got Ctrl-C once, and was started again."""
    with pytest.raises(KeyboardInterrupt):
        fit_here(stopping_at(cls, step, evaluating=evaluating)(**fields), dir="stopped", **options)
    return fit_here(cls(**fields), dir="stopped", **options)


def by_hand(trainer, steps, loss_of):
    """The model from an ordinary loop over whole batches, with a loss of the test's own."""
    torch.manual_seed(trainer.seed)
    model = trainer.build_model()
    optimizer = trainer.build_optimizer(model)
    for batch in islice(ls.batches(trainer), steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def shown(run, kind):
    """The "images", "audio" or "tensors" in TensorBoard, as lists of events by tag."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(f"{run.dir}/tensorboard", {kind: 0}, purge_orphaned_data=False).Reload()
    return {tag: getattr(board, kind.title())(tag) for tag in board.Tags()[kind]}


def plain_loop(trainer, steps, skip=()):
    """The weights from an ordinary loop over the same batches, with torch's unfused optimizer."""
    torch.manual_seed(trainer.seed)
    model = trainer.build_model()
    optimizer = trainer.build_optimizer(model)
    for step in range(steps):
        if step in skip:
            continue
        batch = ls.batch(trainer, step)
        size = len(batch["x"])
        optimizer.zero_grad()
        for number, start, stop in cut(size, trainer.micro_batch or size):
            torch.manual_seed(derive(trainer.seed, "train", step, number))
            # Only the first micro-batch moves batch norm's statistics.
            buffers = {name: b.clone() for name, b in model.named_buffers()} if number else {}
            logits = torch.func.functional_call(model, buffers, batch["x"][start:stop])
            (F.cross_entropy(logits, batch["y"][start:stop], reduction="sum") / size).backward()
        if trainer.clip:
            nn.utils.clip_grad_norm_(model.parameters(), trainer.clip)
        optimizer.step()
    return model.state_dict()


def assert_close(weights, expected, tolerance=1e-11):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance)


def values(run, split, name):
    """One curve of the history, as (step, value) pairs."""
    return [(r["step"], r["value"]) for r in run.history.to_pylist() if (r["split"], r["name"]) == (split, name)]


def assert_same_run(run, expected, tolerance=0):
    """The same weights, checkpoints and history."""
    assert_close(run.latest.weights(), expected.latest.weights(), tolerance)
    assert [c.step for c in run.checkpoints] == [c.step for c in expected.checkpoints]
    keys = ["step", "epoch", "split", "name"]
    assert run.history.select(keys).equals(expected.history.select(keys))
    np.testing.assert_allclose(run.history["value"], expected.history["value"], rtol=0, atol=max(tolerance, 1e-12))


def assert_board_agrees(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(f"{run.dir}/tensorboard", {"scalars": 0}, purge_orphaned_data=False).Reload()
    tags = [tag for tag in board.Tags()["scalars"] if not tag.startswith("usage/")]
    shown = [(tag, e.step, e.value) for tag in tags for e in board.Scalars(tag)]
    logged = [(f"{r['split']}/{r['name']}", r["step"], float(np.float32(r["value"]))) for r in run.history.to_pylist()]
    assert logged
    assert sorted(shown) == sorted(logged)
    assert len({entry[:2] for entry in logged}) == len(logged)
