"""Speed, memory, where the time went, and the profiler."""

import gzip
import json
import os
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Toy, assert_same_run, fit_here, stop_and_resume

import lockstep as ls


def used(run, name):
    return [(row["step"], row["value"]) for row in run.usage.to_pylist() if row["name"] == name]


def total(run, kind):
    return sum(value for _, value in used(run, f"{kind}_seconds"))


def test_each_kind_of_work_is_charged_with_at_least_its_sleep():
    class Slow(Toy):
        train_for = "1ep"

        def step(self, model, batch):
            time.sleep(0.02 if model.training else 0.1)
            return super().step(model, batch)

    began = time.perf_counter()
    run = fit_here(Slow())
    kinds = {kind: total(run, kind) for kind in ("data", "compute", "communication", "evaluation", "saving")}
    assert kinds["compute"] >= 0.1 and kinds["evaluation"] >= 0.2 and kinds["saving"] > 0 and kinds["data"] > 0
    assert kinds["communication"] == 0 and sum(kinds.values()) <= time.perf_counter() - began
    assert used(run, "memory_bytes")[-1][1] > 10**7
    assert 0 < used(run, "samples_per_second")[-1][1] < 50 / 0.1
    assert "usage/memory_bytes" in EventAccumulator(f"{run.dir}/tensorboard").Reload().Tags()["scalars"]


def test_the_usage_of_every_start_stays():
    run = stop_and_resume(Toy, 6)
    assert used(run, "workers") == [(0, 1), (8, 1)]
    assert {8, 15} <= {step for step, _ in used(run, "compute_seconds")}
    assert "usage" not in run.history["split"].to_pylist()


@pytest.mark.parametrize(("asked", "traced"), [("3..5", [3, 4, 5]), (7, [7]), ((13, 99), [13, 14])])
def test_the_profiler_traces_the_chosen_steps_and_changes_nothing(asked, traced):
    run = fit_here(Toy(), profile=asked)
    [file] = Path(run.dir, "profile").iterdir()
    assert file.name == f"steps-{traced[0]}-{traced[-1]}.pt.trace.json.gz"
    names = [event.get("name", "") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]]
    assert sorted(int(name[5:]) for name in names if name.startswith("step ")) == traced and "aten::addmm" in names
    assert_same_run(run, fit_here(Toy()))


@pytest.mark.parametrize("asked", ["5..3", "soon", True, -1])
def test_steps_to_profile_are_checked(asked):
    with pytest.raises(ls.Refused, match="profile="):
        fit_here(Toy(), profile=asked)


def test_deterministic_holds_for_the_run_alone(monkeypatch):
    class Looks(Toy):
        def step(self, model, batch):
            kernels = {"fixed": torch.are_deterministic_algorithms_enabled(), "timed": torch.backends.cudnn.benchmark}
            return super().step(model, batch) | kernels

    monkeypatch.setattr("os.environ", dict(os.environ))
    with torch.backends.cudnn.flags(benchmark=True):
        metrics = fit_here(Looks(), deterministic=True).metrics
        assert (metrics["fixed"], metrics["timed"]) == (1, 0)
        assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()
