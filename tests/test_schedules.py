"""Schedules, averaged weights, fp16 and the learning-rate finder."""

import math

import pytest
import torch
from torch.optim import lr_scheduler
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, here, stop_and_resume, values

import lockstep as ls
from lockstep import schedules as S


def scheduled(schedule, base=Toy):
    class Scheduled(base):
        def build_schedule(self, optimizer):
            return schedule(optimizer) if callable(schedule) else schedule

    return Scheduled


def factors(run):
    return [value / run.fields["lr"] for _, value in values(run, "train", "lr")]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (S.constant(factor=0.5), [0.5] * 10),
        (S.linear(), [1 - k / 10 for k in range(10)]),
        (S.polynomial(power=3, to=0.1), [0.1 + 0.9 * (1 - k / 10) ** 3 for k in range(10)]),
        (S.cosine("1ep", to=0.2), [0.6 + 0.4 * math.cos(math.pi * min(k, 5) / 5) for k in range(10)]),
        (S.multi_step(["24sample", "1ep", "8step"], 0.5), [1] * 2 + [0.5] * 3 + [0.25] * 3 + [0.125] * 2),
        (S.warmup("4step").then(S.constant()).then(S.linear("2step")), [0.25, 0.5, 0.75] + [1] * 6 + [0.5]),
        (S.warmup("2step").then(S.multi_step(["1ep"])), [0.5] + [1] * 4 + [0.1] * 5),
        (S.linear("1ep", to=0.5).then(S.linear()), [1 - k / 10 for k in range(10)]),
        (S.warmup("20step").then(S.cosine()), [(k + 1) / 20 for k in range(10)]),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.1), [1] * 5 + [0.1] * 5),
    ],
)
def test_a_schedule_advances_once_per_update_under_accumulation(schedule, expected):
    run = fit_here(scheduled(schedule)(train_for="2ep", micro_batch=4), log_every="1step")
    assert factors(run) == pytest.approx(expected)


@pytest.mark.parametrize("scales", [[1, 0.1], {"head": 0.1}])
def test_each_group_has_its_scale(scales):
    class Groups(Toy):
        head_lr: float = 1.0

        def build_optimizer(self, model):
            head = {"params": model[-1].parameters(), "name": "head", "lr": self.lr * self.head_lr}
            return torch.optim.Adam([{"params": model[0].parameters()}, head], self.lr)

    expected = fit_here(scheduled(S.cosine(), Groups)(head_lr=0.1))
    assert_same_run(fit_here(scheduled(S.cosine().scaled(scales), Groups)()), expected, 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: S.warmup(100), "no duration"),
        (lambda _: S.cosine().then(S.linear()), "Only one part"),
        (lambda _: S.cosine().scaled([1, 2]), "2 scales, and the optimizer 1"),
        (lambda _: S.cosine().scaled({"head": 2}), "no parameter group has that name"),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max"), "mode='max'"),
    ],
)
def test_a_faulty_schedule_is_refused(make, message):
    with pytest.raises(ls.Refused, match=message):
        fit_here(scheduled(make)())


class Stuck(Toy):
    """The whole set's value stops improving after the second evaluation, while that of the first rows goes on."""

    train_for = "7ep"
    micro_batch = 4

    def eval_step(self, model, batch):
        return {"loss": 10.0 - min(self.progress.epoch, 2) + (batch["id"] - 5.0) * self.progress.epoch}


PLATEAUS = [S.plateau(0.5, patience=1), lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1)]


@pytest.mark.parametrize("plateau", PLATEAUS)
def test_a_plateau_follows_the_whole_sets_value(fit_on_three, plateau):
    cls = scheduled(plateau, Stuck)
    run = fit_on_three(cls(), log_every="1ep")
    assert factors(run) == [1, 1, 1, 1, 0.5, 0.5, 0.25]
    fit_here(cls(train_for="5ep"), dir="longer", log_every="1ep")
    assert_same_run(fit_here(cls(), dir="longer", log_every="1ep"), run, 1e-10)
    # The stop comes in the step before an evaluation that lowers the rate, so that step is saved twice.
    assert_same_run(
        stop_and_resume(cls, 19, options={"log_every": "1ep", "keep_every": "4ep"}),
        fit_here(cls(), log_every="1ep", keep_every="4ep"),
    )
    again = fit_here(cls(), fork=ls.Run("stopped").folder.path + "/checkpoints/step-000020", log_every="1ep")
    assert factors(again) == [0.5, 0.5, 0.25]


def test_a_plateau_needs_a_monitor():
    with pytest.raises(ls.Refused, match="follows the value of monitor"):
        fit_here(scheduled(S.plateau())(monitor=None))


def test_a_longer_run_is_allowed_only_if_past_rates_stay():
    for number, (schedule, allowed) in enumerate(
        [(S.cosine(), False), (S.warmup("1ep").then(S.multi_step(["2ep"])), True)]
    ):
        cls = scheduled(schedule)
        fit_here(cls(train_for="2ep"), dir=str(number))
        if allowed:
            assert_close(fit_here(cls(), dir=str(number)).latest.weights(), fit_here(cls()).latest.weights(), 0)
        else:
            with pytest.raises(ls.Refused, match="other learning rates"):
                fit_here(cls(), dir=str(number))


class Half(scheduled(S.linear())):
    precision = "fp16"
    train_for = "2ep"

    def build_model(self):
        return super().build_model().float()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)

    def step(self, model, batch):
        return {"loss": 40 * super().step(model, batch | {"x": batch["x"].float()})["loss"]}


def test_an_fp16_overflow_skips_the_update_and_the_schedule_waits():
    run = fit_here(Half(lr=1e-3), log_every="1step")
    skipped = len(values(run, "train", "skipped"))
    assert 0 < skipped < 8
    assert factors(run) == pytest.approx([1 - k / 10 for k in range(10 - skipped)])
    assert_same_run(stop_and_resume(Half, 6, options={"log_every": "1step"}, lr=1e-3), run)


def test_fp16_gradients_are_scaled_back():
    class Mild(Half):
        def step(self, model, batch):
            return {"loss": super().step(model, batch)["loss"] / 400}

    run = fit_here(Mild(lr=1.0))
    assert not values(run, "train", "skipped")
    assert_close(run.latest.weights(), fit_here(Mild(lr=1.0, precision="fp32")).latest.weights(), 1e-3)


def test_averaged_weights_are_evaluated_saved_and_exported():
    plain = fit_here(Toy(norm=True), keep_every="1step")
    past = [checkpoint.weights() for checkpoint in plain.checkpoints]
    shares = [0.8 ** (14 - k) for k in range(15)]
    expected = {name: sum(s * w[name] for s, w in zip(shares, past, strict=True)) / sum(shares) for name in past[0]}
    run = fit_here(Toy(norm=True, average_weights=0.8))
    assert_close(run.latest.weights(), expected | {"1.num_batches_tracked": torch.tensor(15)})
    assert_close(run.latest.weights(averaged=False), past[-1], 0)
    ls.export(Toy(), run.latest, "averaged.safetensors")
    assert here(ls.evaluate, Toy(norm=True), "averaged.safetensors") == run.metrics != plain.metrics


def test_averaged_weights_continue_after_a_resume_and_agree_on_workers(fit_on_three):
    run = fit_here(Everything(average_weights=0.9))
    assert_same_run(stop_and_resume(Everything, 7, average_weights=0.9), run)
    assert_same_run(fit_on_three(Everything(average_weights=0.9)), run, 1e-10)


def test_the_finder_suggests_a_rate_below_where_training_blows_up(tmp_path):
    class Bowl(ls.Trainer):
        """Gradient descent on it converges fastest at 0.05, and diverges above 0.1."""

        def build_model(self):
            return torch.nn.Linear(1, 1, bias=False)

        def build_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), self.lr)

        def step(self, model, batch):
            return {"loss": 10 * (model.weight - 3 + torch.randn(()) / 20).square().sum()}

    curve = here(ls.find_lr, Bowl(), high=1e6)
    assert curve.rates[:2] == pytest.approx([1e-6, 1e-6 * 1e12 ** (1 / 99)])
    assert 0.001 < curve.suggestion < 0.02
    assert curve.rates[-1] < 1
    assert not list(tmp_path.iterdir())
