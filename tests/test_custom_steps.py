"""Collect, Score, gather, several losses, several optimizers, frozen parts, and no data."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn
from toys import Toy, assert_close, assert_same_run, by_hand, fit_here, here, rows, stop_and_resume, values

import lockstep as ls
from lockstep.datasets.seeds import derive


@pytest.mark.parametrize("val_rows", [11, 1])
def test_collect_gathers_anything_in_row_order(fit_on_three, val_rows):
    @dataclass
    class Note:
        row: int

    class Collecting(Toy):
        def build_data(self):
            return super().build_data() | {"test": rows(5, 2)}

        def eval_step(self, model, batch):
            ids = batch["id"]
            ragged = torch.zeros(len(ids), int(ids[0]) + 1)
            collected = {"ids": ids, "notes": [Note(int(i)) for i in ids], "ragged": ragged}
            return self.step(model, batch) | {name: ls.Collect(value) for name, value in collected.items()}

        def summarize(self, split, results):
            count = self.val_rows if split == "val" else 5
            in_order = results["ids"].tolist() == [note.row for note in results["notes"]] == list(range(count))
            return results | {"in_order": in_order and len(results["ragged"]) == count, "twice": 2 * results["loss"]}

    run = fit_on_three(Collecting(val_rows=val_rows, micro_batch=2, train_for="1ep", monitor="twice:min"))
    assert run.metrics.keys() == {"loss", "accuracy", "in_order", "twice"}
    assert run.metrics["in_order"] == run.best.metrics["test/in_order"] == 1
    assert run.metrics["twice"] == 2 * run.metrics["loss"]


def scores():
    three = {"task": "multiclass", "num_classes": 3}
    return {
        "auroc": tm.AUROC(**three),
        "each": tm.Recall(**three, average=None),
        "both": tm.MetricCollection(
            {"p": tm.Precision(**three, average="macro"), "r": tm.Recall(**three, average="macro")}
        ),
        "named": tm.ClasswiseWrapper(tm.F1Score(**three, average=None), labels=list("abc"), prefix="of_"),
        "matrix": tm.ConfusionMatrix(**three),
    }


class Scored(Toy):
    val_rows = 25
    train_for = "2ep"

    def build_model(self):
        self.metrics, self.pearson = scores(), tm.PearsonCorrCoef().set_dtype(torch.float64)
        return super().build_model()

    def step(self, model, batch):
        chances = model(batch["x"]).softmax(1)
        entries = {name: ls.Score(metric, chances, batch["y"]) for name, metric in self.metrics.items()}
        return super().step(model, batch) | entries | {"r": ls.Score(self.pearson, chances[:, 0], batch["x"][:, 0])}

    def summarize(self, split, results):
        return {"counted": results["matrix"].sum()}


@pytest.mark.parametrize("micro_batch", [4, 13])
def test_torchmetrics_are_exact_across_workers(fit_on_three, micro_batch):
    run = fit_on_three(Scored(micro_batch=micro_batch))
    model, val = Toy().build_model(), {name: torch.tensor(column) for name, column in rows(25, 1).items()}
    model.load_state_dict(run.latest.weights())
    chances = model(val["x"]).softmax(1).detach()
    whole = {name: metric(chances, val["y"]) for name, metric in scores().items()}
    expected = {
        "auroc": whole["auroc"],
        "each_2": whole["each"][2],
        "named_of_b": whole["named"]["of_b"],
        "counted": 25,
    }
    expected |= {
        "both_p": whole["both"]["p"],
        "both_r": whole["both"]["r"],
        "r": np.corrcoef(chances[:, 0], val["x"][:, 0])[0, 1],
    }
    assert {name: run.metrics[name] for name in expected} == pytest.approx({n: float(v) for n, v in expected.items()})


def test_a_summary_that_needs_all_rows_passes_the_first_look():
    class Strict(Toy):
        def eval_step(self, model, batch):
            return {"ids": ls.Collect(batch["id"])}

        def summarize(self, split, results):
            return {"loss": results["ids"][10]}

    assert fit_here(Strict(micro_batch=2)).metrics == {"loss": 10}


@pytest.mark.parametrize("method", ["eval_step", "summarize"])
def test_a_failing_evaluation_shows_before_any_step(fit_on_three, method):
    failing = type(
        "Failing", (Toy,), {method: lambda *_: 1 / 0, "after_update": lambda *_: open("stepped", "w").close()}
    )
    for fit in (fit_here, fit_on_three):
        with pytest.raises(ZeroDivisionError):
            fit(failing())
    with pytest.raises(FileNotFoundError):
        open("stepped").close()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda: ls.Collect([1]), "no summarize"),
        (lambda: tm.MeanMetric(), r"ls.Score\(metric"),
        (lambda: ls.Collect(3), "got a int"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(ls.Refused, match=message):
        fit_here(type("Wrong", (Toy,), {"eval_step": lambda *_: {"loss": 0, "x": entry()}})())


class Towers(Toy):
    train_rows = 53  # The last batch leaves a worker idle.
    val_rows = 27

    def step(self, model, batch):
        left, right = ls.gather(model(batch["x"])), ls.gather(model(batch["x"].flip(1)))
        loss = F.cross_entropy(left @ right.T, torch.arange(len(left)))
        return {"loss": loss, "ids": (ls.gather(batch["id"]) * torch.arange(len(left))).double().mean()}


def test_gather_gives_the_whole_batch_with_gradients(fit_on_three):
    model = by_hand(Towers(), 15, lambda model, batch: Towers().step(model, batch)["loss"])
    run = fit_on_three(Towers())
    assert_close(run.latest.weights(), model.state_dict())
    assert_same_run(run, fit_here(Towers()), 1e-10)
    assert here(ls.evaluate, Towers(), run.latest) == pytest.approx(run.metrics)


def test_gathered_rows_count_once_in_an_evaluation(fit_on_three):
    class Each(Towers):
        def eval_step(self, model, batch):
            return {"loss": ls.gather(batch["id"]).double(), "ids": ls.Collect(ls.gather(batch["id"]))}

        def summarize(self, split, results):
            return {"in_order": results["ids"].tolist() == list(range(27))}

    assert fit_on_three(Each(train_for="1step")).metrics == {"loss": 13, "in_order": 1}


def test_means_are_subtracted_and_negated():
    mean = ls.Mean(torch.tensor(6.0), 3)
    assert [float(value) for value in (-mean, 1 - mean, torch.tensor(5.0) - mean, mean / 2 - mean)] == [-2, -1, 3, -1]


def test_gather_under_accumulation_is_an_error(fit_on_three):
    for fit in (fit_here, fit_on_three):
        with pytest.raises(ls.Refused, match="needs the whole batch at once"):
            fit(Towers(micro_batch=3))


class TwoCounts(Toy):
    def parts(self, model, batch):
        logits = model(batch["x"])
        return (
            F.cross_entropy(logits, batch["y"], reduction="none"),
            logits.square(),
            batch["y"] == 0,
            batch["x"][:, :3] > 1,
        )

    def step(self, model, batch):
        first, second, some, others = self.parts(model, batch)
        return {
            "loss": ls.Mean.of(first, some) + 0.5 * ls.Mean.of(second, others) + model[0].weight.square().sum() / 100
        }


@pytest.mark.parametrize("micro_batch", [12, 5, 2])
def test_each_term_of_a_loss_is_divided_by_its_own_count(fit_on_three, micro_batch):
    def loss_of(model, batch):
        first, second, some, others = TwoCounts().parts(model, batch)
        means = first[some].sum() / max(1, some.sum()) + 0.5 * second[others].sum() / max(1, others.sum())
        return means + model[0].weight.square().sum() / 100

    run = fit_on_three(TwoCounts(micro_batch=micro_batch))
    assert_close(run.latest.weights(), by_hand(TwoCounts(), 15, loss_of).state_dict())


def test_counting_ahead_leaves_dropout_and_batch_norm_as_they_were(fit_on_three):
    fields = {"micro_batch": 4, "dropout": 0.3, "norm": True}
    assert_same_run(fit_here(TwoCounts(**fields)), fit_on_three(TwoCounts(**fields)), 1e-10)


class Gan(ls.Trainer):
    rests: bool = False
    train_for = "2ep"
    batch_size = 12
    micro_batch = 12

    def build_data(self):
        return {"train": rows(50, 0), "val": rows(11, 1)}

    def build_model(self):
        return nn.ModuleDict({"maker": nn.Linear(6, 6), "critic": nn.Linear(6, 1)}).double()

    def build_optimizer(self, model):
        return {
            "critic": torch.optim.Adam(model.critic.parameters(), 0.03),
            "maker": torch.optim.SGD(model.maker.parameters(), 0.1),
        }

    def build_schedule(self, optimizer, phase):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if phase == "maker" else None

    def step(self, model, batch, phase):
        if phase == "maker" and self.rests and model.training and self.progress.step % 2:
            return None
        made = model.critic(model.maker(torch.randn_like(batch["x"])))
        return {
            "loss": F.softplus(made) + F.softplus(-model.critic(batch["x"])) if phase == "critic" else F.softplus(-made)
        }


def test_each_optimizer_has_its_turn_and_updates_only_its_own():
    torch.manual_seed(0)
    model = Gan().build_model()
    optimizers = Gan().build_optimizer(model)
    schedule = Gan().build_schedule(optimizers["maker"], "maker")
    for step, batch in enumerate(ls.batches(Gan())):
        for phase, optimizer in optimizers.items():
            model.zero_grad()
            torch.manual_seed(derive(0, f"train {phase}", step, 0))
            Gan().step(model, batch, phase)["loss"].mean().backward()
            optimizer.step()
        schedule.step()
    run = fit_here(Gan())
    assert_close(run.latest.weights(), model.state_dict())
    assert run.metrics["loss"] == run.metrics["critic_loss"] + run.metrics["maker_loss"]
    assert values(run, "train", "maker_lr") == [(10, pytest.approx(0.1 * 0.9**9))]
    assert here(ls.evaluate, Gan(), run.latest) == run.metrics


@pytest.mark.parametrize("rests", [False, True])
def test_a_gan_is_the_same_on_three_workers_and_after_a_stop(fit_on_three, rests):
    run = fit_here(Gan(micro_batch=3, rests=rests))
    assert_same_run(fit_on_three(Gan(micro_batch=3, rests=rests)), run, 1e-10)
    assert_same_run(stop_and_resume(Gan, 6, micro_batch=3, rests=rests), run)


def test_a_resting_optimizer_holds_its_schedule_and_hides_no_divergence():
    assert values(fit_here(Gan(rests=True)), "train", "maker_lr") == [(10, pytest.approx(0.1 * 0.9**4))]

    class Broken(Gan):
        def step(self, model, batch, phase):
            outputs = super().step(model, batch, phase)
            return {"loss": outputs["loss"] * torch.nan} if outputs and phase == "maker" else outputs

    with pytest.raises(ls.RunFailed, match="20 steps in a row, by step 39"):
        fit_here(Broken(rests=True, train_for="20ep"))


def test_optimizers_may_share_parameters(fit_on_three):
    class Sharing(Gan):
        def build_optimizer(self, model):
            return {phase: torch.optim.SGD(model.parameters(), 0.1) for phase in ("critic", "maker")}

    assert_same_run(fit_on_three(Sharing(micro_batch=4)), fit_here(Sharing(micro_batch=4)), 1e-10)


class Sine(ls.Trainer):
    train_for = "3000sample"
    eval_every = "1000sample"
    batch_size = 100
    micro_batch = 25
    lr = 0.1

    def build_model(self):
        return nn.Linear(1, 1).double()

    def step(self, model, batch):
        x = torch.randn(len(batch["index"]), 1, dtype=torch.float64)
        return {"loss": (model(x) - 2 * x) ** 2}


def test_a_trainer_with_no_data_makes_its_own_samples(fit_on_three):
    run = fit_here(Sine())
    assert (run.latest.step, run.latest.weights()["weight"].item()) == (30, pytest.approx(2, abs=0.5))
    assert_same_run(fit_on_three(Sine()), run, 1e-10)

    class Counted(Sine):
        def build_data(self):
            return {"train": 500, "val": 70}

        def eval_step(self, model, batch):
            return self.step(model, batch) | {"index": batch["index"]}

    assert fit_here(Counted(train_for="2ep")).metrics["index"] == 34.5


def test_a_frozen_part_keeps_its_weights_and_statistics(fit_on_three):
    class Frozen(Toy):
        def build_model(self):
            model = super().build_model().eval()
            ls.freeze(model[0]), ls.freeze(model[1])
            return model

    run = fit_on_three(Frozen(norm=True), keep_initial=True)
    before, after = run.checkpoints[0].weights(), run.latest.weights()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["4.bias", "4.weight"]


def test_parameters_that_some_steps_do_not_use(fit_on_three):
    class Experts(Toy):
        def build_model(self):
            return nn.ModuleList(nn.Linear(6, 3) for _ in range(9)).double()

        def step(self, model, batch):
            logits = torch.stack([model[int(i) % 9](x) for i, x in zip(batch["id"], batch["x"], strict=True)])
            return {"loss": F.cross_entropy(logits, batch["y"])}

    model = by_hand(Experts(), 15, lambda model, batch: Experts().step(model, batch)["loss"])
    assert_close(fit_on_three(Experts(micro_batch=2)).latest.weights(), model.state_dict())


def test_augment_batch_runs_in_training_only_and_gives_every_phase_the_same_rows():
    seen = []

    class Noisy(Toy):
        micro_batch = 6

        def augment_batch(self, batch):
            batch["x"] += torch.randn_like(batch["x"])
            return batch

    class Inside(Toy):
        micro_batch = 6

        def step(self, model, batch):
            noise = torch.randn_like(batch["x"]) if model.training else 0
            return super().step(model, batch | {"x": batch["x"] + noise})

    class Twice(Noisy):
        def build_optimizer(self, model):
            return {name: torch.optim.SGD(model.parameters(), 0.1) for name in "ab"}

        def step(self, model, batch, phase):
            seen.extend([batch["x"]] * model.training)
            return super().step(model, batch)

    assert_same_run(fit_here(Noisy(dropout=0.2)), fit_here(Inside(dropout=0.2)))
    fit_here(Twice(train_for="1step"))
    assert torch.equal(torch.cat(seen[:2]), torch.cat(seen[2:]))
    assert not torch.equal(torch.cat(seen[:2]), ls.batch(Twice(), 0)["x"])
