"""compile=True on a CPU, with the real compiler."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from toys import Toy, assert_same_run, fit_here, values

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


class Branching(Toy):
    norm, dropout, clip = True, 0.3, 1.0

    def step(self, model, batch):
        outputs = super().step(model, batch) | {"compiled": torch.compiler.is_compiling()}
        weight = (2 if self.progress.step > 6 else 1) + random.random() + np.random.rand()
        return outputs | {"loss": weight * outputs["loss"]}


class Plain(Toy):
    dropout = 0.3


def test_a_compiled_run_learns_the_same_and_later_trials_reuse_its_code():
    graphs = counters["stats"]["unique_graphs"]
    run = fit_here(Plain(), compile=True)
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert_same_run(run, fit_here(Plain()), 1e-10)
    assert_same_run(fit_here(Plain(lr=0.1, seed=1), compile=True), fit_here(Plain(lr=0.1, seed=1)), 1e-10)
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_branches_and_random_numbers_of_python_stay_right_and_resume_bit_for_bit():
    run = fit_here(Branching(), compile=True)
    plain = fit_here(Branching())
    assert values(run, "train", "compiled") == [(15, 48 / 50)]  # All but the short batches.
    torch.testing.assert_close(run.latest.weights(), plain.latest.weights(), rtol=0, atol=1e-9)
    fit_here(Branching(train_for="8step"), compile=True, dir="r")
    torch.compiler.reset()
    resumed = fit_here(Branching(), compile=True, dir="r")
    torch.testing.assert_close(resumed.latest.weights(), run.latest.weights(), rtol=0, atol=0)


def test_looking_for_channels_last_leaves_the_users_own_compiled_code_compiled(monkeypatch):
    runs = []
    own = torch.compile(
        lambda x: x.tanh(), backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x), fullgraph=True
    )

    class Own(Toy):
        def step(self, model, batch):
            return {"loss": own(model(batch["x"]))}

    class Conditional(Toy):
        def step(self, model, batch):
            return {"loss": torch.cond(batch["x"].sum() > 0, lambda x: x.cos(), lambda x: x.sin(), [model(batch["x"])])}

    monkeypatch.setattr("lockstep.trainers.layout.helps", lambda learner: True)
    fit_here(Own())
    assert len(runs) > 15
    assert fit_here(Conditional(train_for="2step")).latest.step == 2


def test_what_cannot_be_compiled_says_why_and_runs(capsys):
    class Penalised(Toy):
        def step(self, model, batch):
            with torch.enable_grad():
                x = batch["x"].clone().requires_grad_()
                outputs = super().step(model, batch | {"x": x})
                [slope] = torch.autograd.grad(outputs["loss"], x, create_graph=True)
            return {"loss": outputs["loss"] + slope.square().sum()}

    assert_same_run(fit_here(Penalised(), compile=True), fit_here(Penalised()), 1e-10)
    assert "step runs uncompiled, since torch.compile fails on it" in capsys.readouterr().out
