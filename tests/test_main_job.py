"""run.py, and the other ways in which users start a run."""

import os
import pty
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from scripts import ROOT, Script, write

import lockstep as ls


def in_own_network():
    """The prefix that runs a command in a network namespace with only loopback."""
    prefix = ["unshare", "--net", "--", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, to make a network namespace")
    return prefix


def check_main_job(output):
    [dir] = Path("runs").iterdir()
    run = ls.Run(dir)
    assert run.metrics["accuracy"] > 0.95
    lines = output.splitlines()
    assert len(lines) < 40 and "\x1b" not in output and "\r" not in output
    assert lines[1] == "Training on 2 CPU workers with DDP, on an embedded Ray."
    assert all(re.match(r"epoch .* samples/s  data wait \d+%  \d:\d\d left$", line) for line in lines[2:-4])
    assert lines[-3].split()[:2] == ["best", os.path.relpath(run.best.path)]
    assert lines[-2].split()[:2] == ["latest", os.path.relpath(run.latest.path)]
    assert f"accuracy {run.metrics['accuracy']:.4f}" in lines[-2]
    assert lines[-1] == f"tensorboard --logdir {dir}/tensorboard"
    assert "ray.data" in (dir / "logs/ray-001.log").read_text()


def test_the_main_job_for_a_new_user(tmp_path):
    script = Script(ROOT / "run.py", env={"HOME": str(tmp_path)})
    check_main_job(script.finish())
    assert script.left_behind() == []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_ray_uses_no_address_but_loopback():
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", "trace"]
    Script(ROOT / "run.py", "train_for=1ep", prefix=in_own_network() + trace).finish()
    found = re.findall(r'(\w+)\(.*?port=htons\((\d+)\).*?inet_(?:addr|pton)\([^"]*"([^"]+)"', Path("trace").read_text())
    assert {call for call, _, _ in found} >= {"bind", "connect"}
    assert {address for _, _, address in found} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "53" not in {port for _, port, _ in found}


@pytest.mark.parametrize(("argument", "message"), [("workers=500", "CPU cores"), ("device=cuda", "machine has 0")])
def test_what_this_machine_cannot_do_is_refused_before_ray_is_imported(argument, message):
    output = Script(ROOT / "run.py", argument, env={"PYTHONPROFILEIMPORTTIME": "1"}).finish(2)
    assert message in output.splitlines()[-1]
    assert not re.search(r"\| +ray$", output, re.MULTILINE)


def test_a_terminal_gets_one_live_line():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "run.py", "workers=1", "train_for=3ep", "dir=[bold]r"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # Reading fails once the other end has closed.
            while True:
                screen += os.read(ours, 4096)
    text = screen.decode()
    assert process.returncode == 0
    assert re.search(r"━.*step 46/69  loss [\d.]+  [\d,]+ samples/s  data wait \d+%  \d:\d\d left", text)
    assert "\x1b[2K" in text and "[bold]r/checkpoints" in text


@pytest.mark.long
def test_a_trainer_in_a_module_beside_the_script_on_a_cluster_from_ray_start(tmp_path):
    """Stock Ray, with the head started elsewhere than the script, so workers begin in another folder."""
    write(
        "project/beside.py",
        """
        import toys
        SETTING = 1
        class Beside(toys.Toy):
            def build_model(self):
                import imported_late
                assert SETTING == 5
                assert open("note.txt").read() == "relative"
                return super().build_model()
        """,
    )
    write("project/imported_late.py", "")
    write("project/main.py", "import beside, lockstep as ls; beside.SETTING = 5; ls.main(beside.Beside, workers=2)")
    write("note.txt", "relative")
    # The namespace of processes ends the cluster with the shell, and touches no other.
    script = f"""
        (cd / && {sys.executable} -m ray.scripts.scripts start --head --num-cpus=2 --include-dashboard=false \
            --node-ip-address=127.0.0.1) > head.log 2>&1
        {sys.executable} project/main.py dir=r && {sys.executable} project/main.py dir=r train_for=4ep workers=1
    """
    prefix = [*in_own_network(), "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    temporary = f"/tmp/lockstep-test-{os.getpid()}"
    env = {"RAY_ADDRESS": "", "RAY_TMPDIR": temporary, "RAY_AUTH_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        output = Script("-ec", script, python="sh", prefix=prefix, env=env).finish()
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    assert "2 CPU workers with DDP, on the Ray cluster" in output and "1 CPU worker with DDP" in output
    assert len(output.splitlines()) == 17, output
    assert ls.Run("r").latest.step == 20


def test_a_ray_that_build_data_starts_is_joined_and_stays_quiet():
    source = """
        import logging, time, ray, toys, lockstep as ls
        class Starts(toys.Toy):
            def build_data(self):
                ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
                return super().build_data()
            def step(self, model, batch):
                raise ArithmeticError
        try:
            ls.fit(Starts(), workers=2)
        except ArithmeticError:
            time.sleep(2)  # Ray passes on its processes' logs with a delay.
            print("still connected:", ray.is_initialized())
    """
    lines = Script(write("starts.py", source), prefix=in_own_network()).finish().splitlines()
    assert lines[-2:] == ["Training on 2 CPU workers with DDP, on the Ray cluster.", "still connected: True"]


def test_a_cluster_that_does_not_answer():
    output = Script(ROOT / "run.py", env={"RAY_ADDRESS": "127.0.0.1:1"}).finish(2)
    assert "No Ray cluster answers at RAY_ADDRESS=127.0.0.1:1" in output


def test_a_trainer_in_a_notebook_can_be_edited_and_fitted_again_on_warm_workers(monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    from nbformat.v4 import new_code_cell, new_notebook

    trainer = """
import torch, lockstep as ls
class Line(ls.Trainer):
    slope: float = 3.0
    def build_data(self):
        return dict.fromkeys(["train", "val"], {"x": torch.rand(20, 1)})
    def build_model(self):
        return torch.nn.Linear(1, 1)
    def step(self, model, batch):
        return {"loss": (model(batch["x"]) - self.slope * batch["x"]) ** 2, "edition": EDITION}
print("edition", cluster.fit(Line(train_for="EDITIONep"), dir="r").metrics["edition"])
"""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    begin = "import lockstep as ls; cluster = ls.Cluster(workers=2, device='cpu')"
    cells = [begin, *(trainer.replace("EDITION", edition) for edition in "12"), "cluster.close()"]
    notebook = new_notebook(cells=list(map(new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    first, second = ("".join(output.text for output in cell.outputs) for cell in notebook.cells[1:3])
    assert "edition 1.0" in first and "edition 2.0" in second
    assert "source code has changed since the last start: Line.step" in second


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_outside_the_checkout_beside_hugging_face_datasets(way, tmp_path):
    pytest.importorskip("datasets.arrow_dataset")

    def call(*command):
        subprocess.run(command, check=True, capture_output=True)

    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "data", "dist", "runs")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=ignored)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "source")
        [package] = Path("source/dist").glob("*.whl")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            call(*git, *command)
        package = f"git+file://{tmp_path}/source"

    # A new environment that borrows the dependencies. Their folder's .pth files, and so the checkout, stay unseen.
    venv.create("env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    call(*pip, "--target", site, package)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.move("source/run.py", "run.py")
    shutil.rmtree("source")

    python = str(tmp_path / "env/bin/python")
    check_main_job(Script("run.py", python=python).finish())
    code = "import lockstep, datasets; print(lockstep.__file__, len(datasets.Dataset.from_dict({'a': [1, 2]})))"
    assert Script("-c", code, python=python).finish().split() == [str(site / "lockstep/__init__.py"), "2"]


def test_hugging_face_datasets_wins_in_the_checkout():
    pytest.importorskip("datasets.arrow_dataset")
    subprocess.run([sys.executable, "-c", "import datasets; datasets.load_dataset"], cwd=ROOT, check=True)
