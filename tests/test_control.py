"""`lockstep show` and `lockstep stop`, from another process."""

import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from scripts import ROOT, Script, write
from sweeps import Four, sweep
from toys import Everything, Toy, assert_same_run, fit_here

import lockstep as ls
from lockstep import command_line, controlling

LOCKSTEP = Path(sys.executable).parent / "lockstep"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["lockstep", *words])
        try:
            command_line.lockstep()
            assert status == 0
        except SystemExit as exit:
            assert exit.code == status
        return "".join(capsys.readouterr())

    return run


def slow(main):
    source = f"""
        import time, lockstep as ls, toys
        class Slow(toys.Everything):
            train_for = "400ep"
            def after_update(self, model):
                super().after_update(model)
                time.sleep(0.05)
        {main}
    """
    return write("slow.py", source)


def test_show_and_stop_a_running_run_which_then_resumes_exactly(command):
    script = Script(slow("ls.main(Slow, dir='r')"), "train_for=40ep")
    script.wait_for(lambda: Path("r/progress.json").exists() and "samples/s" in command("show", "r"))
    shown = command("show", "dir=r")
    assert re.search(r"state +running\nstep +\d+ of 200\nspeed +[\d.]+ samples/s, \d:\d\d left\n", shown)
    assert re.search(r"val +loss .*accuracy", shown) and re.search(r"latest +r/checkpoints/step-", shown)

    said = command("stop", "r")
    assert f"Stopped, and saved at step {ls.Run('r').latest.step}." in said and "To resume" in script.finish(143)
    assert ls.Run("r").status == "stopped" and not Path("r/.stop").exists()
    assert "Nothing is running" in command("stop", "r")

    Path("r/.stop").touch()  # Left by a command that was killed.
    run = fit_here(Everything(train_for="40ep"), dir="r")
    assert_same_run(run, fit_here(Everything(train_for="40ep")))


def test_stop_a_sweep_but_not_one_of_its_trials(command):
    script = Script(slow("ls.main(Slow, dir='s')"), "sweep", "lr=0.01,0.02,0.03")
    script.wait_for(lambda: list(Path("s/trial-0000/checkpoints").glob("*/manifest.json")))
    assert "trial of a running sweep" in command("stop", "s/trial-0000", status=2)
    assert "Stopped." in command("stop", "s")
    script.finish(143)
    assert re.search(r"state +stopped.*\ntrials +\d waiting", command("show", "s"))


def test_stop_finds_the_stage_that_is_running():
    class Waits(Toy):
        def after_update(self, model):
            if not stopper.ident:
                stopper.start()
            time.sleep(0.05)

    stopper = threading.Thread(target=controlling.stop, args=("stages",))
    with ls.Stages(dir="stages", device="cpu") as stages, pytest.raises(SystemExit):
        stages.fit("first", Toy())
        stages.fit("second", Waits(train_for="1000ep"))
    stopper.join()
    assert [ls.Run(f"stages/{name}").status for name in ("first", "second")] == ["finished", "stopped"]


def test_show_a_failed_run_a_folder_and_old_formats(command):
    class Fails(Toy):
        def after_update(self, model):
            if self.progress.step > 6:
                raise ls.RunFailed("[bold]\x1b[2J")

    with pytest.raises(ls.RunFailed):
        fit_here(Fails(), dir="all/bad")
    shown = command("show", "all/bad")
    assert "failed: RunFailed: [bold]" in shown and "\x1b" not in shown and "step        5 of 15" in shown
    sweep(Four(), {"lr": [0.1, 0.01]}, dir="all/sweep")
    write("all/foreign/run.json", "{}")
    assert "holds none" in command("show", "all/bad/checkpoints", status=2)
    assert re.fullmatch(r"bad +failed +step 5 .*\nsweep +finished +2 finished\n", command("show", "all"))
    for fixture in Path(__file__).parent.glob("fixtures/format-*"):
        assert "latest" in command("show", str(fixture))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show"], "usage: lockstep show DIR"),
        (["stop", "a", "b"], "usage: lockstep stop DIR"),
        (["show", "nowhere"], "neither a run nor a sweep"),
        (["stop", "."], "neither a run nor a sweep"),
        (["check"], "No Ray cluster runs here"),
        (["check", "wokers=2"], "Did you mean 'workers'"),
        (["submit", "cluster.yaml"], "usage: lockstep submit"),
        (["submit", "run.py", "cluster.yaml"], "run.py is not a cluster's configuration"),
        (["submit", str(ROOT / "cluster.yaml"), "run.py"], "There is no file run.py in this folder"),
    ],
)
def test_mistakes(command, words, message):
    assert message in command(*words, status=2)


def test_show_imports_neither_torch_nor_ray():
    fit_here(Toy(), dir="r")
    done = subprocess.run([sys.executable, "-X", "importtime", LOCKSTEP, "show", "r"], capture_output=True, text=True)
    assert "finished" in done.stdout and not re.search(r"\| +(torch|ray)$", done.stderr, re.MULTILINE)
