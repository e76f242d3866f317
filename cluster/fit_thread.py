"""Ray Train's `fit`, in a thread, for workers that wait at a mailbox until they are told to quit."""

import tempfile
import threading
from typing import Any

import ray.train

from lockstep.cluster import nodes, ray_internals, train_hooks
from lockstep.cluster.placement import Placement


class FitThread(threading.Thread):
    def __init__(self, mailbox: Any, placement: Placement, leave_cpus: bool, spread: bool) -> None:
        """`spread` puts workers on CPUs on as many hosts as it can. Those on GPUs go on as few."""
        super().__init__(name="lockstep-ray-train", daemon=True)
        self.error: Exception | None = None
        self._mailbox, gpus = mailbox, placement.gpus
        # A Ray pipeline's tasks ask for a CPU each, and would wait for ever if the workers held them all.
        resources = {"CPU": 0, "memory": 1 << 20} if leave_cpus and not gpus else placement.resources
        self._scaling: dict[str, Any] = {
            "num_workers": placement.workers,
            "use_gpu": bool(gpus),
            "resources_per_worker": resources,
            "placement_strategy": "SPREAD" if not gpus and (spread or leave_cpus) else "PACK",
            "label_selector": {nodes.NODE_ID: f"in({','.join(placement.nodes)})"},
        }

    def run(self) -> None:
        # The controller would try for ever to place workers on a node that has gone.
        limits: dict[str, Any] = {"controller_failure_limit": 0}
        settings: dict[str, Any] = {
            # It would also report dismissed workers as a failure. Its own files keep every level.
            "logging_config": ray.train.LoggingConfig("CRITICAL"),
            "callbacks": [train_hooks.ReportDeaths(self._mailbox)],
            "failure_config": ray.train.FailureConfig(**limits),
        }
        try:
            with tempfile.TemporaryDirectory(prefix="lockstep-") as unused:
                ray_internals.lean_trainer(
                    train_hooks.serve,
                    train_loop_config={"mailbox": self._mailbox},
                    backend_config=train_hooks.OwnProcessGroup(),
                    scaling_config=ray.train.ScalingConfig(**self._scaling),
                    run_config=ray.train.RunConfig(storage_path=unused, **settings),
                ).fit()
        except Exception as error:
            self.error = error
