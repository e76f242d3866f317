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


def build_model(is_first_step=lambda: None):
    """It notes the time of the first gradient or, where passes are rehearsed, of the last before the second step."""
    model = MODEL()

    def note(_):
        if (is_first := is_first_step()) is not False:
            (OUT / "first-step").touch()
        if not is_first:
            hook.remove()

    hook = next(model.parameters()).register_post_accumulate_grad_hook(note)
    return model


def load(split):
    """A whole split as tensors."""
    table = pq.read_table(DATA / split)
    columns = [column.combine_chunks() for column in (table["x"], table["y"])]
    return [torch.tensor(c.to_numpy_ndarray() if hasattr(c, "to_numpy_ndarray") else c.to_numpy()) for c in columns]


def epoch_done(accuracy, at=None):
    with open(OUT / "epochs.jsonl", "a") as file:
        print(json.dumps({"accuracy": float(accuracy), "time": at or time.time()}), file=file)
