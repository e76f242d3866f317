"""GPU placement, with Ray's logical GPUs. The workers stop before they would touch a card."""

import os
import time

import pytest
import ray
from toys import Toy

import lockstep as ls
from lockstep.cluster import session, worker


def test_each_worker_is_given_its_own_gpu_and_sees_the_others(monkeypatch, tmp_path):
    def serve(config):
        def note_and_fail(job, *_):
            found = f"{ray.get_gpu_ids()[0]} of {os.environ['CUDA_VISIBLE_DEVICES']}, share {job.placement.gpus}"
            (tmp_path / f"given {found}").touch()
            while len(list(tmp_path.glob("given *"))) < 2:
                time.sleep(0.05)
            raise ArithmeticError

        worker._join_group = note_and_fail
        worker.serve(config["mailbox"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("lockstep.cluster.train_hooks.serve", serve)
    with session.embedded(1, 2, lambda line: None):
        with pytest.raises(ls.Refused, match="workers=4 needs 4 GPUs, and the cluster has 2"):
            ls.fit(Toy(), workers=4)
        with pytest.raises(ArithmeticError):
            ls.fit(Toy(), workers=2)
    assert {path.name for path in tmp_path.glob("given *")} == {f"given {gpu} of 0,1, share 1.0" for gpu in (0, 1)}
