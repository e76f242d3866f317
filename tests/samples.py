"""Small data sets, and ways to see what a Trainer gets of them."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from toys import Everything, Toy, rows

import lockstep as ls
from lockstep.datasets import generators
from lockstep.datasets.feed import Here, Seat, open_feeds
from lockstep.datasets.splits import make_readable
from lockstep.trainers.preparation import prepare


def trainer_of(data, base=ls.Trainer, **fields):
    """`data` is a data set, a dict of them, or a function that gives either."""

    class Given(base):
        def build_data(self):
            made = data() if callable(data) else data
            return made if made is None or (isinstance(made, dict) and "train" in made) else {"train": made}

    return Given(**fields)


def stored_rows(data, split="train"):
    """All rows in stored order, as one batch."""
    _, splits, _ = prepare(trainer_of(data), needs=())
    splits = make_readable(splits)
    [micro_batch] = open_feeds(splits, Here(splits), Seat(10**6, 0, 1), 0, generators.CPU)[split].once()
    return micro_batch.columns


def lists(data, split="train"):
    return {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in stored_rows(data, split).items()}


def epoch(data, number=0, **fields):
    """One epoch's rows, as one batch."""
    return ls.batch(trainer_of(data, batch_size=10**6, **fields), number)


def toy_table(count=50, seed=0):
    data = rows(count, seed)
    return pa.table({**data, "x": pa.FixedShapeTensorArray.from_numpy_ndarray(data["x"])})


def toy_files(window=None):
    """Toy's rows from files of very different sizes, one of them empty."""
    if not Path("train").exists():
        Path("train").mkdir()
        for start, stop in [(0, 1), (1, 1), (1, 50)]:
            pq.write_table(toy_table()[start:stop], f"train/{start}-{stop}.parquet")
        pq.write_table(toy_table(11, 1), "val.parquet")
    return {"train": ls.read("train", window=window), "val": ls.read("val.parquet", window=window and 4)}


def toy(data, base=Toy, **fields):
    return trainer_of(data, base, **fields)


class Drawn(Everything):
    """Uses all the arithmetic of data that a stored run depends on."""

    def build_data(self):
        data = ls.data({**rows(60, 0), "name": ["x" * (i % 5) for i in range(60)]}, window=24).map(dict)
        data = data.standardize("x").encode("y")
        data = data.augment(lambda row: {**row, "x": row["x"].double() + torch.rand(6) + np.random.rand()})
        return data.balance("y").group_by_length("name").split(val=0.2, stratify="y")

    def step(self, model, batch):
        return super().step(model, {**batch, "x": batch["x"].double()})


def image_bytes(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def sound_bytes(samples, rate=8000, format="WAV"):
    import soundfile

    soundfile.write(stream := io.BytesIO(), np.asarray(samples), rate, format=format)
    return stream.getvalue()


def flat(value, height=4, width=6):
    return np.full((height, width, 3), value, np.uint8)


def save(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def tar_bytes(members, mode="w"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def count_call(name="calls"):
    """Works from any process."""
    with open(name, "a") as file:
        file.write(".")


def calls(name="calls"):
    """How many there were since the last look."""
    count = Path(name).stat().st_size if Path(name).exists() else 0
    Path(name).unlink(missing_ok=True)
    return count


class Counter(ls.Hook):
    def __init__(self):
        self.epochs = 0

    def after_epoch(self, now):
        self.epochs += 1
        now.log("epochs", self.epochs)
        now.log("note", ls.Text("an epoch"))


class Episodic(ls.FewShot):
    """Has the arithmetic and the state that format 3 adds."""

    train_for = "3ep"
    episodes = 20
    eval_episodes = 6
    shots = queries = 2
    average_weights = 0.9

    def build_data(self):
        return {name: ls.data(rows(60, seed)).select("x", "y") for seed, name in enumerate(["train", "val"])}

    def build_model(self):
        return torch.nn.Linear(6, 4, bias=False).double()

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("3step").then(ls.schedules.plateau(0.5, 0, threshold=0.9))

    def build_hooks(self):
        return [Counter()]
