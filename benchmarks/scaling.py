"""What streaming promises besides speed: bounded memory, a share of the bytes, a good shuffle, and linear planning."""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout, suppress
from statistics import mean

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from models import MLP
from PIL import Image

import lockstep as ls
from lockstep.datasets.feed import Here, Seat, open_feeds
from lockstep.datasets.splits import as_set, as_split, make_readable


class Fashion(ls.Trainer):
    train: str
    val: str | None = None
    window: int | None = None
    train_for = "1ep"

    def build_data(self):
        return {"train": ls.read(self.train, window=self.window)} | ({"val": ls.read(self.val)} if self.val else {})

    def build_model(self):
        return MLP()

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)

    def step(self, model, batch):
        logits = model(batch["x"].flatten(1)[:, :784])
        return {"loss": F.cross_entropy(logits, batch["y"]), "accuracy": logits.argmax(1) == batch["y"]}


def files(folder):
    """Listing, outlining, taking the checksum, and working out the first batch's rows."""
    image, table = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (32, 32)).save(image, "PNG")
    pq.write_table(pa.table({"x": [0.5] * 10, "y": [1] * 10}), table)
    samples = {"png": image.getvalue(), "parquet": table.getvalue(), "csv": b"x,y\n" + b"0.5,1\n" * 10}
    print("\n| Files | Format | First start | Next start |\n|---|---|---|---|")
    for suffix, data in samples.items():
        for count in (10_000, 100_000):
            top = folder / f"{suffix}-{count}"
            for number in range(count):
                (top / str(number % 100)).mkdir(parents=True, exist_ok=True)
                (top / str(number % 100) / f"{number}.{suffix}").write_bytes(data)
            seconds = []
            for _ in range(2):
                time.sleep(0.1)
                began = time.perf_counter()
                train = as_split("train", as_set("train", ls.read(top)))
                train.describe()
                train.order(128, 0).batch(0)
                seconds.append(time.perf_counter() - began)
            print(f"| {count:,} | {suffix} | {seconds[0]:.1f} s | {seconds[1]:.1f} s |", flush=True)


def memory(folder):
    """The peak over one epoch, first start included, of all processes together, with shared pages counted once."""
    rows, window = 40_000, 4000
    x = np.random.RandomState(0).randint(4, size=(rows, 10_000), dtype=np.uint8)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x), "y": np.arange(rows) % 10})
    pq.write_table(table, folder / "wide.parquet", row_group_size=10_000)
    print("\n| Workers | Window | Data | Peak memory |\n|---|---|---|---|")
    for copies in (1, 10):
        (top := folder / f"wide-{copies}").mkdir()
        for number in range(copies):
            os.link(folder / "wide.parquet", top / f"{number}.parquet")
        for workers in (1, 2):
            with tempfile.TemporaryDirectory() as out:
                arguments = [f"train={top}", f"window={window}", f"workers={workers}", f"dir={out}/run", "device=cpu"]
                environment = os.environ | {"LOCKSTEP_CACHE": f"{out}/cache"}
                peak = _peak(
                    psutil.Popen([sys.executable, __file__, *arguments], env=environment, stdout=subprocess.DEVNULL)
                )
            print(
                f"| {workers} | {window / 100:.0f} MB | {copies * rows / 100:,.0f} MB | {peak / 1e6:,.0f} MB |",
                flush=True,
            )


def _peak(process):
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak


def share(folder):
    """The bytes that each of 4 ranks reads from the files in an epoch, and from its last step on."""
    x = np.random.RandomState(0).randint(256, size=(200_000, 1000), dtype=np.uint8)
    np.save(folder / "fine.npy", x)
    table = pa.table({"x": pa.array(x.view("V1000")[:, 0].tolist())})
    pq.write_table(table, folder / "fine.parquet", 40, use_dictionary=False, write_statistics=False)
    print("\n| Files | Window | Each rank in an epoch | A rank that resumes at the last step |\n|---|---|---|---|")
    for name, window in (("fine.npy", 20_000), ("fine.parquet", 100_000)):
        splits = make_readable({"train": as_split("train", ls.read(folder / name, window=window))})
        order = splits["train"].order(128, 0)
        shares = []
        for rank, first in [*((rank, 0) for rank in range(4)), (0, order.steps_per_epoch - 1)]:
            feed = open_feeds(splits, Here(splits), Seat(32, rank, 4), 0, torch.device("cpu"))["train"]
            before = psutil.Process().io_counters().read_chars
            deque(feed.steps(order, first, order.steps_per_epoch), 0)
            shares.append(
                f"{(psutil.Process().io_counters().read_chars - before) / (folder / name).stat().st_size:.1%}"
            )
        print(f"| {name[4:]} | {window / len(x):.0%} | {', '.join(shares[:4])} | {shares[4]} |", flush=True)


def shuffle(folder):
    """Accuracy after 4 epochs on files sorted by class."""
    table = pq.read_table(folder / "train").sort_by("y")
    (folder / "sorted").mkdir()
    for start in range(0, len(table), 10_000):
        pq.write_table(table.slice(start, 10_000), folder / "sorted" / f"{start:05d}.parquet")
    print("\n| Window | Mean accuracy | Each of 5 seeds |\n|---|---|---|")
    for window in (None, 6000):
        accuracies = []
        for seed in range(5):
            fields = {"train": str(folder / "sorted"), "val": str(folder / "val"), "window": window, "seed": seed}
            with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()):
                accuracies.append(ls.fit(Fashion(**fields, train_for="4ep"), dir=run).metrics["accuracy"])
        each = ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)
        print(f"| {f'{window:,} rows' if window else 'all rows'} | {mean(accuracies):.3f} | {each} |", flush=True)


CHECKS = {"files": files, "memory": memory, "share": share, "shuffle": shuffle}

if __name__ == "__main__":
    ls.main(Fashion)
