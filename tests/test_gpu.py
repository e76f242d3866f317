"""What only a GPU can show."""

import math
import time

import pytest
import torch
import torch.distributed as dist
from samples import Drawn, toy, toy_files
from sweeps import RATES, Four, assert_same_sweep
from test_custom_steps import Scored
from test_few_shot import Prototypes
from test_ready_made import SMALL, TWO, Kinds, TwoMasked
from test_schedules import Stuck, scheduled
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, here, plain_loop, rows, stopping_at, values

import lockstep as ls

pytestmark = pytest.mark.gpu


class Checked(Toy):
    """Has a masked loss, a bad step and batch norm. Between two logs, the host may never wait for the card."""

    norm = True
    clip = 1.0
    micro_batch = 4
    sgd: bool = False

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9) if self.sgd else super().build_optimizer(model)

    def step(self, model, batch):
        losses = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        bad = math.nan if model.training and self.progress.step in (0, 7) else 0
        return {
            "loss": ls.Mean.of(losses + bad, mask=batch["id"] % 3 > 0),
            "cuda": batch["x"].is_cuda,
            "nccl": dist.is_initialized() and "nccl" in dist.get_backend(),
        }


def forbid_waiting():
    """In this process, a step that makes the host wait for the card raises."""
    from lockstep.trainers.stepper import Stepper

    train = Stepper.train

    def strict(self, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            return train(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return Stepper, "train", strict


@pytest.mark.parametrize("sgd", [False, True])
def test_the_card_gives_the_weights_of_the_cpu_and_no_step_waits_for_it(sgd, monkeypatch):
    expected = fit_here(Checked(sgd=sgd))
    monkeypatch.setattr(*forbid_waiting())
    run = ls.fit(Checked(sgd=sgd))
    assert run.metrics["cuda"] == 1
    assert values(run, "train", "skipped") == [(15, 2)]
    assert_close(run.latest.weights(), expected.latest.weights(), 1e-6)


def test_a_stopped_run_resumes_bit_for_bit():
    trainer = stopping_at(Everything, 6)
    with pytest.raises(KeyboardInterrupt):
        ls.fit(trainer(), dir="r")
    assert_same_run(ls.fit(trainer(), dir="r"), ls.fit(Everything()))


def test_a_checkpoint_moves_between_cpu_and_gpu():
    for device, length in (("cuda", "1ep"), ("cpu", "2ep"), ("cuda", "3ep")):
        run = ls.fit(Toy(train_for=length), device=device, dir="r")
    assert_close(run.latest.weights(), plain_loop(Toy(), 15), 1e-6)


def test_one_ray_worker_on_nccl_with_no_step_that_waits():
    from lockstep.cluster import session

    class Strict(Checked):
        def build_model(self):
            setattr(*forbid_waiting())
            return super().build_model()

    with session.embedded(2, torch.cuda.device_count(), lambda line: None):
        run = ls.fit(Strict(), save_every="0.001s", max_failures=0)
    assert (run.metrics["cuda"], run.metrics["nccl"]) == (1, 1)
    assert_close(run.latest.weights(), fit_here(Checked()).latest.weights(), 1e-6)


def test_two_ray_workers_share_a_card_on_gloo():
    run = ls.fit(Checked(), workers=2, gpu_share=0.5, max_failures=0)
    assert (run.metrics["cuda"], run.metrics["nccl"]) == (1, 0)
    assert_close(run.latest.weights(), fit_here(Checked()).latest.weights(), 1e-6)


def test_streamed_and_augmented_rows_give_the_weights_of_the_cpu():
    class Plain(Drawn):
        dropout = 0.0

    streamed = toy(toy_files(24), micro_batch=6)
    assert_same_run(ls.fit(Plain()), fit_here(Plain()), 1e-6)
    assert_same_run(ls.fit(streamed, workers=2, gpu_share=0.5, max_failures=0), fit_here(streamed), 1e-6)


@pytest.mark.parametrize("seconds", [None, 0, 0.005], ids=["stored", "augmented", "in forks"])
def test_every_kind_of_column_reaches_the_card_with_no_wait(seconds, monkeypatch):
    from lockstep.datasets.feed import Feed

    class Looks(Toy):
        def step(self, model, batch):
            assert all(t.is_cuda for t in (batch["t"], batch["t_lengths"], batch["target"][0]["boxes"]))
            return {"loss": model(batch["x"]) ** 2}

    def strict(self, *arguments, steps=Feed.steps):
        shares = steps(self, *arguments)
        while True:
            torch.cuda.set_sync_debug_mode("error")
            try:
                share = next(shares)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            yield share

    extra = {"t": [[1] * (i % 4) for i in range(50)], "target": [{"boxes": torch.ones(i % 3, 4)} for i in range(50)]}
    data = ls.data(rows(50, 0) | extra)
    data = data if seconds is None else data.augment(lambda row: time.sleep(seconds) or row)
    expected = ls.fit(toy(data, Looks))
    monkeypatch.setattr(Feed, "steps", strict)
    assert_same_run(ls.fit(toy(data, Looks)), expected)


def test_rows_that_fit_stay_on_the_card_and_others_are_copied(monkeypatch):
    from lockstep.datasets import card

    copied, pinned = [], card.pinned
    monkeypatch.setattr(card, "pinned", lambda tensor: copied.append(tensor.dtype) or pinned(tensor))
    expected = ls.fit(Toy())
    assert set(copied) == {torch.int64}  # Only the numbers of the rows.
    monkeypatch.setattr("lockstep.trainers.memory._SHARE_FOR_DATA", 0)
    assert_same_run(ls.fit(Toy()), expected)
    assert torch.float64 in copied


def test_auto_finds_a_micro_batch_that_fits_the_card():
    row_bytes = torch.cuda.get_device_properties(0).total_memory // 200

    class Hungry(Toy):
        train_rows, batch_size, train_for = 512, 512, "2step"

        def step(self, model, batch):
            logits = model(batch["x"])
            return {"loss": logits.repeat(1, row_bytes // 24).tanh().mean() if model.training else logits.mean()}

    with pytest.raises(ls.RunFailed, match="Lower micro_batch"):
        ls.fit(Hungry())
    assert 16 <= ls.fit(Hungry(micro_batch="auto")).fields["micro_batch"] < 200


def test_a_sharded_run_on_two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    run = ls.fit(Checked(), workers=2, shard=True, max_failures=0)
    assert_close(run.latest.weights(), fit_here(Checked()).latest.weights(), 1e-6)


def test_more_workers_than_cards_is_refused():
    with pytest.raises(ls.Refused, match=f"this machine has {torch.cuda.device_count()}"):
        ls.fit(Toy(), workers=torch.cuda.device_count() + 1)


@pytest.mark.parametrize("kind", ["masked", "classes", "episodes", "scores", "plateau"])
def test_each_kind_of_trainer_gives_what_it_does_on_a_cpu(kind):
    trainer = {
        "masked": TwoMasked(**TWO, micro_batch=4),
        "classes": Kinds(**SMALL, class_weights=[1, 2, 3], average_weights=0.9),
        "episodes": Prototypes(),
        "scores": Scored(),
        "plateau": scheduled(ls.schedules.plateau(), Stuck)(),
    }[kind]
    run = fit_here(trainer, device="cuda")
    assert_same_run(run, fit_here(trainer), 1e-6)
    assert here(ls.evaluate, trainer, run.latest, device="cuda") == pytest.approx(run.metrics)


def test_a_sweep_shares_a_card_and_packs_on_it(capsys):
    trainer, space = Four(norm=True, dropout=0.2), {"lr": RATES}
    expected = ls.sweep(trainer, space, gpu_share=0.5, parallel=2)
    assert_same_sweep(ls.sweep(trainer, space, pack=4, parallel=1), expected, 1e-6)
    assert "unpacked" not in capsys.readouterr().out and "failed" not in expected.table["status"].to_pylist()
