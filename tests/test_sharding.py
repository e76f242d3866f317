"""shard=True on gloo: the same run as without, and checkpoints that move between any workers."""

import math
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from test_memory import Tight
from torch import nn
from toys import Toy, assert_close, assert_same_run, fit_here, here

import lockstep as ls
from lockstep.cluster.assembly import Assembly
from lockstep.trainers.events import Snapshot
from lockstep.trainers.sharding import blocks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.outer = nn.Linear(8, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 8)

    def forward(self, x):
        return x + self.outer(F.dropout(self.norm(self.inner(x)).tanh(), 0.2, self.training))


class Net(nn.Module):
    """It has no forward. With 3 workers, `head` leaves the last rank of `pair` no rows."""

    def __init__(self):
        super().__init__()
        self.first, self.head, self.again = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.again.weight = self.head.weight
        self.layers = nn.ModuleList([Block(), ls.recompute(Block())])
        self.pair, self.rare, self.never = nn.Linear(8, 2), nn.Linear(8, 3), nn.Linear(8, 3)
        self.first.bias.requires_grad_(False)

    def encode(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x


class Deep(Toy):
    """The last batch of an epoch has one micro-batch, and a whole one has four."""

    train_rows, val_rows, batch_size, micro_batch, train_for, clip = 52, 7, 24, 6, "2ep", 0.5

    def build_model(self):
        return Net().double()

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("3step")

    def step(self, model, batch):
        hidden = model.encode(batch["x"])
        logits = (
            model.head(hidden) + model.again(hidden) + model.pair(hidden).sum(1, keepdim=True).tanh() * hidden[:, :3]
        )
        if (batch["id"] == 5).any():
            logits = logits + model.rare(hidden)
        bad = math.nan if model.training and self.progress.step == 1 and (batch["id"] % 7 == 0).any() else 0
        return {"loss": F.cross_entropy(logits, batch["y"]) + bad, "accuracy": logits.argmax(1) == batch["y"]}

    def predict_step(self, model, batch):
        return {"id": batch["id"], "hidden": model.encode(batch["x"])}


class Averaged(Deep):
    """With a scalar weight, a second module, two terms in the loss, and SGD."""

    average_weights = 0.8

    def build_model(self):
        self.extra = nn.Linear(6, 4).double()
        model = super().build_model()
        model.heat = nn.Parameter(torch.ones((), dtype=torch.float64))
        return model

    def build_optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), *self.extra.parameters()], 0.1, 0.9, weight_decay=0.1)

    def step(self, model, batch):
        penalty = ls.Mean.of(self.extra(batch["x"]) ** 2, mask=batch["id"] % 2)
        return {"loss": super().step(model, batch)["loss"] * model.heat + penalty}


class Phased(Deep):
    def build_optimizer(self, model):
        return {"body": torch.optim.Adam(model.layers.parameters()), "head": torch.optim.Adam(model.head.parameters())}

    def step(self, model, batch, phase):
        return super().step(model, batch)


@pytest.fixture(scope="module")
def three(cluster):
    with ls.Cluster(workers=3, device="cpu") as warm:
        yield warm


@pytest.fixture(scope="module")
def fit_on_three(three):
    return three.fit


@pytest.mark.parametrize("cls", [Deep, Averaged, Phased])
def test_a_sharded_run_is_the_run_of_one_process_and_moves_between_workers(cls, fit_on_three):
    expected = fit_here(cls(train_for="3ep"))
    assert expected.latest.standing.skipped == 1
    fit_on_three(cls(train_for="1ep"), shard=True, dir="there")
    fit_here(cls(train_for="2ep"), dir="there")
    run = fit_on_three(cls(train_for="3ep"), shard=True, dir="there")
    assert_close(run.latest.weights(), expected.latest.weights(), 1e-9)
    assert run.metrics == pytest.approx(expected.metrics, abs=1e-9)


@pytest.fixture(scope="module")
def sharded(fit_on_three, tmp_path_factory):
    return fit_on_three(Deep(), shard=True, dir=tmp_path_factory.mktemp("sharded") / "run")


def test_each_rank_writes_only_its_own_rows(sharded):
    assert_same_run(sharded, fit_here(Deep()), 1e-9)
    files = [safetensors.torch.load_file(f) for f in sorted(Path(sharded.latest.path).glob("model*"))]
    assert [len(file["first.weight"]) for file in files] == [3, 3, 2]
    assert [len(file["pair.weight"]) for file in files] == [1, 1, 0]
    assert ["layers.0.norm.running_mean" in file for file in files] == [True, False, False]
    assert {name.rpartition(".")[2] for name in os.listdir(sharded.latest.path)} == {"safetensors", "json"}
    Net().double().load_state_dict(sharded.latest.weights())


def test_evaluating_and_predicting_shard_the_model_too(sharded, three):
    assert three.evaluate(Deep(), sharded.latest, shard=True) == pytest.approx(sharded.metrics)
    spread = pq.read_table(three.predict(Deep(), sharded.latest, "val", "spread", shard=True))
    assert spread.equals(pq.read_table(here(ls.predict, Deep(), sharded.latest, "val", "whole")))
    assert spread["id"].to_pylist() == list(range(7))


def test_a_stopped_sharded_run_resumes_bit_for_bit(sharded, fit_on_three):
    fit_on_three(Deep(train_for="1ep"), shard=True, dir="r")
    assert_close(fit_on_three(Deep(), shard=True, dir="r").latest.weights(), sharded.latest.weights(), 0)


def test_blocks_are_the_entries_of_lists_that_share_no_weights():
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Module()
    model.stages = nn.Sequential(nn.Sequential(Block(), Block()), nn.Linear(2, 2), nn.Linear(1024, 1024), tied)
    model.alone, model.twin = Block(), tied[0]
    assert list(blocks(model)) == ["stages.0.0", "stages.0.1", "stages.2"]


def test_a_checkpoint_and_all_after_it_wait_for_every_rank():
    assembly = Assembly()
    first, second, third = (Snapshot(None, {}, {f"file {rank}": b""}, rank, 3) for rank in range(3))
    assert [assembly.add(event) for event in (third, "before", first, "after")] == [[], ["before"], [], []]
    whole, after = assembly.add(second)
    assert (sorted(whole.files), after) == (["file 0", "file 1", "file 2"], "after")


@pytest.mark.parametrize("shard", [False, True])
def test_all_ranks_agree_on_the_micro_batch(shard, fit_on_three):
    trainer = Deep(micro_batch="auto") if shard else Tight()
    run = fit_on_three(trainer, shard=shard)
    assert run.fields["micro_batch"] == (8 if shard else 4)
    assert_same_run(run, fit_here(type(trainer)(micro_batch=run.fields["micro_batch"])), 1e-9)


def test_the_model_is_called_only_where_all_workers_are(fit_on_three):
    class Samples(Deep):
        def summarize(self, split, results):
            self.kept[0].encode(torch.zeros(2, 6, dtype=torch.float64))

        def build_model(self):
            self.kept = [nn.Sequential(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))).double()]
            self.kept[0].encode = self.kept[0].__call__
            return self.kept[0]

        step = Toy.step

    with pytest.raises(ls.Refused, match="only in step, eval_step and predict_step"):
        fit_on_three(Samples(), shard=True)


def test_workers_that_call_different_blocks_are_refused(fit_on_three):
    class Chooses(Deep):
        def step(self, model, batch):
            return {"loss": model.layers[torch.distributed.get_rank() % 2](model.first(batch["x"]))}

    with pytest.raises(ls.Refused, match=r"called model\.layers\.0 and model\.layers\.1"):
        fit_on_three(Chooses(), shard=True)


def test_an_error_on_one_rank_in_an_evaluation_loses_no_training(fit_on_three):
    class Fails(Deep):
        def eval_step(self, model, batch):
            if self.progress.step and torch.distributed.get_rank() == 1:
                raise KeyError("only here")
            return self.step(model, batch)

    with pytest.raises((KeyError, ls.RunFailed), match="only here"):
        fit_on_three(Fails(), shard=True, dir="r")
    assert_close(ls.Run("r").latest.weights(), fit_here(Deep(train_for="1ep")).latest.weights(), 1e-9)
