"""init_from, fork, stages, permanent checkpoints, the first evaluation, and going back after a divergence."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from toys import (
    Everything,
    Toy,
    assert_close,
    assert_same_run,
    fit_here,
    here,
    plain_loop,
    stop_and_resume,
    stopping_at,
    values,
)

import lockstep as ls


def initial(trainer):
    return fit_here(trainer, keep_initial=True).checkpoints[0].weights()


def test_init_from_takes_a_checkpoint_a_run_or_a_plain_file(fit_on_three):
    run = fit_here(Toy(seed=3))
    weights = run.best.weights()
    safetensors.torch.save_file(weights, "w.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": value for name, value in weights.items()}}, "w.pt")
    for source in (run.best, run, run.dir, Path(run.best.path), "w.safetensors", "w.pt"):
        assert_close(initial(Toy(init_from=source)), weights, 0)
    assert_same_run(fit_on_three(Toy(init_from="w.pt")), fit_here(Toy(init_from="w.pt")), 1e-10)


class Wider(Toy):
    def build_model(self):
        return nn.Sequential(*super().build_model()[:4], nn.Linear(16, 5), nn.PReLU()).double()


def test_keys_that_do_not_fit_are_listed_and_refused_unless_left_out():
    weights = fit_here(Toy()).best.weights() | {"old.scale": torch.ones(1)}
    torch.save(weights, "w.pt")
    with pytest.raises(ls.Refused) as refusal:
        fit_here(Wider(init_from="w.pt"))
    for line in (
        "missing: 5.weight",
        "not in the model: old.scale",
        "4.weight ([3, 16] there, [5, 16] here)",
        "init_skip",
    ):
        assert line in str(refusal.value)
    with pytest.raises(ls.Refused, match=r"missing: 5\.weight"):
        fit_here(Wider(init_from="w.pt", init_skip=["4", "old"]))
    with pytest.raises(ls.Refused, match="'head', which names no weights"):
        fit_here(Wider(init_from="w.pt", init_skip=["head"]))
    expected = initial(Wider()) | {name: weights[name] for name in ("0.weight", "0.bias")}
    assert_close(initial(Wider(init_from="w.pt", init_skip=["4", "5.*", "old"])), expected, 0)


def test_a_file_that_would_run_code_is_refused():
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"0.weight": Marker()}, "w.pt")
    Path("text.pt").write_text("hello")
    for name, message in {"w.pt": "would run code", "text.pt": "damaged", "none": "nothing there"}.items():
        with pytest.raises(ls.Refused, match=message):
            fit_here(Toy(init_from=name))
    assert not Path("ran").exists()


def test_a_run_continues_once_its_origin_has_moved_or_gone_but_not_from_another():
    for seed in (1, 2):
        ls.export(Toy(), fit_here(Toy(seed=seed)), f"{seed}.safetensors")
    expected = fit_here(Toy(init_from="1.safetensors"))
    fit_here(Toy(init_from="1.safetensors", train_for="1ep"), dir="r")
    for other in ("2.safetensors", None):
        with pytest.raises(ls.Refused, match=r"init_from: '1\.safetensors' -> "):
            fit_here(Toy(init_from=other), dir="r")
    os.rename("1.safetensors", "moved.safetensors")
    fit_here(Toy(init_from="moved.safetensors", train_for="2ep"), dir="r")
    os.remove("moved.safetensors")
    assert_close(fit_here(Toy(init_from="moved.safetensors"), dir="r").latest.weights(), expected.latest.weights(), 0)


def test_a_fork_with_no_change_goes_on_as_its_parent(fit_on_three):
    parent = fit_here(Everything(average_weights=0.9), keep_every="7step")
    [middle] = [checkpoint for checkpoint in parent.checkpoints if checkpoint.step == 7]
    assert_close(fit_here(Everything(average_weights=0.9), fork=middle).latest.weights(), parent.latest.weights(), 0)
    assert_close(
        fit_on_three(Everything(average_weights=0.9), fork=middle.path).latest.weights(), parent.latest.weights()
    )


def test_a_fork_applies_a_lower_rate_over_the_whole_state():
    class Stepping(Toy):
        def build_schedule(self, optimizer):
            return torch.optim.lr_scheduler.MultiStepLR(optimizer, [5], 0.1)

    parent = fit_here(Toy(train_for="1ep"), dir="parent")
    fit_here(Toy(lr=0.002, train_for="2ep"), fork=parent.latest, dir="child")
    with pytest.raises(ls.Refused, match="fork: None -> "):
        fit_here(Toy(train_for="1ep"), fork=parent.latest, dir="parent")
    shutil.rmtree("parent")
    child = fit_here(Toy(lr=0.002), dir="child")
    assert_close(child.latest.weights(), fit_here(Stepping()).latest.weights())
    assert [step for step, _ in values(child, "val", "loss")] == [10, 15]


def test_a_fork_with_another_batch_size_goes_on_from_the_same_rows():
    child = fit_here(Toy(batch_size=25), fork=fit_here(Toy(train_for="2ep")))
    assert values(child, "val", "loss") == [(6, child.metrics["loss"])]
    assert child.history["epoch"][0].as_py() == 3


def test_a_fork_that_cannot_be_made_is_refused():
    class Plain(Toy):
        def build_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), self.lr)

    parent = fit_here(Toy(train_for="2ep"))
    ls.export(Toy(), parent, "w.safetensors")
    for trainer, fork, message in [
        (Toy(train_for="2ep"), parent, "Raise train_for"),
        (Plain(), parent, "use init_from"),
        (Toy(), "w.safetensors", "only weights"),
    ]:
        with pytest.raises(ls.Refused, match=message):
            fit_here(trainer, fork=fork)


def test_permanent_and_initial_checkpoints_stay():
    run = fit_here(
        Toy(description="a note\nin two lines", monitor=None), keep=1, keep_every="4step", keep_initial=True, dir="r"
    )
    assert [checkpoint.step for checkpoint in run.checkpoints] == [0, 4, 8, 12, 15]
    assert_close(run.checkpoints[0].weights(), plain_loop(Toy(), 0), 0)
    assert run.fields["description"] == "a note\nin two lines"
    longer = fit_here(Toy(train_for="4ep", monitor=None), keep=1, dir="r")
    assert [checkpoint.step for checkpoint in longer.checkpoints] == [0, 4, 8, 12, 20]


@pytest.mark.parametrize(
    ("first", "steps"), [("0step", [0, 5, 10, 15]), ("2step", [2, 5, 10, 15]), ("2ep", [10, 15]), ("9ep", [15])]
)
def test_the_first_evaluation_is_where_it_is_asked_for(first, steps):
    run = fit_here(Everything(first_eval=first))
    assert [step for step, _ in values(run, "val", "loss")] == steps
    assert_close(run.latest.weights(), fit_here(Everything()).latest.weights(), 0)
    assert_same_run(stop_and_resume(Everything, steps[0], evaluating=True, first_eval=first), run)


class Tuned(Toy):
    frozen: bool = False

    def build_model(self):
        with open("workers", "a") as file:
            print(os.getpid(), file=file)
        model = super().build_model()
        return ls.freeze(model[0]) and model if self.frozen else model


def three_stages(cls, **options):
    with ls.Stages(**options) as stages:
        head = stages.fit("head", cls(frozen=True, train_for="1ep"), keep_initial=True)
        whole = stages.fit("whole", cls(lr=0.001), keep_initial=True)
        return head, whole, stages.evaluate("test", cls(), "val")


@pytest.mark.usefixtures("cluster")
def test_stages_follow_each_other_on_the_same_workers():
    head, whole, metrics = three_stages(Tuned, workers=1, dir="stages")
    assert set(Path("workers").read_text().split()) - {str(os.getpid())} == {Path("workers").read_text().split()[0]}
    assert torch.equal(head.checkpoints[0].weights()["0.weight"], head.best.weights()["0.weight"])
    assert_close(whole.checkpoints[0].weights(), head.best.weights(), 0)
    assert metrics == json.loads(Path("stages/test/result.json").read_text())["metrics"] == whole.best.metrics


def test_stages_resume_as_a_whole_even_after_a_move(capsys):
    with pytest.raises(KeyboardInterrupt):
        here(three_stages, stopping_at(Tuned, 7), dir="stages")
    assert "run the stages again with dir='stages'" in capsys.readouterr().out
    os.rename("stages", "moved")
    _, whole, metrics = here(three_stages, Tuned, dir="moved")
    assert "Nothing to do" in capsys.readouterr().out
    _, expected, expected_metrics = here(three_stages, Tuned)
    assert_same_run(whole, expected)
    assert metrics == expected_metrics


def test_a_stage_whose_predecessor_has_moved_on_says_what_to_do():
    def two_stages(first, second):
        with here(ls.Stages, dir="stages") as stages:
            stages.fit("first", Toy(monitor=None, train_for=first))
            stages.fit("second", second)

    two_stages("1ep", Toy())
    with pytest.raises(ls.Refused, match=r"(?s)lr: .*from a checkpoint\.$"):
        two_stages("1ep", Toy(lr=0.5))
    with pytest.raises(ls.Refused, match=r"(?s)init_from: .*delete or rename this one"):
        two_stages("2ep", Toy())


class Poisoned(Toy):
    """Some batches blow the weights up. They are still finite afterwards, and every later loss is not."""

    bad: tuple[int, ...] = (12,)
    train_for = "60step"
    eval_every = "10step"
    rollbacks = 1

    def after_update(self, model):
        if self.progress.step - 1 in self.bad:
            model[-1].weight.fill_(self.fill)

    fill: float = 1e308


def test_a_diverged_run_goes_back_and_carries_on_past_the_bad_batches(fit_on_three):
    run = fit_here(Poisoned(), keep=1)
    assert run.rollbacks == [range(10, 33)]
    assert values(run, "train", "rolled_back") == [(33, 23)]
    assert_close(run.latest.weights(), plain_loop(Toy(), 60, skip=range(10, 33)))
    assert_same_run(fit_on_three(Poisoned(micro_batch=4), keep=1, save_every="3step"), run, 1e-10)


@pytest.mark.parametrize("step", [11, 25, 35])
def test_a_resume_agrees_on_the_steps_that_were_given_up(step):
    run, expected = stop_and_resume(Poisoned, step, options={"keep": 1}), fit_here(Poisoned(), keep=1)
    assert_same_run(run, expected)
    assert run.rollbacks == expected.rollbacks


def test_weights_that_are_not_finite_go_back_to_the_start_or_at_the_end():
    run = fit_here(Poisoned(bad=(2, 55), fill=float("nan"), rollbacks=2), save_every="4step")
    assert run.rollbacks == [range(10), range(50, 60)]
    assert_close(run.latest.weights(), plain_loop(Toy(), 50, skip=range(10)))
    assert (run.status, run.latest.step, run.latest.metrics) == ("finished", 60, run.metrics)


def test_going_back_is_bounded_and_may_be_allowed_later():
    fields = {"bad": (12, 44), "train_for": "80step"}
    with pytest.raises(ls.RunFailed, match="non-finite"):
        fit_here(Poisoned(**fields), dir="r")
    run = fit_here(Poisoned(**fields, rollbacks=2), dir="r")
    assert [steps.start for steps in run.rollbacks] == [10, 40]
    assert_same_run(run, fit_here(Poisoned(**fields, rollbacks=2)))


class Headed(Toy):
    def build_model(self):
        self.head, self.scale = nn.Linear(3, 3).double(), nn.Parameter(torch.ones((), dtype=torch.float64))
        return super().build_model()

    def build_optimizer(self, model):
        return torch.optim.Adam([*model.parameters(), *self.head.parameters(), self.scale], self.lr)

    def step(self, model, batch):
        return super().step(lambda x: self.head(model(x)) * self.scale, batch)


def test_what_is_trained_beside_the_model_is_carried_on_or_missed_aloud(capsys):
    run = fit_here(Headed())
    assert (
        fit_here(Headed(init_from=run.latest, lr=0)).metrics == run.metrics == here(ls.evaluate, Headed(), run.latest)
    )
    assert fit_here(Headed(init_from=run.latest, init_skip=["self.head"], lr=0)).metrics != run.metrics
    ls.export(Headed(), run, "w.safetensors")
    assert "It lacks self.head" in capsys.readouterr().out
    with pytest.raises(ls.Refused, match="head is trained too"):
        here(ls.evaluate, Headed(), "w.safetensors")
