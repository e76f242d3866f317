"""GPU placement, with Ray's logical GPUs. The workers stop before they would touch a card."""

import os
import time
from dataclasses import replace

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


def test_a_sweep_fits_as_many_trials_on_each_card_as_their_share_allows(monkeypatch, tmp_path, capsys):
    def serve(config):
        def join_on_cpu(job, *arguments):
            (tmp_path / f"given {ray.get_gpu_ids()[0]} {os.getpid()}").touch()
            return join(replace(job, placement=replace(job.placement, gpus=0)), *arguments)

        join, worker._join_group = worker._join_group, join_on_cpu
        worker.serve(config["mailbox"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("lockstep.cluster.train_hooks.serve", serve)
    monkeypatch.setattr("lockstep.cluster.groups._LOOK_SECONDS", 0)
    with session.embedded(1, 2, lambda line: None):
        result = ls.sweep(Toy(), {"lr": "0.01..0.1"}, 6, gpu_share=0.4, stopping=None)
    said = capsys.readouterr().out
    assert "4 at a time, each on 1 GPU worker with 0.4 of a GPU" in said
    assert "5 at a time" not in said  # The cards have 0.2 left each.
    assert sorted(path.name.split()[1] for path in tmp_path.glob("given *")) == ["0", "0", "1", "1"]
    assert result.table["status"].to_pylist() == ["finished"] * 6
