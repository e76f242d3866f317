"""The job in Lockstep. Arguments: the number of workers, and any of "compiled", "window" (to stream) and "ray"."""

import sys

import job
import torch
import torch.nn.functional as F

import lockstep as ls


class Fashion(ls.Trainer):
    train_for = f"{job.EPOCHS}ep"
    batch_size = job.MODEL.batch_size
    lr = job.MODEL.lr
    precision = "bf16" if job.MODEL.bf16 else "fp32"
    monitor = "accuracy:max"

    def build_data(self):
        window = 6000 if "window" in sys.argv else None
        return {"train": ls.read(job.DATA / "train", window=window), "val": ls.read(job.DATA / "val")}

    def build_model(self):
        return job.build_model(lambda: self.progress.step == 0)

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)

    def step(self, model, batch):
        logits, labels = model(batch["x"]), batch["y"].flatten()
        return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}


if "ray" in sys.argv:  # On a cluster, even one worker is a Ray Train worker.
    import ray

    ray.init()
workers = int(sys.argv[1])
options = {"workers": workers, "gpu_share": 1 / workers, "device": job.DEVICE, "compile": "compiled" in sys.argv}
run = ls.fit(Fashion(), dir=job.OUT / "run", **options)
for row in run.history.to_pylist():
    if (row["split"], row["name"]) == ("val", "accuracy"):
        job.epoch_done(row["value"], at=row["time"])
