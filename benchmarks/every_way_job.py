"""The Trainers of every_way.py, and their command line. The first argument names one."""

import sys

import pyarrow.parquet as pq
import torch
import trainer_jobs
from torch import nn

import lockstep as ls

READY_MADE = {
    "Classification": trainer_jobs.Multiclass,
    "Supervised": trainer_jobs.Supervised,
    "Masked": trainer_jobs.Masked,
    "Sequence": trainer_jobs.Sequence,
    "FewShot": trainer_jobs.FewShot,
}


class FromFiles(trainer_jobs.Job):
    """Lockstep reads `files` as it would for any user, and the plain loop reads it as Parquet."""

    def build_data(self):
        return {"train": ls.read(self.files)}

    def columns(self):
        table = pq.read_table(self.files)
        arrays = {name: table[name].combine_chunks() for name in table.column_names}
        return {
            name: torch.tensor(a.to_numpy_ndarray() if hasattr(a, "to_numpy_ndarray") else a.to_numpy())
            for name, a in arrays.items()
        }


class Tiny(FromFiles, ls.Trainer):
    """Touches each tensor of any batch, and learns two numbers."""

    files: str
    train_for = "1ep"
    batch_size = 1024

    def build_model(self):
        return nn.Linear(1, 1)

    def step(self, model, batch):
        tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
        means = torch.stack([tensor.reshape(len(tensor), -1).float().mean(1) for tensor in tensors], 1)
        return {"loss": model(means.mean(1, keepdim=True)).square()}

    def by_hand(self, model, batch, _):
        return {"loss": self.step(model, batch)["loss"].mean()}


class Table(FromFiles, trainer_jobs.Multiclass):
    """What the commands work on."""

    files: str
    width: int = 256

    def build_data(self):
        data = ls.read(self.files)
        return {"train": data, "val": data}

    def build_model(self):
        return nn.Sequential(nn.Linear(784, self.width), nn.ReLU(), nn.Linear(self.width, 10))


def with_rows(job):
    """The job on as many generated rows as its field says."""

    class Sized(job):
        rows: int

        def columns(self):
            trainer_jobs.ROWS = self.rows
            return super().columns()

    return Sized


TRAINERS = {"Tiny": Tiny, "Table": Table} | {name: with_rows(job) for name, job in READY_MADE.items()}

if __name__ == "__main__":
    ls.main(TRAINERS[sys.argv.pop(1)], device="cpu")
