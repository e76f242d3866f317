import pytest

import lockstep as ls
from lockstep.cluster.placement import Placement, place
from lockstep.trainers.options import Options


@pytest.mark.parametrize(
    ("options", "cpus", "gpus", "expected"),
    [
        ({"workers": 2}, 8, 0, Placement(2, 0)),
        ({"workers": 2}, 1, 4, Placement(2, 1)),
        ({"workers": 6, "device": "cpu"}, 8, 4, Placement(6, 0)),
        ({"workers": (1, 8)}, 64, 3, Placement(3, 1)),
        ({"workers": 2, "gpu_share": 0.5}, 8, 1, Placement(2, 0.5)),
    ],
)
def test_workers_take_gpus_where_there_are_any(options, cpus, gpus, expected):
    assert place(Options(**options), cpus, gpus, "the cluster") == expected


def test_too_few_gpus_is_an_error_with_both_numbers():
    with pytest.raises(ls.Refused, match="workers=4 needs 4 GPUs, and the cluster has 2"):
        place(Options(workers=4), 64, 2, "the cluster")
