"""Trials that fail, and sweeps that are stopped or killed."""

import os
import shutil
import signal
import time

import pytest
from scripts import Script, write
from sweeps import RATES, Four, assert_same_sweep, column, note, notes, once, sweep
from toys import assert_same_run, fit_here

import lockstep as ls
from lockstep.trainers.lock import Lock
from lockstep.trainers.storage import Folder


class Faulty(Four):
    fault: str = ""

    def step(self, model, batch):
        outputs = super().step(model, batch)
        if self.progress.step >= 10 and model.training:
            if self.fault == "raises":
                raise ValueError("no [bold]good")
            if self.fault == "diverges":
                outputs["loss"] = outputs["loss"] * float("nan")
            if self.fault == "memory":
                bytearray(1 << 60)
            if self.fault == "exits":
                raise SystemExit(3)
            if self.fault == "killed" or (self.fault == "killed once" and once("killed")):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hangs":
                time.sleep(100)
        return outputs


def test_each_fault_is_recorded_with_its_cause_and_the_rest_go_on(capsys):
    faults = ["raises", "diverges", "memory", "killed", "hangs", "exits", "killed once", ""]
    result = sweep(Faulty(), {"fault": faults}, max_failures=1, hang_after="1s")
    assert column(result, "status") == ["failed"] * 6 + ["finished"] * 2
    causes = ["ValueError: no [bold]good", "Diverged: ", "MemoryError", "ended by SIGKILL", "hung", "SystemExit: 3"]
    assert all(part in cause for part, cause in zip(causes, column(result, "cause"), strict=False))
    assert [run.status for run in result.runs] == [*["failed"] * 3, "killed", "killed", "failed", *["finished"] * 2]
    assert "no [bold]good" in capsys.readouterr().out
    assert result.best.fields["fault"] == "killed once"
    assert_same_run(result.runs[6], fit_here(Faulty(), keep=1), 1e-12)


def test_a_trial_goes_back_after_a_divergence_as_a_run_does():
    class Spike(Four):
        rollbacks = 1
        train_for = "8ep"

        def step(self, model, batch):
            outputs = super().step(model, batch)
            return {"loss": outputs["loss"] * (float("nan") if 17 <= self.progress.step < 37 and model.training else 1)}

    result = sweep(Spike(), {"lr": [0.1, 0.01]}, stopping=None)
    assert result.runs[1].rollbacks
    assert_same_run(result.runs[1], fit_here(Spike(lr=0.01), keep=1), 1e-12)


def test_data_that_cannot_be_built_for_some_values_fails_only_their_trials():
    result = sweep(Four(), {"train_rows": [0, 20, -1, 30]})
    assert [status == "failed" for status in column(result, "status")] == [True, False, True, False]
    assert "has no rows" in column(result, "cause")[0] and len(result.runs) == 2


class Broken(Four):
    def step(self, model, batch):
        if os.path.exists("broken"):
            note("tried", self.lr)
            raise KeyError("pixels")
        return super().step(model, batch)


def test_if_the_first_few_fail_alike_the_sweep_stops_and_goes_on_once_it_is_mended():
    note("broken")
    with pytest.raises(ls.RunFailed, match=r"(?s)first \d trials failed in the same way.*in step.*KeyError: 'pixels'"):
        sweep(Broken(), {"lr": RATES}, dir="s")
    assert len(set(notes("tried"))) <= 5 and ls.Sweep("s").status == "failed" and ls.Sweep("s").best is None
    with pytest.raises(ls.RunFailed, match=r"first [6-9] trials failed"):
        sweep(Broken(), {"lr": RATES}, dir="s")
    with pytest.raises(ls.RunFailed, match="All 2 trials failed"):
        sweep(Broken(), {"lr": RATES[:2]}, dir="other")
    os.remove("broken")
    expected = sweep(Four(), {"lr": RATES})
    assert_same_sweep(sweep(Broken(), {"lr": RATES}, dir="s"), expected)
    assert_same_sweep(sweep(Broken(), {"lr": RATES}, dir="other"), expected)


def test_a_bad_value_at_the_head_of_a_grid_does_not_stop_it():
    result = sweep(Four(), {"dropout": [2.0, 0.0], "lr": RATES[:4]})
    assert [status == "failed" for status in column(result, "status")] == [True] * 4 + [False] * 4


def test_storage_that_fails_stops_the_sweep_and_is_no_trials_fault():
    class Blocking(Four):
        def step(self, model, batch):
            if self.lr == RATES[2] and self.progress.step == 3 and once("blocked"):
                shutil.rmtree("s/trial-0002/checkpoints")
                note("s/trial-0002/checkpoints")
            return super().step(model, batch)

    with pytest.raises(ls.RunFailed, match=r"Cannot write .*trial-0002"):
        sweep(Blocking(), {"lr": RATES}, dir="s")
    os.remove("s/trial-0002/checkpoints")
    assert_same_sweep(sweep(Blocking(), {"lr": RATES}, dir="s"), sweep(Four(), {"lr": RATES}))


@pytest.mark.parametrize("pack", [1, 3])
def test_a_trial_whose_directory_is_in_use_is_taken_up_at_the_next_start(pack):
    sweep(Four(), {"lr": "1e-4..0.3"}, 1, dir="s")
    with Lock(Folder.at("s/trial-0002")).hold(), pytest.raises(ls.Refused, match=r"trial-0002 is in use.*continues"):
        sweep(Four(), {"lr": "1e-4..0.3"}, 5, dir="s", pack=pack)
    assert column(ls.Sweep("s"), "status")[2] == "waiting"
    assert_same_sweep(sweep(Four(), {"lr": "1e-4..0.3"}, 5, dir="s"), sweep(Four(), {"lr": "1e-4..0.3"}, 5))


SCRIPT = """
    import os, time
    import lockstep as ls
    from sweeps import Four, note

    class Slow(Four):
        dropout = 0.1

        def build_optimizer(self, model):
            note("began", self.lr)
            return super().build_optimizer(model)

        def step(self, model, batch):
            while os.path.exists(f"hold {self.progress.step}") and model.training:
                note(f"held {self.progress.step}")
                time.sleep(0.02)
            return super().step(model, batch)

    ls.main(Slow)
"""


@pytest.mark.parametrize(
    "options", [{}, *(pytest.param(o, marks=pytest.mark.long) for o in ({"pack": 3}, {"stopping": "pbt"}))], ids=str
)
def test_the_same_command_continues_after_ctrl_c_and_sigkill(options):
    space = {"lr": "1e-4..0.3"}
    expected = sweep(Four(dropout=0.1, train_for="9ep"), space, 8, **options)
    arguments = [
        "sweep",
        "lr=1e-4..0.3",
        "trials=8",
        "train_for=9ep",
        "dir=s",
        *(f"{n}={v}" for n, v in options.items()),
    ]

    note("hold 20")

    script = Script(write("run.py", SCRIPT), *arguments)
    script.wait_for(lambda: notes("held 20"))
    with pytest.raises(ls.Refused, match="in use"):
        sweep(Four(), space, dir="s")
    os.killpg(script.process.pid, signal.SIGINT)
    script.wait_for(lambda: "Stopping" in script.output)
    time.sleep(0.3)  # For the sweep to pass it on.
    os.remove("hold 20")
    assert "To resume, run: " in script.finish(130) and ls.Sweep("s").status == "stopped"

    note("hold 45")
    script = Script("run.py", *arguments)
    script.wait_for(lambda: notes("held 45"))
    script.process.kill()
    script.finish(-signal.SIGKILL)
    assert not script.left_behind(5) and ls.Sweep("s").status == "killed"

    ended = {row["lr"] for row in ls.Sweep("s").table.to_pylist() if row["status"] != "waiting"}
    os.remove("began")
    os.remove("hold 45")
    Script("run.py", *arguments).finish()
    assert options or not ended & set(map(float, notes("began")))
    assert_same_sweep(ls.Sweep("s"), expected)
    for run, other in zip(ls.Sweep("s").runs, expected.runs, strict=True):
        assert_same_run(run, other, 1e-9)
