"""Whole programs on an embedded Ray, ended by real signals."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import safetensors.torch
from scripts import Script, write
from toys import assert_board_agrees, assert_same_run

import lockstep as ls

PROGRAM = """
    import os, signal, time
    import lockstep as ls
    from toys import Everything

    class Job(Everything):
        train_for = "4ep"

        def step(self, model, batch):
            if model.training and self.progress.step == int(os.environ.get("PAUSE_AT", -1)):
                open("paused", "w").close()
                while not os.path.exists("go"):
                    time.sleep(0.02)
            if self.progress.step == int(os.environ.get("RAISE_AT", -1)):
                raise ArithmeticError("my own " + "mistake")
            return super().step(model, batch)

    def fsync(descriptor, fsync=os.fsync):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if os.environ.get("KILL_WRITING", "never") in path:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3 * (os.environ.get("SLOW_WRITING", "never") in path))
        fsync(descriptor)

    os.fsync = fsync
    ls.main(Job, workers=2, log_every="2step", save_every="7step", keep=1)
"""


def start(*arguments, **env):
    return Script(write("job.py", PROGRAM), *arguments, env=env)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("undisturbed"))
        # The last checkpoint is still being written when the workers are done.
        script = start("dir=r", SLOW_WRITING="step-000020/.model")
        assert len(script.finish().splitlines()) == 10
        assert script.left_behind() == []
        return ls.Run("r")


def test_promises_3_and_5_through_sigkill_in_mid_epoch_and_in_mid_write(undisturbed):
    script = start("dir=r", PAUSE_AT="9")
    script.wait_for(Path("r/checkpoints/step-000007/manifest.json").exists)
    script.wait_for(Path("paused").exists)
    assert "in use" in start("dir=r").finish(2)
    script.process.kill()
    assert script.left_behind(15) == []
    assert (ls.Run("r").status, ls.Run("r").latest.step) == ("killed", 7)

    for file, latest in (("step-000014/.state.safetensors", 10), ("step-000015/.manifest.json", 14)):
        start("dir=r", KILL_WRITING=file).finish(-signal.SIGKILL)
        run = ls.Run("r")
        assert run.latest.step == latest
        assert run.best.weights().keys() == safetensors.torch.load_file(f"{run.latest.path}/model.safetensors").keys()

    assert "step-000015 is damaged: it was only half written" in start("dir=r").finish()
    assert_same_run(ls.Run("r"), undisturbed)
    assert_board_agrees(ls.Run("r"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_to_the_process_group_saves_at_the_next_step(number, undisturbed):
    script = start(PAUSE_AT="7")
    script.wait_for(Path("paused").exists)
    os.killpg(script.process.pid, number)
    script.wait_for(lambda: "Stopping" in script.output)
    Path("go").touch()
    output = script.finish(128 + number)
    assert script.left_behind() == []
    assert "Traceback" not in output
    [dir] = Path("runs").iterdir()
    assert ls.Run(dir).status == "stopped"
    assert 8 <= ls.Run(dir).latest.step < 20

    python, *command = shlex.split(re.search("To resume, run: (.*)", output)[1])
    Script(*command, python=python).finish()
    assert_same_run(ls.Run(dir), undisturbed)


def test_a_second_ctrl_c_ends_a_run_that_cannot_save():
    script = start("dir=r", PAUSE_AT="6")
    script.wait_for(Path("paused").exists)
    script.process.send_signal(signal.SIGINT)
    script.wait_for(lambda: "Stopping" in script.output)
    script.process.send_signal(signal.SIGINT)
    assert "Traceback" not in script.finish(130)
    assert script.left_behind() == []


def test_ctrl_c_while_ray_starts():
    script = start("dir=r")
    script.wait_for(lambda: "embedded Ray" in script.output)
    os.killpg(script.process.pid, signal.SIGINT)
    assert "Traceback" not in script.finish(130)
    assert script.left_behind() == []
    assert ls.Run("r").status == "stopped"


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_shows_once_with_the_user_s_frames_alone(workers):
    script = start(f"workers={workers}", RAISE_AT="3")
    output = script.finish(1)
    assert output.count("ArithmeticError: my own mistake") == output.count("Traceback") == 1
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', output) == [("job.py", "step")]
    assert 'raise ArithmeticError("my own " + "mistake")' in output
    assert script.left_behind() == []
