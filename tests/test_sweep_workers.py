"""Sweeps on a Ray cluster of 4 CPUs."""

import os
import signal
import sys
import time
import weakref
from unittest.mock import Mock

import pytest
import ray
import torch
from sweeps import RATES, Four, assert_same_sweep, column, note, notes, once, sweep
from toys import assert_same_run, here

import lockstep as ls
from lockstep.cluster import inspection, nodes
from lockstep.cluster.launcher import Launcher
from lockstep.trainers.options import Options
from lockstep.trainers.storage import Folder

pytestmark = pytest.mark.usefixtures("cluster")


class Watched(Four):
    dropout = 0.1
    micro_batch = 6

    def __init__(self, **fields):
        super().__init__(**fields)
        self.rate = self.lr

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), self.rate)

    def build_data(self):
        note("builds")
        return super().build_data()

    def build_model(self):
        note("processes", os.getpid())
        return super().build_model()


def assert_all_free():
    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != 4:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_stopped_two_worker_trials_free_both_workers_for_the_next(capsys):
    assert_all_free()
    result = sweep(Watched(), {"lr": RATES}, workers=2)
    assert "2 at a time, each on 2 CPU workers, on the Ray cluster" in capsys.readouterr().out
    assert len(set(notes("processes"))) == 4 and len(notes("builds")) == 1
    assert column(result, "status").count("stopped") > 4
    expected = here(ls.sweep, Watched(), {"lr": RATES})
    assert_same_sweep(result, expected)
    for run, other in zip(result.runs, expected.runs, strict=True):
        assert_same_run(run, other, 1e-10)
    assert_all_free()


def test_a_lost_worker_and_an_error_on_one_rank():
    class Faulty(Watched):
        def step(self, model, batch):
            if self.progress.step == 12 and self.lr == 0.1 and once("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.progress.step == 2 and self.lr == 0.2 and once("raised"):
                raise ValueError("on one rank")
            return super().step(model, batch)

    space = {"lr": [0.1, 0.2, 0.05]}
    result = sweep(Faulty(), space, workers=2, stopping=None)
    assert column(result, "cause") == [None, "ValueError: on one rank", None] and os.path.exists("killed")
    assert_same_run(result.runs[0], here(ls.fit, Watched(lr=0.1), keep=1), 1e-10)


def test_packs_and_a_population_take_only_the_room_that_other_jobs_leave(capsys):
    assert_all_free()
    other = ray.util.placement_group([{"CPU": 2}])
    ray.get(other.ready())
    while ray.available_resources().get("CPU") != 2:
        time.sleep(0.05)
    try:
        result = sweep(Watched(), {"lr": "1e-4..0.3"}, 6, stopping="pbt", pack=3)
    finally:
        ray.util.remove_placement_group(other)
    output = capsys.readouterr().out
    assert "2 at a time" in output and "unpacked" not in output
    assert_same_sweep(result, here(ls.sweep, Watched(), {"lr": "1e-4..0.3"}, 6, stopping="pbt"))


def test_a_warm_worker_keeps_no_earlier_trials_weights():
    class Counts(Four):
        def build_model(self):
            model, earlier = super().build_model(), vars(sys).setdefault("earlier_weights", [])
            note("alive", sum(weight() is not None for weight in earlier))
            earlier.append(weakref.ref(model[0].weight))
            return model

    sweep(Counts(train_for="1ep"), {"lr": RATES[:4]}, workers=2, parallel=1)
    assert notes("alive") == ["0"] * 8


def test_groups_that_leave_their_cpus_to_a_pipeline_make_no_room_for_more(monkeypatch):
    monkeypatch.setattr("lockstep.cluster.groups._LOOK_SECONDS", 0)
    monkeypatch.setattr(
        "lockstep.cluster.supervisor.Workers", lambda *_: Mock(are_up=True, nodes=[])
    )  # They take no CPU.
    assert_all_free()
    with Launcher(Options(workers=2, device="cpu")) as launcher:
        groups = launcher.groups(8, Folder.at("logs"))
        first, second = groups.more(print)
        for supervisor in (first, second):
            supervisor.warm_up(groups.each, leave_cpus=True)
        assert groups.more(print) == []
        second.close()
        assert len(groups.more(print)) == 1


def test_a_check_of_the_cluster_asks_each_node_once(monkeypatch, capsys):
    monkeypatch.setattr(nodes, "call_on", asking := Mock(wraps=nodes.call_on))
    inspection.check_cluster()
    assert "All is well." in capsys.readouterr().out and asking.call_count == 1
