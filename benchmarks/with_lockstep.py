"""The job in Lockstep. Argument: the number of workers."""

import sys

import job
import torch
import torch.nn.functional as F

import lockstep as ls


class Fashion(ls.Trainer):
    train_for = f"{job.EPOCHS}ep"
    batch_size = job.BATCH
    lr = job.LR
    monitor = "accuracy:max"

    def build_data(self):
        return {"train": ls.read(job.DATA / "train"), "val": ls.read(job.DATA / "val")}

    def build_model(self):
        return job.Net()

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)

    def step(self, model, batch):
        logits = model(batch["image"])
        return {"loss": F.cross_entropy(logits, batch["label"]), "accuracy": logits.argmax(1) == batch["label"]}


run = ls.fit(Fashion(), workers=int(sys.argv[1]), device=job.DEVICE, dir=job.OUT / "run")
for row in run.history.to_pylist():
    if (row["split"], row["name"]) == ("val", "accuracy"):
        job.epoch_done(row["value"], at=row["time"])
