"""What a sweep costs for each trial, from trials that take a single step: the time from one's step to the next's."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import lockstep as ls


class OneStep(ls.Trainer):
    train_for = "1ep"

    def build_data(self):
        rows = {"x": torch.randn(128, 784), "y": torch.randint(10, (128,))}
        return {"train": rows, "val": rows}

    def build_model(self):
        return torch.nn.Linear(784, 10)

    def step(self, model, batch):
        return {"loss": F.cross_entropy(model(batch["x"]), batch["y"])}


def main(trials):
    print("| one trial at a time | trials 1 to 100 | the last 100 | slowest | on disk |\n" + "|---" * 5 + "|")
    cases = {"1 worker": {}, "2 workers, on Ray": {"workers": 2}, "1 worker, search=tpe": {"search": "tpe"}}
    for title, options in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()):
                sweep = ls.sweep(OneStep(), {"lr": "1e-4..1e-1"}, trials, dir=folder, parallel=1, **options)
            gaps = np.diff([run.history["time"][0].as_py() for run in sweep.runs]) * 1000
            size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
            cells = [f"{value:.0f} ms" for value in (*map(np.median, (gaps[:100], gaps[-100:])), gaps.max())]
            print(f"| {title} | {' | '.join(cells)} | {size / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
