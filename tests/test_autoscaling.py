"""Ray's autoscaler, with its provider that starts nodes as processes on one host."""

import json

import hosts
import pytest
from scripts import write

pytestmark = pytest.mark.skipif(bool(hosts.why_not()), reason=hosts.why_not() or "")

PROVIDER = {"type": "fake_multinode", "use_node_id_as_ip": True}
PROVIDER |= {"disable_node_updaters": True, "disable_launch_config_check": True}
CONFIG = {
    "cluster_name": "scaled",
    "max_workers": 5,
    "provider": PROVIDER,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "small": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2},
    },
    "upscaling_speed": 1.0,
    "idle_timeout_minutes": 5,
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
} | {
    f"{name}_commands": []
    for name in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
}
SCRIPT = """
    import time
    from job import Job
    import lockstep as ls
    import torch.distributed as dist

    class Grows(Job):
        def after_update(self, model):
            time.sleep(0.3 * (dist.get_world_size() < 2))

    try:
        ls.fit(Job(), workers=3)
    except ls.Refused as refusal:
        print(refusal)
    ls.fit(Grows(), workers=(1, 5))
"""


def test_what_it_can_add_is_awaited_and_what_it_cannot_is_refused(tmp_path):
    with hosts.Lab(tmp_path) as lab:
        write(lab.project / "scaled.py", SCRIPT)
        write(lab.project / "scaled.yaml", json.dumps(CONFIG))
        settings = "RAY_AUTH_MODE=disabled RAY_FAKE_CLUSTER=1 RAY_enable_autoscaler_v2=0 AUTOSCALER_UPDATE_INTERVAL_S=4"
        head = "ray start --head --num-cpus=0 --include-dashboard=false --autoscaling-config=$PWD/scaled.yaml"
        output = lab.run(f"export {settings}; {head} && python scaled.py")
    assert "workers=3 cannot be met: the cluster at its largest has 2 CPUs" in output
    assert "Waiting for the cluster: there is room for 0 of 1 CPU worker, until the autoscaler adds nodes." in output
    assert "2 CPU workers" in output and "Finished at step 600" in output
