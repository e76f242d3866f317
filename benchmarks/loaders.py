"""One way to load one kind of data for some epochs. Prints the seconds of each, with set-up counted in the first.

Arguments: the folder of data, the kind, the loader, "model" or "none", and the loader's own setting.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from models import MLP, Photos
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lockstep as ls

folder, kind, loader, with_model, setting = Path(sys.argv[1]), *sys.argv[2:4], sys.argv[4] == "model", sys.argv[5]
BATCH, WINDOW = 64 if kind == "jpeg" else 128, 6000
EPOCHS = 3 if loader == "ray" or with_model or kind == "jpeg" else 6
MODEL = Photos if kind == "jpeg" else MLP
x, y = np.load(folder / "x.npy"), np.load(folder / "y.npy")


def crop_and_flip(image):
    top, left, flip = torch.randint(33, (3,)).tolist()
    image = image[:, top : top + 224, left : left + 224]
    return image.flip(-1) if flip % 2 else image


class Plain(Dataset):
    """Rows from arrays. "noisy" also draws from NumPy's generator, which Lockstep must then seed for each row."""

    def __len__(self):
        return len(x)

    def __getitem__(self, index):
        pixels = np.roll(x[index], np.random.randint(-2, 3), 1) if kind == "noisy" else x[index]
        return torch.from_numpy(pixels).float(), int(y[index])


class Jpegs(Dataset):
    """Decodes as Lockstep does, and keeps uint8."""

    def __init__(self):
        self.paths = sorted(folder.glob("jpeg/*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.draft(None, (256, 256))
        image = ImageOps.fit(image.convert("RGB"), (256, 256), Image.Resampling.BILINEAR)
        return crop_and_flip(torch.from_numpy(np.array(image)).permute(2, 0, 1)), int(self.paths[index].parent.name)


def loss_of(model, batch):
    inputs, labels = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
    return F.cross_entropy(model(inputs), labels)


class Job(ls.Trainer):
    train_for = f"{EPOCHS}ep"
    batch_size = BATCH

    def build_data(self):
        if kind == "jpeg":
            photos = ls.read(folder / "jpeg", size=256, window=500 if setting == "window" else None)
            return {"train": photos.augment(lambda row: (crop_and_flip(row["image"]), row["label"]))}
        if kind == "parquet":
            return {"train": ls.read(folder / "train", window=WINDOW if setting == "window" else None)}
        return {"train": {"x": x, "y": y} if kind == "arrays" else Plain()}

    def build_model(self):
        return MODEL()

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)

    def step(self, model, batch):
        if (self.progress.step + 1) % self.progress.steps_per_epoch == 0:
            ends.append(time.perf_counter())
        return {"loss": loss_of(model, batch)}


def with_lockstep():
    if with_model:
        with tempfile.TemporaryDirectory() as run:
            ls.fit(Job(eval_every=Job.train_for), dir=run, device=DEVICE)
        return
    rows, seen = len(Jpegs()) if kind == "jpeg" else len(x), 0
    for batch in ls.batches(Job()):
        seen += len(batch["y"] if isinstance(batch, dict) else batch[1])
        if seen % rows == 0:
            ends.append(time.perf_counter())


def run_loop(epoch):
    model = MODEL().to(DEVICE) if with_model else None
    optimizer = model and torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(EPOCHS):
        for batch in epoch():
            if with_model:
                batch = [batch["x"], batch["y"]] if isinstance(batch, dict) else batch
                optimizer.zero_grad()
                loss_of(model, [tensor.to(DEVICE, non_blocking=True) for tensor in batch]).backward()
                optimizer.step()
        ends.append(time.perf_counter())


def with_data_loader():
    data = TensorDataset(*map(torch.from_numpy, (x, y))) if kind == "arrays" else Jpegs() if kind == "jpeg" else Plain()
    workers = int(setting)
    pin = with_model and DEVICE == "cuda"
    forks = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    batches = DataLoader(data, BATCH, shuffle=True, pin_memory=pin, **forks)
    run_loop(lambda: batches)


def with_ray():
    data = ray.data.read_parquet(str(folder / "train"))
    data = data.materialize() if kind == "arrays" else data
    run_loop(lambda: data.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=WINDOW, device="cpu"))


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if loader == "ray":
    import ray.data

    ray.init()
# What every loader would import or start on first use is not counted.
torch.optim.Adam(torch.nn.Linear(1, 1).to(DEVICE if with_model else "cpu").parameters())
assert ls.fit and ls.read
ends = [time.perf_counter()]
{"lockstep": with_lockstep, "torch": with_data_loader, "ray": with_ray}[loader]()
print("\nseconds", json.dumps([end - start for start, end in pairwise(ends)]))
