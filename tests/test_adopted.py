"""`ls.Trainer.of`."""

import copy

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as D
from toys import assert_close, assert_same_run, fit_here, here, values

import lockstep as ls

X = torch.randn(30, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS = D.TensorDataset(X, X.argmax(1), torch.arange(30))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def ids(loader, **fields):
    trainer = ls.Trainer.of(nn.Linear(4, 4), step, train=loader, **{"train_for": "2ep", **fields})
    return [batch[2].tolist() for batch in ls.batches(trainer)]


def test_it_trains_as_the_script_would_and_leaves_its_model_alone(fit_on_three):
    model = nn.Linear(4, 4).double()
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}], 0.1, momentum=0.9)
    loader, before = D.DataLoader(ROWS, 8, drop_last=True), copy.deepcopy(model.state_dict())
    trainer = ls.Trainer.of(
        model, step, train=loader, val=D.DataLoader(ROWS, 7, drop_last=True), optimizer=optimizer, train_for="2ep"
    )
    run = fit_here(trainer)
    assert_close(model.state_dict(), before, 0)
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        step(model, batch).backward()
        optimizer.step()
    assert_close(run.latest.weights(), model.state_dict())
    assert run.metrics["loss"] == pytest.approx(step(model, ROWS.tensors).item())
    assert_same_run(fit_on_three(trainer), run, 1e-10)
    assert here(ls.evaluate, trainer, run.latest, D.DataLoader(ROWS, 5)) == run.metrics


def test_it_adopts_the_batch_size_the_order_and_drop_last():
    assert ids(D.DataLoader(ROWS, 16)) == [list(range(16)), list(range(16, 30))] * 2
    shuffled = ids(D.DataLoader(ROWS, 8, shuffle=True, drop_last=True))
    assert [len(batch) for batch in shuffled] == [8] * 6
    first, second = ({row for batch in epoch for row in batch} for epoch in (shuffled[:3], shuffled[3:]))
    assert len(first) == len(second) == 24
    assert first != second
    assert sorted(ids(D.DataLoader(ROWS, 8, sampler=D.SubsetRandomSampler([3, 9, 20])))[0]) == [3, 9, 20]
    weighted = D.WeightedRandomSampler([3, 1] + [0] * 28, 8)
    assert sorted(ids(D.DataLoader(ROWS, 8, sampler=weighted))[0]) == [0] * 6 + [1] * 2


@pytest.mark.parametrize("shuffled", [False, True])
def test_drop_last_and_the_stored_order_hold_in_windows(shuffled):
    class Windows(ls.Trainer):
        def build_data(self):
            data = ls.data({"id": torch.arange(103)}, window=20).drop_last()
            return {"train": data if shuffled else data.in_order()}

    batches = [batch["id"].tolist() for batch in ls.batches(Windows(batch_size=5, train_for="1ep"))]
    seen = [row for batch in batches for row in batch]
    assert (len(batches), len(set(seen)), seen == list(range(100))) == (20, 100, not shuffled)


def test_it_adopts_the_collate_function_and_takes_plain_lists():
    def collate(rows):
        return {"x": torch.stack([x for x, _ in rows]), "y": torch.tensor([y for _, y in rows])}

    trainer = ls.Trainer.of(
        nn.Linear(4, 4).double(),
        lambda model, batch: {"loss": step(model, [batch["x"], batch["y"]])},
        train=D.DataLoader([(x, int(x.argmax())) for x in X], 8, collate_fn=collate),
        optimizer=torch.optim.Adam,
        schedule=ls.schedules.cosine(),
        predict_step=lambda model, batch: {"class": model(batch["x"]).argmax(1)},
        lr=0.3,
    )
    here(ls.predict, trainer, fit_here(trainer), "train", "out")
    assert (torch.tensor(pq.read_table("out")["class"].to_pylist()) == X.argmax(1)).sum() > 25


class Backwards(D.Sampler):
    def __iter__(self):
        return iter(range(29, -1, -1))


@pytest.mark.parametrize(
    "given",
    [
        {"sampler": Backwards()},
        {"sampler": D.RandomSampler(ROWS, replacement=True)},
        {"sampler": D.RandomSampler(ROWS, num_samples=10)},
        {"sampler": D.WeightedRandomSampler([1] * 30, 10, replacement=False)},
        {"sampler": D.DistributedSampler(ROWS, 2, 0)},
        {"batch_sampler": [[0, 1], [2]]},
        {"batch_size": None},
    ],
)
def test_a_sampler_that_cannot_be_followed_is_refused(given):
    with pytest.raises(ls.Refused, match="cannot follow"):
        ls.Trainer.of(nn.Linear(4, 4), step, train=D.DataLoader(ROWS, **given))


def test_a_step_that_uses_the_scripts_own_model_is_refused():
    own = nn.Linear(4, 4).double()
    with pytest.raises(ls.Refused, match="no other copy of it"):
        fit_here(ls.Trainer.of(own, lambda _, batch: step(own, batch), train=ROWS))


def test_a_scheduler_that_the_optimizer_had_is_given_anew_or_refused():
    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)

    model = nn.Linear(4, 4).double()
    warm_up(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ls.Refused, match="has a scheduler"):
        ls.Trainer.of(model, step, train=ROWS, optimizer=optimizer)
    run = fit_here(ls.Trainer.of(model, step, train=ROWS, optimizer=optimizer, schedule=warm_up, train_for="3step"))
    assert values(run, "train", "lr") == [(3, 0.05)]


def test_another_model_or_optimizer_does_not_resume():
    def start(model, train_for, **settings):
        optimizer = torch.optim.SGD(model.double().parameters(), 0.1, **settings)
        return fit_here(ls.Trainer.of(model, step, train=ROWS, optimizer=optimizer, train_for=train_for), dir="r")

    start(nn.Linear(4, 4), "1ep")
    assert start(nn.Linear(4, 4), "2ep").latest.step == 2
    for model, settings in ((nn.Linear(4, 5), {}), (nn.Linear(4, 4), {"momentum": 0.9})):
        with pytest.raises(ls.Refused, match="adopted: "):
            start(model, "2ep", **settings)
