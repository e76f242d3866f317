"""Every use of a part of Ray that is not public. tests/test_ray_internals.py checks each.

Ray is imported only inside functions, since some of this is needed before that import, or to avoid it.
"""

import functools
import json
import os
import runpy
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.trainers.ranking import Monitor

HEAD_RESOURCE = "node:__internal_head__"
COMMAND = (sys.executable, "-m", "ray.scripts.scripts")
"""The `ray` command of this Python, which need not be on the PATH."""
TRAIN_SWITCHES = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}
EMBEDDED_SWITCHES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_enable_metrics_collection": "0"}

_DEVELOPER_API = {
    "ray.train": ("UserCallback",),
    "ray.train.backend": ("Backend", "BackendConfig"),
    "ray.tune.schedulers": ("TrialScheduler",),
    "ray.tune.search": ("Searcher",),
    "ray.tune.search.sample": (
        "Categorical",
        "Domain",
        "Float",
        "Function",
        "Integer",
        "LogUniform",
        "Normal",
        "Quantized",
    ),
    "ray.tune.search.variant_generator": ("generate_variants",),
}


def __getattr__(name: str) -> Any:
    """The names in `_DEVELOPER_API`. A process imports only the libraries that it asks for."""
    for module, names in _DEVELOPER_API.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def address_file() -> Path:
    """Where `ray start` notes the address of the cluster."""
    temporary = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    return Path(temporary, "ray", "ray_current_cluster")


@contextmanager
def embedded_head(worker_script: str | None, process_group: int) -> Iterator[None]:
    """Within this, `ray.init` starts a head that is on loopback, lean, and out of reach of the caller's signals."""
    import ray._private.node
    from ray._private import ray_constants, services

    class LeanNode(ray._private.node.Node):
        def __init__(self, ray_params: Any, *args: Any, **kwargs: Any) -> None:
            ray_params.update(no_monitor=True, include_log_monitor=False, setup_worker_path=worker_script)
            super().__init__(ray_params, *args, **kwargs)

        def start_api_server(self, **_: Any) -> None:
            """Even with no dashboard, this process would ask the cloud metadata addresses where it is."""

    with ExitStack() as stack:
        stack.enter_context(_replaced(ray._private.node, "Node", LeanNode))
        # Ray reads the variable for this when it is imported, which the user may have done already.
        stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # A SIGTERM to the caller's process group must leave the workers time to save.
        stack.enter_context(
            _replaced(services, "ConsolePopen", functools.partial(subprocess.Popen, process_group=process_group))
        )
        yield


@contextmanager
def messages_to(write: Callable[[str], None]) -> Iterator[None]:
    """Divert what Ray prints on the driver past its loggers: the notice of a dead worker, and workers' logs."""
    from ray._private import worker

    def divert(batch: dict[str, Any], *_: Any, **__: Any) -> None:
        for line in batch["lines"] if batch.get("pid") != "autoscaler" else ():  # It reports every few seconds.
            write(f"({batch.get('actor_name') or batch.get('pid')}) {line}")

    with _replaced(worker, "print_worker_logs", divert):
        yield


def become_worker(argv: list[str]) -> None:
    """In a forked process, do what Ray's script for starting a worker does, but without an exec."""
    from ray._private import utils
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.workers import setup_worker

    utils.set_kill_on_parent_death_linux()
    known, command = setup_worker.parser.parse_known_args(argv)
    context = RuntimeEnvContext.deserialize(known.serialized_runtime_env_context or "{}")
    if vars(context) != vars(RuntimeEnvContext(env_vars=context.env_vars)):
        # It needs another interpreter or other packages, so the imports made so far are of no use.
        os.execv(sys.executable, [sys.executable, setup_worker.__file__, *argv])
    utils.update_envs(context.env_vars)
    sys.argv = list(dropwhile(lambda argument: argument.startswith("-"), command))
    runpy.run_path(sys.argv[0], run_name="__main__")


def ping(actor: Any) -> Any:
    """A call that any actor answers. Getting its result raises if the actor has died."""
    return actor.__ray_ready__.remote()


def node_table() -> list[dict[str, Any]]:
    """An entry for each node that the cluster has ever had."""
    import ray

    return list(ray.nodes())


def total_resources() -> dict[str, float]:
    """Of all live nodes together."""
    import ray

    return dict(ray.cluster_resources())


def socket_folder(node: str) -> str:
    """A folder on that node's own disk, which belongs to this run of Ray."""
    [socket] = [one["RayletSocketName"] for one in node_table() if one["NodeID"] == node]
    return str(os.path.dirname(socket))


def log_folder(started: Any) -> str:
    """From what `ray.init` returned."""
    return f"{started.address_info['session_dir']}/logs"


def draining_nodes() -> set[str]:
    """The IDs of those that have had notice of their end."""
    from ray._private import state

    return set(state.state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By the ID of each live node."""
    from ray._private import state

    return dict(state.available_resources_per_node())


def joining_nodes(address: str) -> tuple[set[str], set[str]]:
    """Without becoming a job: the addresses of the live nodes, and the stages of those that are being set up."""
    from ray._private import ray_constants

    client = _head(address)
    status = json.loads(client.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    live = {node.node_manager_address for node in client.get_all_node_info().values() if node.state == node.ALIVE}
    return live, {stage for *_, stage in status.get("autoscaler_report", {}).get("pending_nodes", [])}


def drivers(address: str) -> list[tuple[str, int, float]]:
    """Without becoming a job: the host, the process ID and the starting time of each user's job that runs."""
    return [
        (job.driver_address.ip_address, job.driver_pid, job.start_time / 1000)
        for job in _head(address).get_all_job_info(timeout=30).values()
        if not job.is_dead and not job.config.ray_namespace.startswith("_ray_internal")
    ]


def _head(address: str) -> Any:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(address)


def autoscaler_configuration() -> dict[str, Any] | None:
    """On the head: that of this cluster's autoscaler, from the file that the command line of its process names."""
    import psutil
    import ray

    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        options = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_ours = options.get("--gcs-address") == ray.get_runtime_context().gcs_address
        if is_ours and "--autoscaling-config" in options:
            with suppress(OSError), open(os.path.expanduser(options["--autoscaling-config"])) as file:
                from ruamel.yaml import YAML

                return dict(YAML(typ="safe").load(file))
    # KubeRay's runs in a container of its own, out of sight.
    return {"provider": {}} if "KUBERAY_GEN_RAY_START_CMD" in os.environ else None


class Demand:
    """A request to the autoscaler, made as Ray Train makes its own. `request_resources` would replace other jobs'."""

    def __init__(self, resources: dict[str, float]) -> None:
        from ray.train import ScalingConfig
        from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client as client

        self._client = client.TrainAutoscalingCoordinatorClient(f"lockstep-{uuid.uuid4().hex}")
        self._worker = ScalingConfig(use_gpu="GPU" in resources, resources_per_worker=resources)
        self._most = 0

    def renew(self, workers: int) -> None:
        self._most = max(self._most, workers)
        self._client.maybe_send_resource_request(self._worker, self._most)

    def cancel(self) -> None:
        self._client.cancel_resource_request()


def lean_trainer(*args: Any, **kwargs: Any) -> Any:
    """Ray Train's trainer, less two helper processes.

    One hands out data set shards, which Lockstep does not use. The other cleans up after a dead
    controller, and without a dashboard holds up the end of every run for 12 seconds.
    """
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class LeanTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unused = (DatasetsCallback, PlacementGroupCleanerCallback)
            return [c for c in super()._create_default_callbacks() if not isinstance(c, unused)]

    return LeanTrainer(*args, **kwargs)


@contextmanager
def lean_data() -> Iterator[None]:
    """Within this, Ray Data's executions cost half as much and leave nothing behind. A worker has one for each window.

    Each would otherwise send statistics to one actor, ask another how many CPUs it may use (it needs none), and
    store one more copy of the same function in the head, for good.
    """
    from ray.data import ExecutionResources
    from ray.data._internal.execution import streaming_executor
    from ray.data._internal.execution.operators import task_pool_map_operator

    resources = ExecutionResources.from_resource_dict(total_resources())

    class Silent:
        def get_total_resources(self) -> ExecutionResources:
            return resources

        def __getattr__(self, name: str) -> Callable[..., None]:
            return lambda *_, **__: None

    define = task_pool_map_operator.cached_remote_fn

    def define_once(function: Any, *, _labels: Any, **options: Any) -> Any:
        return define(function, **options)

    with (
        _replaced(streaming_executor, "_StatsManager", Silent()),
        _replaced(streaming_executor, "create_cluster_autoscaler", lambda *_, **__: Silent()),
        _replaced(task_pool_map_operator, "cached_remote_fn", define_once),
    ):
        yield


def read_task(read: Callable[[], Iterable[Any]], rows: int, size: int) -> Any:
    """For a Datasource. `read` gives Arrow tables, of so many rows and bytes in all."""
    from ray.data import ReadTask
    from ray.data.block import BlockMetadata

    return ReadTask(read, BlockMetadata(rows, size, None, None))


def blocks_in_order(dataset: Any, may_stall: bool) -> Iterator[tuple[Any, int]]:
    """Runs it, and gives a reference to each task's one block, with its rows. Nothing is fetched."""
    context = dataset.context
    context.execution_options.preserve_order = True
    context.target_max_block_size = None
    context.enable_progress_bars = False
    context.op_resource_reservation_enabled = False
    if may_stall:
        context.execution_no_progress_timeout_s = -1
    for bundle in dataset.iter_internal_ref_bundles():
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            yield ref, metadata.num_rows or 0


def goal_of(part: Any, monitor: Monitor) -> tuple[str | None, str | None]:
    """The metric and the mode that a Tune searcher or scheduler has yet to be given. Its own must agree."""
    wanted = (monitor.key, "min" if monitor.sign > 0 else "max")
    own = (getattr(part, "_metric", None), getattr(part, "_mode", None))
    metric = None if own[0] == "_metric" else own[0]  # Tune's name for none.
    if metric not in (None, wanted[0]) or own[1] not in (None, wanted[1]):
        raise Refused(
            f"{type(part).__name__} has the metric and mode {own}, and monitor says {wanted}. Leave them out."
        )
    if own[0] == "_metric":
        part._metric = None
    return None if metric else wanted[0], None if own[1] else wanted[1]


def clock_of(scheduler: Any) -> str | None:
    """The entry of a result by which a Tune scheduler measures time."""
    return getattr(scheduler, "_time_attr", None)


def mutated(values: dict[str, Any], mutations: dict[str, Any]) -> dict[str, Any]:
    """As Tune's population-based training explores, with its defaults. It draws from the global generators."""
    from ray.tune.schedulers.pbt import _explore

    return _explore(values, mutations, 0.25, (1.2, 0.8), None)[0]  # type: ignore[arg-type]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
