"""Search, early stopping and results."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher
from scripts import TESTS
from sweeps import RATES, Four, Told, assert_same_sweep, column, note, notes, rows, sweep
from toys import Everything, assert_close, assert_same_run, fit_here, values
from toys import rows as toy_rows

import lockstep as ls

NAN = math.nan


def test_each_trial_is_the_run_that_its_fields_give_alone():
    space = {"lr": tune.loguniform(1e-3, 1e-1), "dropout": tune.uniform(0, 0.5), "batch_size": tune.choice([8, 12])}
    result = sweep(Everything(), space, 5, stopping=None, parallel=1, keep=3)
    assert column(result, "status") == ["finished"] * 5
    for run in result.runs:
        assert_same_run(run, fit_here(Everything(**run.fields)), 1e-12)
    assert result.best.best.metrics["loss"] == min(run.best.metrics["loss"] for run in result.runs)
    assert result.table["loss"].to_pylist() == sorted(column(result, "loss"))


def test_asha_stops_as_tunes_scheduler_would_one_trial_after_another():
    curves = [[5.0, 4, 3, 2], [6.0, 1, 1, 1], [4.0, 4, 4, 1], [3.0, 2, 2, 1.5], [4.5], [1.0, 1, 2.5, 0]]
    result = sweep(Told(), {"curve": curves})
    assert column(result, "epoch") == [4, 1, 3, 4, 1, 4]
    assert column(result, "status") == ["finished", "stopped", "stopped", "finished", "stopped", "finished"]
    assert [run.status for run in result.runs] == column(result, "status")
    assert result.best.fields["curve"] == curves[-1]


def test_the_result_depends_neither_on_how_many_run_at_once_nor_on_their_speed():
    class Uneven(Four):
        def step(self, model, batch):
            time.sleep(0.01 * (self.lr in RATES[0:3:2]))
            return super().step(model, batch)

    for stopping in ("asha", "median"):
        alone = sweep(Four(), {"lr": RATES}, parallel=1, stopping=stopping)
        assert {"stopped", "finished"} == set(column(alone, "status"))
        assert_same_sweep(together := sweep(Uneven(), {"lr": RATES}, stopping=stopping), alone)
        for run, other in zip(together.runs, alone.runs, strict=True):
            assert_same_run(run, other, 1e-12)


def test_grace_and_a_scheduler_of_the_users_own():
    curves = {"curve": [[1.0], [2.0]]}
    assert column(sweep(Told(), curves, grace=2), "epoch") == [4, 2]
    scheduler = tune.schedulers.ASHAScheduler(grace_period=3, mode="min")
    assert column(sweep(Told(), curves, stopping=scheduler), "epoch") == [4, 3]
    assert scheduler.metric is None


def test_a_stopped_trial_can_be_continued_with_fit():
    run = sweep(Four(dropout=0.2), {"lr": [0.05, 1e-5]}).runs[1]
    assert (run.status, run.latest.step) == ("stopped", 8)
    assert_same_run(
        fit_here(Four(dropout=0.2, lr=1e-5), dir=run.dir, keep=1), fit_here(Four(**run.fields), keep=1), 1e-12
    )


def test_nan_is_never_best_and_leaves_the_others_ranking_alone():
    sound = [[5.0, 4, 3, 2], [6.0], [4.0, 4, 4, 1]]
    result = sweep(Told(), {"curve": [[NAN], sound[0], [0.0, NAN], sound[1], [-math.inf], sound[2]]}, grace=2)
    assert column(result, "status")[0::2] == ["failed"] * 3
    assert "loss was not finite" in column(result, "cause")[2]
    assert column(result, "epoch")[1::2] == column(sweep(Told(), {"curve": sound}, grace=2), "epoch")
    assert result.table["trial"].to_pylist()[:3] == [5, 1, 3]


def test_repeats_are_ranked_and_stopped_by_their_mean():
    class Folds(Four):
        fold: int = 0
        level: float = 0.0

        def eval_step(self, model, batch):
            return {"loss": {0.0: [3, 3, 3], 1.0: [0, 5, 7], 2.0: [2, 4, 0.6]}[self.level][self.fold]}

    for parallel in (1, 2):
        result = sweep(Folds(), {"level": [0, 1, 2]}, repeat={"fold": range(3)}, parallel=parallel)
        assert column(result, "epoch") == [4] * 3 + [1] * 3 + [4] * 3
        assert result.table["mean"].to_pylist() == pytest.approx([2.2] * 3 + [3] * 3 + [4] * 3)
        assert (result.best.fields["level"], result.best.fields["fold"]) == (2, 2)


def test_grids_lists_and_draws():
    def drawn(space, trials=None, **options):
        result = sweep(Four(train_for="1step"), space, trials, **options)
        return [tuple(row[name] for name in space) for row in rows(result)]

    assert drawn({"lr": [1, 2], "norm": tune.grid_search([True, False])}) == [(1, 1), (1, 0), (2, 1), (2, 0)]
    assert len(set(drawn({"lr": [1, 2, 3], "seed": range(3)}, 8))) == 8
    assert drawn({"lr": [1, 2]}, 5) == [(1,), (2,)]
    assert drawn({"lr": tune.choice([3, 2, 1])}, search="grid") == [(3,), (2,), (1,)]
    mixed = drawn({"seed": "grid:1,2", "lr": "1e-3..1", "clip": tune.sample_from(lambda c: c["lr"] * 2)}, 4)
    assert [seed for seed, _, _ in mixed] == [1, 2, 1, 2]
    assert len({lr for _, lr, _ in mixed}) == 4 and all(1e-3 <= lr <= 1 and clip == 2 * lr for _, lr, clip in mixed)


def test_values_that_are_objects_and_entries_of_a_mapping():
    class Parts(Four):
        activation: type = torch.nn.Tanh
        sizes: dict = {"hidden": {"width": 4}, "out": 3}  # noqa: RUF012

        def build_model(self):
            width = self.sizes["hidden"]["width"]
            layers = torch.nn.Linear(6, width), self.activation(), torch.nn.Linear(width, self.sizes["out"])
            return torch.nn.Sequential(*layers).double()

    space = {"activation": [torch.nn.ReLU, torch.nn.Sigmoid], "sizes": {"hidden": {"width": [5, 7]}}}
    result = sweep(Parts(train_for="1ep"), space)
    assert column(result, "sizes.hidden.width") == [5, 7, 5, 7]
    alone = fit_here(Parts(train_for="1ep", activation=torch.nn.Sigmoid, sizes={"hidden": {"width": 7}, "out": 3}))
    assert_same_run(result.runs[3], alone, 1e-12)


def test_a_finished_sweep_takes_more_trials_and_repeats_none():
    class Counted(Four):
        def build_model(self):
            note("built", self.lr)
            return super().build_model()

    space = {"lr": tune.loguniform(1e-4, 1)}
    first = column(sweep(Counted(), space, 3, dir="s", parallel=1), "lr")
    os.remove("built")
    more = sweep(Counted(), space, 7, dir="s", parallel=1)
    assert len(notes("built")) == 4 and not set(map(float, notes("built"))) & set(first)
    assert_same_sweep(more, sweep(Four(), space, 7))


class Bowl(Four):
    x: float = 0.0
    train_for = "1step"

    def eval_step(self, model, batch):
        return {"loss": (self.x - 0.3) ** 2}


def test_tpe_learns_and_remembers_from_start_to_start():
    space, options = {"x": tune.uniform(-5, 5)}, {"search": "tpe", "parallel": 1}
    whole = sweep(Bowl(), space, 40, **options)
    assert np.median(column(whole, "loss")[20:]) < np.median(column(whole, "loss")[:10]) / 2
    sweep(Bowl(), space, 13, dir="parts", **options)
    assert_same_sweep(sweep(Bowl(), space, 40, dir="parts", **options), whole)


class Halving(Searcher):
    """Suggests half of the last loss, three times."""

    def __init__(self):
        super().__init__()
        self.x, self.left = 4.3, 3

    def suggest(self, trial_id):
        self.left -= 1
        return {"x": self.x} if self.left >= 0 else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.x = result["loss"] / 2


def test_any_searcher():
    result = sweep(Bowl(), {}, 10, search=ConcurrencyLimiter(Halving(), 1))
    assert column(result, "x") == pytest.approx([4.3, 8, 7.7**2 / 2])
    assert result.status == "finished"


def test_a_suggestion_that_was_not_noted_before_a_kill_is_not_asked_for_again():
    sweep(Bowl(), {}, 2, search=ConcurrencyLimiter(Halving(), 1), dir="s")
    os.remove("s/trials/0001.json")
    shutil.rmtree("s/trial-0001")
    result = sweep(Bowl(), {}, 3, search=ConcurrencyLimiter(Halving(), 1), dir="s")
    assert column(result, "x") == pytest.approx([4.3, 8, 7.7**2 / 2])


def test_a_time_limit_saves_and_stops_and_a_higher_one_goes_on():
    class Slow(Four):
        def step(self, model, batch):
            time.sleep(0.02 * os.path.exists("slow"))
            return super().step(model, batch)

    Path("slow").touch()
    result = sweep(Slow(train_for="40ep"), {"lr": RATES}, time_limit="1.5s", dir="s")
    assert result.status == "stopped" and "waiting" in column(result, "status")
    steps = column(result, "step")
    assert column(sweep(Slow(train_for="40ep"), {"lr": RATES}, time_limit="1s", dir="s"), "step") == steps
    os.remove("slow")
    assert_same_sweep(
        sweep(Slow(train_for="40ep"), {"lr": RATES}, dir="s"), sweep(Four(train_for="40ep"), {"lr": RATES})
    )


class Reading(Four):
    rows: int = 60
    noise: float = 0.0
    train_for = "1ep"

    def build_data(self):
        note("builds")
        data = toy_rows(self.rows, 0)
        return {"train": ls.data(data).augment(self.disturb), "val": data}

    def disturb(self, row):
        return {**row, "x": row["x"] + self.noise}


def test_data_is_built_once_for_each_value_that_it_reads():
    result = sweep(Reading(), {"lr": [0.1, 0.01], "noise": [0.0, 1.0], "rows": [30, 40], "seed": [0, 1]}, stopping=None)
    assert len(notes("builds")) == 2
    for run in result.runs[::3]:
        assert_same_run(run, fit_here(Reading(**run.fields)), 1e-12)


def test_data_that_is_drawn_at_random_follows_the_seed():
    class Random(Four):
        def build_data(self):
            note("builds")
            return {name: {"x": torch.randn(20, 6).double(), "y": torch.randint(3, (20,))} for name in ("train", "val")}

    result = sweep(Random(), {"lr": [0.1, 0.01]}, repeat={"seed": [0, 1]}, stopping=None)
    assert len(notes("builds")) == 2
    assert_same_run(result.runs[3], fit_here(Random(lr=0.01, seed=1), keep=1), 1e-12)


def test_a_file_is_read_once_even_where_the_rest_of_the_data_changes(monkeypatch):
    from lockstep.datasets import scanning

    class Files(Reading):
        def build_data(self):
            noise = self.noise
            return {"train": ls.read("a.parquet").augment(lambda r: {**r, "x": r["x"] + noise}), "val": toy_rows(9, 1)}

    data, read_whole = toy_rows(30, 0), scanning.read_whole
    pq.write_table(pa.table({"x": list(data["x"]), "y": data["y"]}), "a.parquet")
    monkeypatch.setattr(scanning, "read_whole", lambda source: note("reads", source.rows) or read_whole(source))
    result = sweep(Files(), {"noise": [0.0, 1.0, 2.0]})
    assert notes("reads").count("30") == 1
    assert_same_run(result.runs[2], fit_here(Files(noise=2.0)), 1e-12)


def test_an_iterable_data_set():
    class Items(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": torch.randn(6).double(), "y": i % 3} for i in range(24))

    class Streaming(Four):
        def build_data(self):
            return {"train": Items(), "val": toy_rows(9, 1)}

    result = sweep(Streaming(), {"lr": [0.1, 0.01, 0.001]}, stopping=None)
    assert_same_run(result.runs[2], fit_here(Streaming(lr=0.001), keep=1), 1e-12)


class Scaled(Four):
    scale: float = 1.0

    def step(self, model, batch):
        return super().step(model, {**batch, "x": self.change(batch["x"])})


class Derives(Scaled):
    def __init__(self, offset, scale=1.0, **fields):
        super().__init__(scale=scale, batch_size=8, **fields)
        self.lr *= scale
        self.change = lambda x: x * self.scale + offset


class Draws(Scaled):
    def build_data(self):
        self.random, self.calls = np.random.default_rng(0), []
        return super().build_data()

    def change(self, x):
        self.calls.append(0)
        return x * self.factor + self.random.normal() + len(self.calls) / 100

    @functools.cached_property
    def factor(self):
        return self.scale


@pytest.mark.parametrize("make", [functools.partial(Derives, 0.5), Draws])
def test_what_init_works_out_and_what_a_trial_changes_stay_its_own(make):
    result = sweep(make(), {"scale": [2.0, 1.0], "lr": [0.1, 0.01]}, stopping=None, parallel=1)
    for run, row in zip(result.runs, rows(result), strict=True):
        assert_same_run(run, fit_here(make(scale=row["scale"], lr=row["lr"]), keep=1), 1e-12)


@pytest.mark.parametrize("pack", [1, 2])
def test_trained_weights_do_not_reach_the_next_trial_through_a_global_module(pack):
    pretrained = Four(norm=True).build_model()

    class Reuses(Four):
        def build_model(self):
            return pretrained

    result = sweep(Reuses(), {"lr": [0.1, 0.01]}, stopping=None, parallel=1, pack=pack)
    assert_same_run(result.runs[1], fit_here(Reuses(lr=0.01), keep=1), 1e-12)


def test_a_grid_is_continued_with_its_fields_in_another_order():
    trainer = Four(train_for="1step")
    sweep(trainer, {"lr": [1, 2], "seed": [1, 2]}, 2, search="grid", dir="s")
    result = sweep(trainer, {"seed": [1, 2], "lr": [1, 2]}, search="grid", dir="s")
    assert [(row["lr"], row["seed"]) for row in rows(result)] == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_a_replay_has_the_sweeps_fields_and_asks_for_what_no_record_holds():
    class Activated(Four):
        activation: object = None

        def build_model(self):
            return torch.nn.Sequential(super().build_model(), self.activation())

    result = sweep(Activated(batch_size=7), {"activation": [torch.nn.Identity]}, dir="s")
    assert result.command == "ls.fit(Activated(batch_size=7, activation=torch.nn.modules.linear.Identity))"
    with pytest.raises(ls.Refused, match="Give the Trainer that value"):
        ls.replay(Activated(), "s")
    assert_close(
        ls.replay(Activated(activation=torch.nn.Identity), "s", device="cpu").best.weights(), result.best.best.weights()
    )


def test_a_trainer_of_a_scripts_own_model():
    def make(**fields):
        torch.manual_seed(0)
        model, data = torch.nn.Linear(6, 3).double(), toy_rows(30, 0)
        loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])  # noqa: E731
        return ls.Trainer.of(model, loss, train=data, val=data, train_for="2ep", **fields)

    for pack in (1, 2):
        result = sweep(make(), {"lr": [0.1, 0.01]}, stopping=None, pack=pack)
        assert_close(result.runs[1].latest.weights(), fit_here(make(lr=0.01)).latest.weights())


class TestPopulation:
    SPACE = {"lr": tune.loguniform(1e-4, 0.3), "dropout": tune.uniform(0, 0.3), "norm": [False, True]}  # noqa: RUF012

    def test_a_fork_trains_with_the_mutated_rate_from_its_parents_state(self):
        result = sweep(Four(train_for="8ep"), self.SPACE, 4, stopping="pbt", log_every="1step")
        table, runs = rows(result), result.runs
        children = [row for row in table if row["parent"] is not None]
        assert len(children) == 7 and column(result, "status").count("finished") == 4
        for child in children:
            parent, used = table[child["parent"]], values(runs[child["trial"]], "train", "lr")
            assert used[0] == (child["parent_step"] + 1, child["lr"]) and {lr for _, lr in used} == {child["lr"]}
            assert child["lr"] != parent["lr"] and 1e-4 <= child["lr"] <= 0.3 and child["norm"] == parent["norm"]
        # With keep=1 each parent has since deleted the checkpoint that it was forked from.
        assert any(c["parent_step"] not in [kept.step for kept in runs[c["parent"]].checkpoints] for c in children)

    def test_it_is_repeatable_and_the_winner_can_be_replayed(self):
        trainer = Four(train_for="8ep", seed=1)
        result = sweep(trainer, self.SPACE, 4, stopping="pbt", dir="s")
        assert_same_sweep(sweep(trainer, self.SPACE, 4, stopping="pbt", parallel=1, pack=2), result)
        assert len(result.lineage()) > 1 and result.command == "ls.replay(Four(train_for='8ep', seed=1), 's')"
        for _ in range(2):
            again = ls.replay(trainer, "s", dir="again", device="cpu")
            assert again.best.step == result.best.best.step
            assert_close(again.best.weights(), result.best.best.weights())


def test_the_worst_trials_lose_their_checkpoints_beyond_max_gb(capsys):
    result = sweep(Four(), {"lr": RATES[:7]}, max_gb=0, dir="s", stopping=None)
    kept = [bool(ls.Run(dir).checkpoints) for dir in result.table["dir"].to_pylist()]
    assert kept == [True] * 3 + [False] * 4
    assert all(len(run.checkpoints) <= 2 and len(run.history) for run in result.runs)
    assert capsys.readouterr().out.count("max_gb") == 1
    worst = ls.Run(result.table["dir"][-1].as_py())
    assert fit_here(Four(**worst.fields), dir=worst.dir).best.metrics["loss"] == pytest.approx(
        result.table["loss"][-1].as_py()
    )


def test_a_trial_that_was_continued_keeps_its_checkpoints():
    run = sweep(Told(), {"curve": [[1.0], [2.0], [3.0], [4.0]]}, dir="s").runs[3]
    fit_here(Told(curve=[4.0]), dir=run.dir)
    sweep(Told(), {"curve": [[1.0], [2.0], [3.0], [4.0]]}, dir="s", max_gb=0)
    assert run.latest.step == 32


def test_it_opens_later_with_no_ray_and_no_torch():
    result = sweep(Four(), {"lr": RATES[:3]}, dir="s")
    assert result.command == f"ls.fit(Four(lr={result.best.fields['lr']}))"
    code = "import sys, lockstep as ls; s = ls.Sweep('s'); print(s.table['lr'][0], s.best.dir, s.status, len(s.runs), "
    code += "{'ray', 'torch'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"{result.best.fields['lr']} {result.best.dir} finished 3 set()\n"


def test_tensorboard_shows_each_setting_on_the_hparams_page():
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import hparams_plugin
    from werkzeug.test import Client

    result = sweep(Four(), {"lr": [0.1, 0.01], "norm": [True]}, repeat={"seed": [0, 1]}, stopping=None)
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(result.dir).Reload()
    context = base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(events, result.dir))
    page = Client(hparams_plugin.HParamsPlugin(context).get_plugin_apps()["/session_groups"])
    request = {"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"], "aggregationType": "AGGREGATION_AVG"}
    groups = json.loads(page.post("/", data=json.dumps(request)).data)["sessionGroups"]
    shown = {
        g["hparams"]["lr"]: m["value"] for g in groups for m in g["metricValues"] if m["name"]["tag"] == "val/loss"
    }
    means = {lr: np.mean([r.metrics["loss"] for r in result.runs if r.fields["lr"] == lr]) for lr in (0.1, 0.01)}
    assert shown == pytest.approx(means)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"lrr": [1]}, {}, "no field 'lrr' to sweep. Did you mean 'lr'"),
        ({"workers": [1, 2]}, {}, "workers is an option"),
        ({"monitor": ["loss:min"]}, {}, "monitor ranks the trials"),
        ({"lr": [0.1, -1]}, {}, "lr=-1 is not valid"),
        ({"lr": []}, {}, "no value for lr"),
        ({"batch_size": tune.uniform(1, 9)}, {}, "batch_size=.* is not valid"),
        ({"lr.x": [1]}, {}, "lr, which is not a mapping"),
        ({"lr": "1e-4...1e-1"}, {}, "is not a range"),
        ({}, {"search": "tpe"}, "nothing to sweep"),
        ({"seed": tune.sample_from(lambda _: 1)}, {"search": "tpe"}, "OptunaSearch cannot search"),
        ({"lr": [1]}, {"stopping": tune.schedulers.ASHAScheduler(), "grace": 2}, "its grace_period"),
        ({"lr": "1..0.1"}, {}, "from its lowest"),
        ({}, {}, "nothing to sweep"),
        ([0.1], {}, "Give a dict"),
        ({"lr": "0..1"}, {"search": "grid"}, "needs a list for lr"),
        ({"lr": [1]}, {"search": "tpee"}, "Did you mean 'tpe'"),
        ({"lr": [1]}, {"stopping": "ahsa"}, "Did you mean 'asha'"),
        ({"lr": [1]}, {"stopping": tune.schedulers.HyperBandScheduler()}, "Tune's own controller"),
        ({"lr": [1]}, {"stopping": tune.schedulers.MedianStoppingRule()}, "time_attr"),
        ({"lr": [1]}, {"stopping": tune.schedulers.ASHAScheduler(mode="max")}, "monitor says"),
        ({"seed": [1, 2]}, {"stopping": "pbt"}, "a field of floats"),
        ({"lr": [1]}, {"repeat": {"lr": [1]}}, "both swept and repeated"),
        ({"lr": [1]}, {"repeat": {"fold": [1]}}, "no field 'fold'"),
        ({"lr": [1]}, {"repeat": 5}, "name a field"),
        ({"lr": [1]}, {"packs": 5}, "Did you mean 'pack'"),
        ({"lr": [1]}, {"workers": 500}, "cannot be met"),
        ({"lr": range(1000), "seed": range(1000)}, {}, "limit of 100,000 trials"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(space, options, message):
    with pytest.raises(ls.Refused, match=message):
        sweep(Four(), space, **options)
    assert not os.listdir()


def test_a_sweep_needs_something_to_rank_by():
    class NoVal(Four):
        def build_data(self):
            return {"train": toy_rows(9, 0)}

    for trainer, message in ((Four(monitor=None), "monitor, which is None"), (NoVal(), 'Add "val"')):
        with pytest.raises(ls.Refused, match=message):
            sweep(trainer, {"lr": [1]})


def test_a_change_that_would_make_trials_unlike_is_refused():
    before = sweep(Four(), {"lr": [0.1, 0.01]}, dir="s").table
    for trainer, space, options, line in [
        (Four(), {"lr": [0.1, 0.02]}, {}, "lr: 'one of 0.1, 0.01' -> 'one of 0.1, 0.02'"),
        (Four(dropout=0.5), {"lr": [0.1, 0.01]}, {}, "dropout: 0.0 -> 0.5"),
        (Four(), {"lr": [0.1, 0.01]}, {"stopping": "none"}, "stopping: 'asha' -> 'none'"),
        (Four(val_rows=7), {"lr": [0.1, 0.01]}, {}, "'val' data: '40 rows"),
    ]:
        with pytest.raises(ls.Refused, match=line):
            sweep(trainer, space, dir="s", **options)
    with pytest.raises(ls.Refused, match="not a run"):
        fit_here(Four(), dir="s")
    with pytest.raises(ls.Refused, match="not a sweep"):
        sweep(Four(), {"lr": [1]}, dir="s/trial-0000")
    assert ls.Sweep("s").table == before and ls.Sweep("s").status == "finished"


def test_a_sweep_of_format_1_opens_and_continues():
    shutil.copytree(TESTS / "fixtures/sweep-1", "s")
    assert column(ls.Sweep("s"), "status") == ["finished", "stopped"] and ls.Sweep("s").best.best.weights()
    trainer, space = Four(train_for="2ep"), {"lr": [0.1, 1e-4, 0.2]}
    assert_same_sweep(sweep(trainer, space, search="grid", dir="s"), sweep(trainer, space, search="grid"))
    Path("s/sweep.json").write_text('{"product": "lockstep", "format": 99}')
    with pytest.raises(ls.Refused, match="Upgrade Lockstep"):
        ls.Sweep("s")


def test_another_programs_sweep_json_is_not_taken_for_a_newer_format():
    Path("sweep.json").write_text('{"product": "other", "format": 1}')
    with pytest.raises(ls.Refused, match="damaged, or another program's"):
        ls.Sweep(".")
