"""The autoscaler, with its provider that starts nodes as processes. It ends all Ray in sight, so it has a host."""

import hosts
import pytest
from scripts import write

pytestmark = pytest.mark.skipif(bool(hosts.why_not()), reason=hosts.why_not() or "")

SCRIPT = """
    import os, time
    from ray.cluster_utils import AutoscalingCluster
    from job import Job
    import lockstep as ls
    import torch.distributed as dist

    class Grows(Job):
        def after_update(self, model):
            time.sleep(0.3 * (dist.get_world_size() < 2))

    os.environ["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
    kinds = {"small": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2}}
    AutoscalingCluster({"CPU": 0}, kinds, autoscaler_v2=False, upscaling_speed=0.01).start()
    try:
        ls.fit(Job(), workers=3)
    except ls.Refused as refusal:
        print(refusal)
    ls.fit(Grows(), workers=(1, 5))
"""


def test_what_it_can_add_is_awaited_and_what_it_cannot_is_refused(tmp_path):
    with hosts.Lab(tmp_path) as lab:
        write(lab.project / "scaled.py", SCRIPT)
        output = lab.run("python scaled.py")
    assert "workers=3 cannot be met: the cluster at its largest has 2 CPUs" in output
    assert "Waiting for the cluster: there is room for 0 of 1 CPU worker, until the autoscaler adds nodes." in output
    assert "2 CPU workers" in output and "Finished at step 600" in output
