"""The configurations that users copy, and what is concluded from them."""

import json
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from scripts import ROOT, write
from toys import Toy, fit_here

import lockstep as ls
from lockstep.cluster import host
from lockstep.cluster.autoscaler import Prospect, prospect
from lockstep.cluster.nodes import Node
from lockstep.trainers import synced

EXAMPLES = ROOT / "examples/clusters"
LAUNCHED = [ROOT / "cluster.yaml", EXAMPLES / "aws.yaml", EXAMPLES / "gcp.yaml"]


def read(path):
    return yaml.safe_load(path.read_text())


def node(address, cpus, gpus=0, is_alive=True):
    return Node(address, address, cpus, gpus, False, is_alive, False)


@pytest.mark.parametrize("path", LAUNCHED, ids=lambda path: path.name)
def test_it_meets_rays_schema_and_its_commands_parse(path):
    config = read(path)
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    for command in [one for name, commands in config.items() if name.endswith("_commands") for one in commands]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    assert config["auth_mode"] == "token" and "0.0.0.0" not in path.read_text()
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][1]
    for name in ("file_mounts", "rsync_exclude", "setup_commands"):  # Those of the root are the ones that are run.
        assert config[name] == read(LAUNCHED[0])[name]


def test_no_cloud_machine_is_open_to_the_world():
    for kind in read(EXAMPLES / "aws.yaml")["available_node_types"].values():
        assert kind["node_config"]["SecurityGroupIds"]
    for kind in read(EXAMPLES / "gcp.yaml")["available_node_types"].values():
        assert [set(interface) for interface in kind["node_config"]["networkInterfaces"]] == [{"subnetwork"}]
    spec = read(EXAMPLES / "rayjob.yaml")["spec"]["rayClusterSpec"]
    assert (spec["authOptions"]["mode"], spec["headGroupSpec"]["serviceType"]) == ("token", "ClusterIP")
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", EXAMPLES / "slurm.sh"]).returncode == 0


@pytest.mark.parametrize("path", LAUNCHED[1:], ids=lambda path: path.name)
def test_a_cloud_can_grow_to_its_limits(path):
    config, head = read(path), [node("head", 8)]
    assert prospect(config, head, False) == Prospect(72, 8, "the autoscaler adds nodes")
    assert prospect(config | {"max_workers": 3}, head, False).gpus == 3


def test_listed_hosts_are_awaited_until_all_have_joined():
    config, head = read(LAUNCHED[0]), node("HEAD_ADDRESS", 4, 1)
    for absent in ([], [node("WORKER_ADDRESS", 4, 1, is_alive=False)]):
        most = prospect(config, [head, *absent], False)
        assert most.gpus > 1000 and most.awaited == "WORKER_ADDRESS joins"
    assert prospect(config, [head, node("WORKER_ADDRESS", 4, 1)], True) == Prospect(8, 2)
    assert prospect(config, [head, node("10.0.0.9", 4, 1)], True) == Prospect(8, 2)  # It is listed by name.
    assert prospect(None, [head], True) == Prospect(4, 1)


@pytest.fixture
def project(monkeypatch):
    """As `prepare` leaves it on a head."""
    folder = Path("project").absolute()
    for name, value in {"HOME": Path.cwd(), "PROJECT": folder, "OWN": Path.cwd() / ".lockstep"}.items():
        monkeypatch.setattr(host, name, value)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    folder.mkdir()
    host.prepare()
    host.prepare()
    assert Path(".bashrc").read_text().count("shell.sh ]") == 1
    monkeypatch.setenv(synced.VARIABLE, str(folder))
    monkeypatch.chdir(folder)
    return folder


def test_a_sync_does_not_reach_a_run_in_the_project(project):
    fit_here(Toy(train_for="1ep"), dir="out/a")
    Path("out/a").unlink()
    write("out/a/run.json", "the user's own")
    host.prepare()
    assert ls.Run("out/a").latest.step == 5
    run = fit_here(Toy(), dir="out/a")
    assert (run.dir, ls.Run("../runs/out/a").latest.step) == (str(project / "runs/out/a"), 15)

    fit_here(Toy(), dir="runs/b")
    with pytest.raises(ls.Refused, match="runs/b, which is taken"):
        fit_here(Toy(), dir="b")


@pytest.mark.parametrize("dir", ["runs/a", "out"])
def test_a_run_outlasts_the_folder_that_the_jobs_api_made(dir, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    for epochs in (1, 2):
        write((upload := tmp_path / f"runtime_resources/working_dir_files/{epochs}") / "runs/sent/note", "")
        monkeypatch.chdir(upload)
        fit_here(Toy(train_for=f"{epochs}ep"), dir=dir)
        assert ls.Run(dir).latest.step == 5 * epochs and Path("runs/sent/note").exists()
        shutil.rmtree(upload)
    assert "Resuming from step 5" in capsys.readouterr().out


def test_a_submitted_script_takes_the_place_of_its_own_copy(project, monkeypatch):
    started = []
    monkeypatch.setattr(host, "start", lambda _, script: started.append(script))
    write("one/train.py", "a\nb\nc\n")
    write("two/train.py", "x\ny\nz\n")
    host.run(write("../train.py", "x\ny\nedited\n"))
    host.run(write("../train.py", "another\n"))
    assert started == [str(project / "two/train.py"), str(project / "train.py")]
    assert Path("two/train.py").read_text().endswith("edited\n")
    write("three/train.py", "a\nb\nc\n")
    with pytest.raises(SystemExit, match="does not say whether this is"):
        host.run(write("../train.py", "a\nb\nc\n"))
