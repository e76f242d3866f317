"""The engine in the caller's process."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Everything, Toy, assert_board_agrees, assert_close, assert_same_run, fit_here, plain_loop, rows, values

import lockstep as ls

OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, 0.02, weight_decay=0.1),
    "adam": lambda p: torch.optim.Adam([{"params": p[:2], "lr": 0.01}, {"params": p[2:]}], 0.02, weight_decay=0.1),
    "amsgrad": lambda p: torch.optim.Adam(p, 0.02, amsgrad=True),
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "dampened": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("micro_batch", [None, 5])
def test_any_optimizer_and_accumulation_equal_a_plain_loop(optimizer, micro_batch):
    class With(Toy):
        def build_optimizer(self, model):
            return OPTIMIZERS[optimizer](list(model.parameters()))

    run = fit_here(With(micro_batch=micro_batch, clip=0.5))
    assert_close(run.latest.weights(), plain_loop(With(clip=0.5), 15))


def test_a_one_row_step_has_its_right_weight():
    seen = []

    class Nine(Toy):
        def build_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 0.1)

        def step(self, model, batch):
            seen.extend(batch["id"].tolist() * model.training)
            return super().step(model, batch)

    run = fit_here(Nine(train_rows=9, batch_size=4, micro_batch=2))
    assert (run.latest.step, sorted(seen)) == (9, sorted([*range(9)] * 3))
    assert_close(run.latest.weights(), plain_loop(Nine(train_rows=9, batch_size=4), 9))


def test_a_last_batch_of_one_row_trains_with_batch_norm():
    before, after = (fit_here(Toy(train_rows=13, norm=True, train_for=f"{n}step")).latest.weights() for n in (1, 2))
    assert not torch.equal(before["0.weight"], after["0.weight"])
    assert torch.equal(before["1.running_var"], after["1.running_var"])
    assert fit_here(Toy(train_rows=13, norm=True)).latest.weights()["1.num_batches_tracked"] == 3


def test_evaluation_batches_are_weighted_by_their_rows():
    class Uneven(Toy):
        def eval_step(self, model, batch):
            return {"accuracy": {0: 0.7, 256: 0.8, 512: 0.9}[batch["id"][0].item()]}

    run = fit_here(Uneven(val_rows=522, batch_size=256, train_for="1step", monitor="accuracy:max"))
    assert run.metrics == {"accuracy": pytest.approx(0.7529, abs=5e-5)}


def test_each_form_of_a_metric():
    class Forms(Toy):
        def eval_step(self, model, batch):
            ids = batch["id"].double()
            grid = torch.stack([ids, ids * math.nan], 1)
            return {
                "loss": ids.mean(),
                "items": ids,
                "numpy": ids.numpy(),
                "outright": ls.Mean(ids.sum(), 2 * len(ids)),
                "masked": ls.Mean.of(grid, mask=grid.isfinite()),
                "by_row": ls.Mean.of(ids[:, None].expand(-1, 3), mask=ids > 6),
                "nothing": ls.Mean.of(ids, mask=ids < 0),
            }

    metrics = fit_here(Forms(micro_batch=4, train_for="1step")).metrics
    assert math.isnan(metrics.pop("nothing"))
    assert metrics == {"loss": 5, "items": 5, "numpy": 5, "outright": 2.5, "masked": 5, "by_row": 8.5}


def test_lengths_cadences_and_progress():
    seen = {}

    class Watching(Toy):
        def step(self, model, batch):
            if model.training:
                seen[self.progress.step] = (self.progress.epoch, self.progress.fraction)
            return super().step(model, batch)

    run = fit_here(Watching(train_for="110sample", eval_every="4step"), log_every="1ep")
    assert seen == {step: (step // 5, step / 11) for step in range(11)}
    assert [step for step, _ in values(run, "val", "loss")] == [4, 8, 11]
    assert [step for step, _ in values(run, "train", "loss")] == [5, 10, 11]
    assert run.history.column_names == ["step", "epoch", "time", "split", "name", "value"]
    assert run.history["epoch"][-1].as_py() == 112 / 50
    assert_board_agrees(run)


def test_the_training_loss_is_the_mean_over_the_rows_since_the_last_log():
    run = fit_here(Toy(lr=0, train_for="1ep", micro_batch=5))
    model, data = Toy().build_model(), rows(50, 0)
    model.load_state_dict(run.latest.weights())
    expected = F.cross_entropy(model(torch.tensor(data["x"])), torch.tensor(data["y"])).item()
    assert values(run, "train", "loss") == [(5, pytest.approx(expected, abs=1e-12))]


def test_a_schedule_advances_once_per_update():
    run = fit_here(Everything(), log_every="1step")
    assert [lr for _, lr in values(run, "train", "lr")] == [0.02] * 4 + [0.01] * 5 + [0.005] * 6
    assert run.metrics["updates"] == 15


def test_a_second_evaluation_set_can_be_monitored():
    class Two(Toy):
        monitor = "test/accuracy:max"

        def build_data(self):
            return {**super().build_data(), "test": rows(30, 2)}

    run = fit_here(Two())
    assert set(run.metrics) == {"loss", "accuracy"}
    assert run.best.metrics["test/accuracy"] == max(value for _, value in values(run, "test", "accuracy"))


def test_with_no_evaluation_set_there_is_no_best():
    class Alone(Toy):
        def build_data(self):
            return {"train": rows(50, 0)}

    run = fit_here(Alone(), keep=2)
    assert (run.best, run.metrics, [c.step for c in run.checkpoints]) == (None, {}, [10, 15])
    with pytest.raises(ls.Refused, match="needs an evaluation set named 'val'"):
        fit_here(Alone(patience=2))


def poisoned(steps, how):
    class Poisoned(Toy):
        def step(self, model, batch):
            outputs = super().step(model, batch)
            if model.training and self.progress.step in steps:
                zero = model[0].weight.sum() * 0
                outputs["loss"] = outputs["loss"] + {"loss": math.inf, "gradient": zero.sqrt()}[how]
            return outputs

    return Poisoned


@pytest.mark.parametrize("how", ["loss", "gradient"])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_non_finite_step_is_skipped_counted_and_shown(how, clip, capsys):
    run = fit_here(poisoned({0, 6}, how)(norm=True, clip=clip))
    assert_close(run.latest.weights(), plain_loop(Toy(norm=True, clip=clip), 15, skip={0, 6}))
    assert values(run, "train", "skipped") == [(15, 2)]
    assert math.isfinite(values(run, "train", "loss")[0][1])
    assert "Skipped 2 steps" in capsys.readouterr().out


@pytest.mark.parametrize(("first", "length", "message"), [(7, "10ep", "20 steps in a row"), (0, "3step", "3 steps")])
def test_many_skips_in_a_row_fail_the_run(first, length, message):
    with pytest.raises(ls.RunFailed, match=message):
        fit_here(poisoned(range(first, 99), "loss")(train_for=length), dir="r")
    assert ls.Run("r").status == "failed"


def test_weights_that_overflow_are_never_saved():
    class Overflows(Toy):
        def after_update(self, model):
            model[0].bias += math.inf if self.progress.step == 10 else 0

    with pytest.raises(ls.RunFailed, match=r"0\.bias is no longer finite at step 10"):
        fit_here(Overflows(), dir="r")
    assert [c.step for c in ls.Run("r").checkpoints] == [5]


def test_a_mask_of_infinities_may_be_saved():
    class Masked(Toy):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("mask", torch.tensor([0, -math.inf]).expand(2, 2))
            return model

    assert fit_here(Masked()).latest.weights()["mask"].tolist() == [[0, -math.inf]] * 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, loss: loss, "step returned a Tensor"),
        (lambda self, loss: {"cost": loss}, 'no "loss"'),
        (lambda self, loss: {"loss": loss.item()}, "has no gradient"),
        (lambda self, loss: {"loss": loss, "name": "x"}, "a str under 'name'"),
        (lambda self, loss: setattr(self, "last", loss), "Assigning to self.last"),
        (
            lambda self, loss: self.net[0].requires_grad_(not self.progress.step) and {"loss": loss},
            "requires_grad changed",
        ),
    ],
)
def test_a_faulty_step_is_refused(step, message):
    class Faulty(Toy):
        monitor = None

        def build_model(self):
            self.net = super().build_model()
            return self.net

        def step(self, model, batch):
            return step(self, super().step(model, batch)["loss"])

    with pytest.raises(ls.Refused, match=message):
        fit_here(Faulty())


@pytest.mark.parametrize("column", [{"attention_mask": np.ones((50, 2))}, {"labels": np.array([[1, -100]] * 50)}])
def test_a_bare_loss_on_a_padded_batch_is_refused(column):
    class Padded(Toy):
        def build_data(self):
            return {"train": rows(50, 0) | column}

    with pytest.raises(ls.Refused, match=r"ls\.Mean\.of"):
        fit_here(Padded())


@pytest.mark.parametrize(
    "layer",
    [nn.LazyLinear(2), nn.Embedding(2, 2, sparse=True), nn.SyncBatchNorm(2), nn.Embedding(2, 2, max_norm=1)],
    ids=["lazy", "sparse", "Sync", "max_norm"],
)
def test_layers_that_would_break_a_promise_are_refused(layer, request):
    class With(Toy):
        def build_model(self):
            return nn.Sequential(layer)

    with pytest.raises(ls.Refused, match=request.node.callspec.id):
        fit_here(With())


def test_a_run_leaves_the_caller_s_trainer_and_generators_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    trainer = Everything()
    before = dict(vars(trainer))
    seed()
    expected = draws()
    seed()
    first = fit_here(trainer)
    assert (draws(), vars(trainer)) == (expected, before)
    assert_same_run(fit_here(trainer), first)


def test_bf16_runs_the_forward_pass_in_bf16():
    class Half(Toy):
        precision = "bf16"

        def build_model(self):
            return super().build_model().float()

        def step(self, model, batch):
            logits = model(batch["x"].float())
            return {"loss": F.cross_entropy(logits, batch["y"]), "half": logits.dtype == torch.bfloat16}

    run = fit_here(Half())
    assert (run.metrics["half"], run.latest.weights()["0.weight"].dtype) == (1, torch.float32)


def test_a_parameter_that_is_a_slice_of_a_larger_tensor():
    class Sliced(Toy):
        def build_model(self):
            model = super().build_model()
            model[0].weight = nn.Parameter(torch.randn(16, 18, dtype=torch.float64)[:, :6])
            return model

    assert_close(fit_here(Sliced()).latest.weights(), plain_loop(Sliced(), 15))


def test_changes_to_the_optimizer_s_state_take_effect():
    class Resets(Toy):
        fused: bool | None = None

        def build_optimizer(self, model):
            self.optimizer = torch.optim.Adam(model.parameters(), self.lr, fused=self.fused)
            return self.optimizer

        def after_update(self, model):
            if self.progress.step == 4:
                self.optimizer.state.clear()

    assert_same_run(fit_here(Resets()), fit_here(Resets(fused=False)), 1e-11)


def test_a_step_may_write_learned_values_into_its_batch():
    class Shifts(Toy):
        in_place: bool

        def step(self, model, batch):
            shift = model[0].bias[:6]
            return super().step(model, {**batch, "x": batch["x"].add_(shift) if self.in_place else batch["x"] + shift})

    assert_same_run(fit_here(Shifts(in_place=True)), fit_here(Shifts(in_place=False)))


@pytest.mark.parametrize(("part", "tracked"), [(lambda model: model[1], 0), (lambda model: model, 15)])
def test_a_part_in_evaluation_mode_stays_so_and_a_whole_model_does_not(part, tracked):
    class Frozen(Toy):
        def build_model(self):
            model = super().build_model()
            part(model).eval()
            return model

    assert fit_here(Frozen(norm=True)).latest.weights()["1.num_batches_tracked"] == tracked


@pytest.mark.parametrize("first", [None, torch.zeros(2)])
def test_a_buffer_that_appears_or_grows_is_refused(first):
    class Grows(Toy):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("seen", first)
            return model

        def step(self, model, batch):
            model.seen = torch.zeros(3)
            return super().step(model, batch)

    with pytest.raises(ls.Refused, match="seen appeared or changed its shape"):
        fit_here(Grows())
