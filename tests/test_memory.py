"""Finding the micro-batch, running out of memory, recomputing, and rows that stay on the device."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, here, rows

import lockstep as ls
from lockstep.datasets.card import OnCard
from lockstep.datasets.resident import Resident
from lockstep.trainers import memory, sizing


@given(st.integers(1, 3000), st.integers(0, 3000))
def test_the_search_finds_the_fewest_passes_that_fit_and_never_leaps(most, limit):
    tried = [1]

    def fits(size):
        assert size <= 2 * max(good for good in tried if good <= max(limit, 1)) or size == 2
        tried.append(size)
        return size <= limit

    assert sizing.largest(most, fits) == math.ceil(most / math.ceil(most / max(limit, 1)))
    assert len(tried) <= 30


class Tight(Everything):
    """It has room for so many rows, and on rank 1 for fewer."""

    batch_size, micro_batch = 24, "auto"

    def step(self, model, batch):
        is_second = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        if len(batch["x"]) > (5 if is_second else ROOM[0]):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB. More advice.")
        return super().step(model, batch)


ROOM = [9]


def test_auto_is_found_recorded_and_kept_and_the_search_leaves_no_trace(capsys, monkeypatch):
    fit_here(Tight(train_for="1ep"), dir="r")
    assert "Chose micro_batch=8." in capsys.readouterr().out
    monkeypatch.setitem(globals(), "ROOM", [100])
    run = fit_here(Tight(), dir="r")
    assert run.fields["micro_batch"] == run.latest.record.fields["micro_batch"] == 8
    assert_close(run.latest.weights(), fit_here(Tight(micro_batch=8)).latest.weights(), 0)
    assert here(ls.evaluate, Tight(), run.latest)["accuracy"] == run.metrics["accuracy"]


def test_auto_tries_nothing_that_it_expects_to_be_too_large(monkeypatch):
    seen = []

    class Wide(Toy):
        train_rows, batch_size, micro_batch, train_for = 512, 512, "auto", "1step"

        def step(self, model, batch):
            seen.append(len(batch["x"]))
            return {"loss": model(batch["x"]).repeat(1, 1000).exp().mean()}

    monkeypatch.setattr(memory, "free", lambda *_: 5_000_000)
    chosen = fit_here(Wide()).fields["micro_batch"]
    assert 50 < chosen == max(seen) < 5_000_000 / (3000 * 8)


@pytest.mark.parametrize("too_much", ["gpu", "cpu"])
def test_running_out_says_what_to_lower(too_much):
    class Huge(Toy):
        def step(self, model, batch):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(ls.RunFailed, match=r"Out of memory with micro_batch=12\. Lower micro_batch") as raised:
        fit_here(Tight(micro_batch=12) if too_much == "gpu" else Huge())
    assert isinstance(raised.value, torch.OutOfMemoryError)


class Jitter(nn.Module):
    def forward(self, x):
        return (x * (1 + random.random() + np.random.rand())).tanh()


class Tall(Toy):
    recomputes: bool = False
    micro_batch = 6

    def build_model(self):
        def block():
            linear = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6, bias=False))
            return nn.Sequential(linear, nn.BatchNorm1d(6), Jitter(), nn.Dropout(0.2))

        model = nn.Sequential(block(), block(), nn.ReLU(inplace=False), nn.Linear(6, 3)).double()
        return ls.recompute(model) if self.recomputes else model


def test_recomputing_saves_less_and_learns_the_same():
    assert_same_run(fit_here(Tall(recomputes=True)), fit_here(Tall()))
    x, taken = torch.randn(1000, 6, dtype=torch.float64), []
    for model in (Tall(recomputes=True).build_model(), Tall().build_model()):
        taken.append(memory.taken_by(lambda model=model: model(x), [], x.device))
    assert taken[0] < 0.6 * taken[1]


def test_rows_on_the_device_are_those_of_the_host(monkeypatch):
    monkeypatch.setattr("lockstep.datasets.card._UPLOAD_BYTES", 100)
    blocks = [rows(count, count) | {"token": np.arange(count, dtype=np.uint16) + 60000} for count in (7, 13)]
    data, wanted = Resident(blocks), np.array([19, 0, 7, 7, 6])
    assert OnCard.needs(data, {"y"}) == {"x": 20 * 48, "id": 160, "token": 40}
    taken = OnCard(data, ["x", "token"], torch.device("cpu")).take(wanted)
    assert list(taken) == ["x", "y", "id", "token"]
    assert all(np.array_equal(taken[name].numpy(), own.numpy()) for name, own in data.take(wanted).items())


def test_a_run_is_the_same_with_its_rows_on_the_device(monkeypatch):
    class Named(Toy):
        def build_data(self):
            return {"train": rows(50, 0) | {"name": list(map(str, range(50)))}, "val": rows(11, 1)}

        def step(self, model, batch):
            assert not model.training or batch["name"] == list(map(str, batch["id"].tolist()))
            batch["x"] *= 2  # It must not reach the stored rows.
            return super().step(model, batch)

    def keep(feeds, *_):
        taken.extend(feed.keep_on_card(1000 + 3000 * (name == "train")) for name, feed in feeds.items())
        taken.append(feeds["train"].keep_on_card(100))

    expected, taken = fit_here(Named()), []
    monkeypatch.setattr(memory, "keep_data_on_card", keep)
    assert_same_run(fit_here(Named()), expected)
    assert taken == [50 * 64, 11 * 64, 0]
