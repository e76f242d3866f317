"""The job that every contestant runs: Fashion-MNIST with Adam for 4 epochs, and an evaluation and a checkpoint
after each."""

import json
import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
from models import MODELS

DATA = Path(os.environ["BENCHMARK_DATA"])
OUT = Path(os.environ["BENCHMARK_OUT"])
DEVICE = os.environ["BENCHMARK_DEVICE"]
MODEL = MODELS[os.environ["BENCHMARK_MODEL"]]
EPOCHS = 4


def build_model(compiled=False):
    model = MODEL()

    def first_step(_):
        hook.remove()
        (OUT / "first-step").touch()

    hook = next(model.parameters()).register_post_accumulate_grad_hook(first_step)
    if compiled:
        model.layers.compile()
    return model


def load(split):
    """A whole split as tensors."""
    table = pq.read_table(DATA / split)
    columns = [column.combine_chunks() for column in (table["x"], table["y"])]
    return [torch.tensor(c.to_numpy_ndarray() if hasattr(c, "to_numpy_ndarray") else c.to_numpy()) for c in columns]


def epoch_done(accuracy, at=None):
    with open(OUT / "epochs.jsonl", "a") as file:
        print(json.dumps({"accuracy": float(accuracy), "time": at or time.time()}), file=file)
