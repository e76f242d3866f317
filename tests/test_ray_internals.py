"""One test for each use of Ray's non-public parts, so that an upgrade of Ray shows which has moved."""

import json
import mmap
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import ray
from ray import tune

from lockstep.cluster import ray_internals
from lockstep.trainers.ranking import Monitor

pytestmark = pytest.mark.usefixtures("cluster")


def test_the_head_is_on_loopback_lean_and_in_other_process_groups():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    children = [child for child in children if "multiprocessing" not in " ".join(child.cmdline())]
    assert {"gcs_server", "raylet"} <= {child.name() for child in children}
    assert not [child.cmdline() for child in children if os.getpgid(child.pid) == os.getpgid(0)]
    commands = " ".join(" ".join(child.cmdline()[:3]) for child in children)
    assert "dashboard.py" not in commands and "monitor.py" not in commands


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
def test_workers_are_forked_with_their_own_environment():
    @ray.remote
    def look():
        import sys

        return "torch._dynamo" in sys.modules, os.environ.get("GIVEN")

    assert ray.get(look.options(runtime_env={"env_vars": {"GIVEN": "yes"}}).remote()) == (True, "yes")
    assert ray.get(look.options(runtime_env={"py_executable": f"{sys.executable} -u"}).remote()) == (False, None)


def test_the_notice_of_a_dead_worker_is_diverted(capfd):
    lines = []
    with ray_internals.messages_to(lines.append):
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())
        deadline = time.monotonic() + 30
        while not lines and time.monotonic() < deadline:
            time.sleep(0.05)
    assert "A worker died" in lines[0]
    assert "A worker died" not in "".join(capfd.readouterr())


def test_the_trainer_has_no_unused_helpers():
    names = {type(callback).__name__ for callback in ray_internals.lean_trainer(print)._create_default_callbacks()}
    assert "AcceleratorSetupCallback" in names
    assert not names & {"DatasetsCallback", "PlacementGroupCleanerCallback"}


def test_a_ping_tells_a_live_actor_from_a_dead_one():
    @ray.remote
    class Mortal:
        def die(self):
            os._exit(1)

    actor = Mortal.remote()
    assert ray.get(ray_internals.ping(actor))
    actor.die.remote()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(ray_internals.ping(actor))


def test_lean_executions_of_ray_data_define_their_function_once_and_ask_no_actor(monkeypatch):
    from ray.data._internal import cluster_autoscaler, remote_fn, stats

    monkeypatch.setattr(stats._StatsManager, "register_dataset_to_stats_actor", lambda *_: pytest.fail("statistics"))
    monkeypatch.setattr(cluster_autoscaler.RateBasedClusterAutoscaler, "create", lambda *_: pytest.fail("autoscaler"))
    counts = []
    with ray_internals.lean_data():
        for _ in range(2):
            assert sum(bundle.num_rows() for bundle in ray.data.range(3).iter_internal_ref_bundles()) == 3
            counts.append(len(remote_fn.CACHED_FUNCTIONS))
    assert counts[0] == counts[1]


def test_what_tunes_searchers_and_schedulers_were_given():
    monitor = Monitor.parse("accuracy:max")
    assert ray_internals.goal_of(tune.schedulers.ASHAScheduler(), monitor) == ("accuracy", "max")
    assert ray_internals.goal_of(tune.search.Searcher("accuracy", "max"), monitor) == (None, None)
    assert ray_internals.clock_of(tune.schedulers.MedianStoppingRule()) == "time_total_s"


def test_tune_mutates_only_what_it_is_told_to():
    mutated = [ray_internals.mutated({"a": 1.0, "b": 1.0}, {"a": tune.uniform(5, 6)}) for _ in range(200)]
    assert {min(5, values["a"]) for values in mutated} == {0.8, 1.2, 5} and {values["b"] for values in mutated} == {1}


def test_the_nodes_their_free_resources_and_their_notices():
    [node] = ray_internals.node_table()
    assert ray_internals.total_resources()["CPU"] == 4 and node["Alive"]
    assert Path(ray_internals.socket_folder(node["NodeID"]), "raylet").is_socket()
    assert ray_internals.HEAD_RESOURCE in node["Resources"]
    assert 0 < ray_internals.free_resources()[node["NodeID"]]["CPU"] <= 4
    assert ray_internals.draining_nodes() == set()  # tests/test_hosts.py drains one.
    assert ray_internals.joining_nodes(ray.get_runtime_context().gcs_address) == ({node["NodeManagerAddress"]}, set())


def test_the_drivers_of_a_cluster():
    [(_, pid, began)] = ray_internals.drivers(ray.get_runtime_context().gcs_address)
    assert pid == os.getpid() and psutil.Process().create_time() < began < time.time()


def test_a_demand_is_made_and_withdrawn():
    """tests/test_autoscaling.py has one met."""
    demand = ray_internals.Demand({"GPU": 0.5})
    demand.renew(3)
    assert demand._client._latest_autoscaling_request_time > 0  # Ray only logs a failure.
    demand.cancel()


def test_ray_knows_each_switch():
    from ray._private import ray_constants, services
    from ray.train.v2._internal import constants

    known = {value for module in (ray_constants, constants) for value in vars(module).values() if type(value) is str}
    [native] = {*ray_internals.TRAIN_SWITCHES, *ray_internals.EMBEDDED_SWITCHES} - known
    with open(services.RAYLET_EXECUTABLE, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raylet:
        assert raylet.find(native.removeprefix("RAY_").encode()) >= 0


def test_each_name_of_the_developer_api_is_where_it_was():
    for module, names in ray_internals._DEVELOPER_API.items():
        for name in names:
            assert getattr(ray_internals, name) is getattr(sys.modules[module], name)
    assert ray_internals.Backend.share_cuda_visible_devices is False
    assert callable(ray_internals.UserCallback.after_exception) and not hasattr(ray_internals, "Trainable")


@pytest.mark.parametrize("variable", ["RAY_TMPDIR", "TMPDIR"])
def test_where_ray_start_notes_the_address(variable, monkeypatch, tmp_path):
    from ray._common.utils import get_ray_address_file

    monkeypatch.setenv(variable, str(tmp_path))
    assert ray_internals.address_file() == Path(get_ray_address_file(None))


def test_where_rays_logs_are():
    assert Path(ray_internals.log_folder(ray.init(ignore_reinit_error=True)), "raylet.out").is_file()


def test_rays_command():
    assert ray.__version__ in subprocess.check_output([*ray_internals.COMMAND, "--version"], text=True)


def test_the_configuration_is_that_of_this_clusters_autoscaler(monkeypatch, tmp_path):
    """tests/test_autoscaling.py has a real one."""
    assert ray_internals.autoscaler_configuration() is None
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start")
    assert ray_internals.autoscaler_configuration() == {"provider": {}}
    (file := tmp_path / "cluster.yaml").write_text(json.dumps({"max_workers": 3}))
    options = [f"--gcs-address={ray.get_runtime_context().gcs_address}", f"--autoscaling-config={file}"]
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()", *options], stdin=subprocess.PIPE):
        assert ray_internals.autoscaler_configuration() == {"max_workers": 3}


def test_each_read_task_gives_one_block_in_order():
    def read(rows):
        return [pa.table({"x": [rows]})] * rows

    class Source(ray.data.Datasource):
        def estimate_inmemory_data_size(self):
            return 48

        def get_read_tasks(self, *_, **__):
            return [ray_internals.read_task(partial(read, rows), rows, 8 * rows) for rows in (3, 1, 2)]

    dataset = ray.data.read_datasource(Source(), override_num_blocks=3)
    settings = set(vars(dataset.context))
    with ray_internals.lean_data():
        blocks = [(ray.get(ref)["x"].to_pylist(), rows) for ref, rows in ray_internals.blocks_in_order(dataset, True)]
    assert blocks == [([3, 3, 3], 3), ([1], 1), ([2, 2], 2)]
    assert set(vars(dataset.context)) == settings  # One that Ray has dropped would be added, with no effect.
