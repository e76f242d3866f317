"""Runs Lockstep and its peers in turn, several times, and prints how many times faster Lockstep is."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from models import MODELS

HERE = Path(__file__).absolute().parent
SOURCE = Path("/usr/share/datasets/fashion-mnist")
ON_GPU = ("cuda",)
PEAK_FLOPS = 989e12
"""Of an H100 or H200 (SXM) in dense bf16."""
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"


class Contestant(NamedTuple):
    title: str
    arguments: str
    against: str | None = None
    devices: tuple[str, ...] = ("cpu",)
    not_for: tuple[str, ...] = ()


CONTESTANTS = {
    "lockstep-2": Contestant("Lockstep, 2 workers", "with_lockstep.py 2"),
    "lockstep-2-window": Contestant("Lockstep, 2 workers, streaming", "with_lockstep.py 2 window", "lockstep-2"),
    "ray": Contestant("Ray Train + Ray Data, 2 workers", "with_ray.py stream", "lockstep-2"),
    "ray-materialized": Contestant("the same, data materialized", "with_ray.py materialize", "lockstep-2"),
    "lightning-2": Contestant("Lightning DDP, 2 workers", "with_lightning.py 2", "lockstep-2"),
    "torchrun": Contestant("torchrun, hand-tuned, 2 workers", f"{TORCHRUN} with_torch.py", "lockstep-2"),
    "lockstep-1": Contestant("Lockstep, 1 process", "with_lockstep.py 1", None, ("cpu", "cuda")),
    "lightning-1": Contestant("Lightning, 1 process", "with_lightning.py 1", "lockstep-1", ("cpu", "cuda")),
    "loop": Contestant("hand-tuned loop, 1 process", "with_torch.py", "lockstep-1", ("cpu", "cuda")),
    "lockstep-compiled": Contestant("Lockstep, compile=True", "with_lockstep.py 1 compiled", None, ON_GPU),
    "lightning-compiled": Contestant("Lightning, compiled", "with_lightning.py 1 compiled", None, ON_GPU),
    "compiled": Contestant("hand-tuned loop, compiled", "with_torch.py compiled", None, ON_GPU),
    "graph": Contestant("hand-captured CUDA graph", "with_torch.py graph", None, ON_GPU, ("gpt2",)),
    "lockstep-nccl": Contestant("Lockstep, 1 Ray worker on NCCL", "with_lockstep.py 1 ray", None, ON_GPU),
    "lockstep-gloo": Contestant("Lockstep, 2 Ray workers sharing the card", "with_lockstep.py 2", None, ON_GPU),
}


class Result(NamedTuple):
    epoch: float
    whole: float
    accuracy: float
    first_step: float


def write_parquet(source, model, data):
    """Fashion-MNIST (Zalando Research, MIT licence) in files of 10,000 rows."""
    if not source.is_dir():
        sys.exit(f"There is no {source}. Install Debian's dataset-fashion-mnist, or give --source.")
    for split, prefix in (("train", "train"), ("val", "t10k")):
        images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        x, y = model.columns(pixels, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64))
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray
        table = pa.table({"x": tensors(x), "y": tensors(y) if y.ndim > 1 else y})
        (data / split).mkdir()
        for start in range(0, len(table), 10_000):
            pq.write_table(table.slice(start, 10_000), data / split / f"{start:05d}.parquet")


def run(arguments, model, device, data, out):
    """When a contestant's process began, and how long it took."""
    settings = {"DATA": data, "OUT": out, "MODEL": model, "DEVICE": device}
    environment = os.environ | {f"BENCHMARK_{name}": str(value) for name, value in settings.items()}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment |= {"LOCKSTEP_CACHE": f"{out}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{out}/compiled"}  # Both start empty.
    log = Path(out, "output")
    with log.open("w") as output:
        began = time.time()
        command = [sys.executable, *arguments.split()]
        done = subprocess.run(command, cwd=HERE, env=environment, stdout=output, stderr=output, timeout=1800)
        whole = time.time() - began
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{log.read_text()[-4000:]}")
    return began, whole


def measure(contestant, model, device, data):
    with tempfile.TemporaryDirectory() as out:
        began, whole = run(contestant.arguments, model, device, data, out)
        epochs = [json.loads(line) for line in Path(out, "epochs.jsonl").read_text().splitlines()]
        first_step = Path(out, "first-step").stat().st_mtime - began
    steady = median(b["time"] - a["time"] for a, b in pairwise(epochs))
    return Result(steady, whole, epochs[-1]["accuracy"], first_step)


def print_table(model, results, device):
    """On a GPU, all are compared with compile=True."""
    print(
        f"\n| {model} | steady epoch | whole process | first step | accuracy | Lockstep per epoch | Lockstep in all |"
    )
    print("|---" * 7 + "|")
    for name, rounds in results.items():
        contestant = CONTESTANTS[name]
        epoch, whole, accuracy, first_step = map(median, zip(*rounds, strict=True))
        cells = [contestant.title, f"{epoch:.2f} s", f"{whole:.1f} s", f"{first_step:.1f} s", f"{accuracy:.3f}", "", ""]
        against = "lockstep-compiled" if device == "cuda" else contestant.against
        if device == "cuda" and (flops := getattr(MODELS[model], "flops_per_epoch", None)):
            cells[1] += f", MFU {flops / epoch / PEAK_FLOPS:.0%}"
        if against in results and against != name:
            pairs = list(zip(rounds, results[against], strict=True))
            for column in (0, 1):
                ratios = [theirs[column] / ours[column] for theirs, ours in pairs]
                cells[5 + column] = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["mlp", "cnn"])
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--source", type=Path, default=SOURCE)
    options = parser.parse_args()

    for model in options.models:
        names = options.only or [
            n for n, c in CONTESTANTS.items() if options.device in c.devices and model not in c.not_for
        ]
        with tempfile.TemporaryDirectory() as data:
            write_parquet(options.source, MODELS[model], Path(data))
            results = {name: [] for name in names}
            for number in range(options.rounds):
                for name in names:
                    results[name].append(result := measure(CONTESTANTS[name], model, options.device, data))
                    print(f"round {number + 1}, {name}: {result.epoch:.2f} s, {result.whole:.1f} s", file=sys.stderr)
            print_table(model, results, options.device)


if __name__ == "__main__":
    main()
