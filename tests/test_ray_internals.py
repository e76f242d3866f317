"""One test for each use of Ray's non-public parts, so that an upgrade of Ray shows which has moved."""

import os
import sys
import time

import psutil
import pytest
import ray
from ray import tune

from lockstep.cluster import ray_internals
from lockstep.trainers.ranking import Monitor

pytestmark = pytest.mark.usefixtures("cluster")


def test_the_head_is_on_loopback_lean_and_in_other_process_groups():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert {"gcs_server", "raylet"} <= {child.name() for child in children}
    assert all(os.getpgid(child.pid) != os.getpgid(0) for child in children)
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
    [node] = ray.nodes()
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
