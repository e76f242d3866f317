"""The job that every contestant runs: Fashion-MNIST, Adam at 1e-3, a global batch of 128, 4 epochs,
with an evaluation and a checkpoint after each."""

import json
import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
from torch import nn

DATA = Path(os.environ["BENCHMARK_DATA"])
OUT = Path(os.environ["BENCHMARK_OUT"])
MODEL = os.environ["BENCHMARK_MODEL"]
DEVICE = os.environ["BENCHMARK_DEVICE"]
EPOCHS, BATCH, LR = 4, 128, 1e-3


class Net(nn.Module):
    """Takes uint8 images of 28 by 28."""

    def __init__(self):
        super().__init__()
        if MODEL == "mlp":
            layers = [nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
        else:
            layers = [nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()]
            layers += [nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(784, 10)]
        self.layers = nn.Sequential(*layers)

    def forward(self, images):
        return self.layers(images.view(-1, 1, 28, 28) / 255)


def load(split):
    """A whole split as tensors."""
    table = pq.read_table(DATA / split)
    images = table["image"].combine_chunks().to_numpy_ndarray()
    return torch.tensor(images), torch.tensor(table["label"].to_numpy())


def epoch_done(accuracy, at=None):
    with open(OUT / "epochs.jsonl", "a") as file:
        print(json.dumps({"time": at or time.time(), "accuracy": float(accuracy)}), file=file)
