"""Speed, memory, where the time went, and the profiler."""

import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Toy, fit_here, stop_and_resume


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
