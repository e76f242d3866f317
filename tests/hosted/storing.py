"""Trains on the other host alone, into each kind of storage, and from files that only this host has."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from job import Job

import lockstep as ls
from lockstep.trainers import checkpoints
from lockstep.trainers.events import Delivered


class Short(Job):
    train_for = "40step"
    eval_every = "10step"
    ballast = 1_000_000

    def step(self, model, batch):
        assert os.uname().nodename == "worker"
        return super().step(model, batch)


class RowFiles(torch.utils.data.Dataset):
    def __len__(self):
        return 250

    def __getitem__(self, row):
        return dict(np.load(f"/tmp/rows/{row}.npz"))


class FromHere(Short):
    kind: str

    def build_data(self):
        data = super().build_data()
        rows = data["train"]
        pq.write_table(pa.table({"x": list(rows["x"]), "y": rows["y"]}), "/tmp/train.parquet")
        os.makedirs("/tmp/rows", exist_ok=True)
        for row in range(250):
            np.savez(f"/tmp/rows/{row}.npz", x=rows["x"][row], y=rows["y"][row])
        train = {"read": ls.read("/tmp/train.parquet"), "dataset": RowFiles()}
        train |= {"streamed": ls.read("/tmp/train.parquet", window=100), "in windows": ls.data(rows, window=100)}
        return {**data, "train": train[self.kind]}


def noting(run, snapshot, *arguments, write=checkpoints.write):
    by_worker.add(isinstance(snapshot.files["model.safetensors"], Delivered))
    return write(run, snapshot, *arguments)


def fit(name, trainer, dir=None, **options):
    by_worker.clear()
    run = cluster.fit(trainer, dir=dir or f"runs/{name}", **options)
    left = [name for name in (run.folder / "incoming").entries() if (run.folder / "incoming" / name).entries()]
    found[name] = {"checksum": run.latest.checksum, "by_worker": sorted(by_worker), "left": left}


found, by_worker, checkpoints.write = {}, set(), noting
ray.init("auto")
here = ray.cluster_resources()["CPU"] / 2
taken = ray.util.placement_group([{"CPU": here, "node:__internal_head__": 0.001}])
ray.get(taken.ready())
with ls.Cluster(workers=1) as cluster:
    fit("plain", Short())
    fit("shared", Short(), "/run/shared/run")
    fit("s3", Short(), sys.argv[1])
    for kind in ("read", "dataset", "streamed", "in windows"):
        fit(kind, FromHere(kind=kind))
    try:
        fit("full", Short(), "/run/small/run", keep=4)
    except ls.RunFailed as error:
        run = ls.Run("/run/small/run")
        found["full"] = {"error": str(error), "steps": [c.step for c in run.checkpoints], "latest": run.latest.step}
Path("/run/shared/found.json").write_text(json.dumps(found))
