"""Ray's own launcher with the root's cluster.yaml, over SSH, on two hosts that share no disk."""

import importlib.metadata
import json
import random
import re
import shlex
import shutil
import time

import hosts
import pytest
import torch
from kills import run_with_kills
from scripts import Script, write
from toys import assert_close, assert_same_run

import lockstep as ls

pytestmark = [pytest.mark.skipif(bool(hosts.why_not()), reason=hosts.why_not() or ""), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with hosts.Lab(tmp_path_factory.mktemp("lab")) as lab:
        shutil.copy(hosts.ROOT / "run.py", lab.project)
        assert "All 2 hosts have joined." in lab.run("ray up -y cluster.yaml")
        yield lab


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """job.py in one process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("undisturbed"))
        Script(hosts.ROOT / "tests/hosted/job.py", "dir=run").finish()
    return ls.Run(folder / "run")


def on_head(lab, name):
    return ls.Run(lab.head.home / "runs" / name)


def crawling(lab, arguments, workers=2):
    """job.py, once it takes its slow steps."""
    lab.pace(0.5)
    job = lab.submit("job.py", f"save_every=2step {arguments}")
    steps_again(lab, job, workers)
    return job


def steps_again(lab, job, workers, steps=4):
    since = time.time()
    first = job.wait_for(lambda: (sign := lab.sign())["time"] > since and sign["workers"] == workers and sign)
    job.wait_for(lambda: lab.sign()["step"] >= first["step"] + steps)


def test_the_root_script_trains_with_a_worker_on_each_host(lab):
    assert "Training on 2 CPU workers" in lab.submit("run.py", "workers=2 dir=runs/digits").finish()
    assert on_head(lab, "digits").metrics["accuracy"] > 0.9
    log = (lab.head.home / "runs/digits/logs/ray-001.log").read_text()
    assert set(re.findall(r"rank \d on ([\d.]+\d)", log)) == {lab.head.address, lab.worker.address}
    assert not list((lab.worker.home / "runs").iterdir()) and not (lab.worker.home / "project/data").exists()

    assert "Nothing to do" in lab.submit("run.py", "workers=2 dir=runs/digits").finish()
    refusal = lab.submit("run.py", "workers=4 device=cuda").finish(status=None)
    assert "workers=4 needs 4 GPUs, and the cluster has 0" in refusal


def test_the_cluster_refuses_a_caller_without_its_token(lab):
    connect = f"timeout 20 ray status --address={lab.head.address}:6379"
    lab.operator.run(connect)
    assert "uthentication" in lab.operator.run(f"RAY_AUTH_TOKEN=wrong {connect}", status=None)
    lab.operator.run(f"echo > /dev/tcp/{lab.head.address}/8265", status=None)


def test_edited_modules_reach_a_host_that_has_stale_ones_and_an_error_is_not_retried(lab):
    nets = lab.project / "parts/nets.py"
    before = nets.read_text()
    nets.write_text("from parts.fresh import net\n")
    (lab.project / "parts/fresh.py").write_text(
        before.replace("    layers", "    import os\n    assert os.uname().nodename == 'head', 'edited'\n    layers", 1)
    )
    try:
        output = lab.run("lockstep submit cluster.yaml job.py workers=2 dir=out/e 'description=a (b) {c,d}'", None)
    finally:
        nets.write_text(before)
        write(lab.project / "out/e/run.json", "A run of the operator's, which must not replace the head's.")
        lab.run("ray rsync-up cluster.yaml")
    assert "AssertionError: edited" in output and "assert os.uname().nodename" in output and "Restarting" not in output
    assert not (lab.worker.home / "project/parts/fresh.py").exists()
    assert f"on the host {lab.worker.address}" in output
    assert (on_head(lab, "out/e").status, on_head(lab, "out/e").fields["description"]) == ("failed", "a (b) {c,d}")


def test_a_node_with_another_torch_is_named_before_training(lab):
    [metadata] = [file.locate() for file in importlib.metadata.files("torch") if file.name == "METADATA"]
    lab.worker.run(f"printf 'Name: torch\\nVersion: 2.11.5\\n' > /tmp/other; mount --bind /tmp/other {metadata}")
    try:
        output = lab.submit("job.py", "workers=2").finish(status=None)
    finally:
        lab.worker.run(f"umount {metadata}")
    assert f"The node {lab.worker.address} has torch 2.11.5 where this machine has " in output
    assert "Training on" not in output


@pytest.mark.long
def test_check(lab):
    output = lab.run("lockstep check cluster.yaml")
    assert f"{lab.worker.address}: 1 on CPU; sends checkpoints to this machine" in output
    assert re.search(r"All-reduce: .* 64 MiB in \d+ ms", output) and "All is well." in output


def test_each_kind_of_storage_and_data_that_only_the_head_has(lab):
    server = lab.operator.start(f"moto_server -H {lab.operator.address} -p 9000")
    server.wait_for(lambda: "Running on" in server.output)
    query = f"scheme=http&endpoint_override={lab.operator.address}:9000&region=us-east-1&allow_bucket_creation=true"
    uri = f"s3://key:secret@bucket/run?{query}"
    lab.run(f"python -c \"from pyarrow import fs; fs.FileSystem.from_uri('{uri}')[0].create_dir('bucket')\"")
    lab.head.run("mkdir /run/small; mount -t tmpfs -o size=10m tmpfs /run/small")
    lab.run(f"lockstep submit cluster.yaml storing.py {shlex.quote(uri)}")
    assert re.search(r"state +finished", lab.run(f"lockstep show {shlex.quote(uri)}"))
    server.hang_up()

    found = json.loads((lab.shared / "found.json").read_text())
    full = found.pop("full")
    assert "No space left on device" in full["error"] and (full["steps"], full["latest"]) == ([10, 20], 20)
    assert [found[name]["by_worker"] for name in ("plain", "shared", "s3")] == [[False], [True], [True]]
    assert len({found[name]["checksum"] for name in ("plain", "shared", "s3", "read", "dataset")}) == 1
    assert found["streamed"]["checksum"] == found["in windows"]["checksum"]
    assert not any(one["left"] for one in found.values())


@pytest.mark.long
def test_a_job_through_the_jobs_api(lab, undisturbed):
    lab.pace(0)
    lab.on_head("ray job submit --working-dir . -- python job.py workers=2 dir=runs/api")
    assert_same_run(on_head(lab, "api"), undisturbed, 1e-9)


def test_kills_at_random_moments(lab, undisturbed):
    kinds, folder = ["worker", "driver", "worker"], lab.shared / "killed"
    run_with_kills(lab, "workers=2 ballast=1000000 dir=/run/shared/killed", folder, kinds, random.Random(1))
    run, nothing = ls.Run(folder), {"ballast": torch.empty(0)}
    assert_close(run.latest.weights() | nothing, undisturbed.latest.weights(), 1e-9)
    assert run.history["step"] == undisturbed.history["step"] and not list(folder.glob("incoming/*"))


@pytest.mark.long
def test_a_sweep_loses_a_host_and_takes_it_back(lab, undisturbed):
    lab.pace(0.5)
    job = lab.submit("job.py", "sweep lr=0.01,0.001,0.002,0.003,0.004 stopping=none parallel=3 keep=3 dir=runs/sweep")
    job.wait_for(lambda: "Training 3 at a time" in job.output)
    since = time.time()
    job.wait_for(lambda: (sign := lab.sign())["time"] > since and sign["host"] == "worker")
    lab.worker.power_off()
    job.wait_for(lambda: "Going on with 2 at a time" in job.output)
    lab.worker.boot()
    job.wait_for(lambda: "Going on with 3 at a time" in job.output)
    lab.pace(0)
    job.finish()
    sweep = ls.Sweep(lab.head.home / "runs/sweep")
    assert sweep.table["status"].to_pylist() == ["finished"] * 5
    assert_same_run(sweep.runs[0], undisturbed, 1e-9)


@pytest.mark.long
def test_an_elastic_run_shrinks_when_a_host_is_cut_off_or_preempted_and_grows_when_it_is_back(lab, undisturbed):
    job = crawling(lab, "workers=1..4 dir=/run/shared/elastic max_failures=1", 4)
    lab.worker.cut_off()
    steps_again(lab, job, 2)
    assert f"the host {lab.worker.address}, with ranks" in job.output
    lab.worker.reconnect()
    steps_again(lab, job, 4)
    assert "Saved, to change workers: there is room for 2 more workers." in job.output

    notice = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 60"
    lab.worker.run(f"ray drain-node --address {lab.head.address}:6379 {notice}")
    steps_again(lab, job, 2)
    assert f"Saved, to change workers: the host {lab.worker.address} has had notice" in job.output
    lab.pace(0)
    assert job.finish().count("Restarting") == 1
    assert_same_run(ls.Run(lab.shared / "elastic"), undisturbed, 1e-9)


@pytest.mark.long
def test_a_run_outlives_its_connection_a_restart_of_ray_and_the_head(lab, undisturbed):
    lab.pace(0.5)
    arguments = "workers=2 dir=runs/tough"
    hosts.wait_until(lambda: "2 local.cluster.node" in lab.on_head("ray status").partition("Pending")[0])
    job = crawling(lab, arguments)
    job.hang_up()
    lab.head.run("for p in $(pgrep -f '^sshd: root'); do kill $p; done")
    step = lab.sign()["step"]
    hosts.wait_until(lambda: lab.sign()["step"] > step + 6)
    assert re.search(r"(?s)state +running.*speed +\d", lab.on_head("lockstep show runs/tough"))
    assert "Stopped, and saved at step" in lab.on_head("lockstep stop runs/tough")
    assert on_head(lab, "tough").latest.step > step + 6
    hosts.wait_until(lambda: "To resume" in (lab.head.home / "project/lockstep.out").read_text())

    job = crawling(lab, arguments)
    lab.run("ray up -y cluster.yaml")
    assert "Stopped, and saved at step" in job.finish(status=None)

    job = crawling(lab, arguments)
    lab.head.power_off()
    job.finish(status=None)
    lab.head.boot()
    lab.pace(0)
    assert "Resuming from step" in lab.submit("job.py", arguments).finish()
    assert_close(on_head(lab, "tough").latest.weights(), undisturbed.latest.weights(), 1e-9)
    assert on_head(lab, "tough").history.num_rows == undisturbed.history.num_rows
