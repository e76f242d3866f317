"""For each source format, a writer of random rows, and the plainest reader of what it wrote."""

import io
import json
import tarfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
import soundfile
from PIL import Image

RANDOM = np.random.default_rng(0)


class Format(NamedTuple):
    write: Callable
    """Takes a folder and a number of rows."""
    read: Callable
    """Takes one of the files."""
    reader: str
    rows_to_a_file: int = 1
    """How many rows of a table are as much work as one picture or sound."""


def table(rows):
    return pa.table({f"x{i}": RANDOM.random(rows, np.float32) for i in range(16)})


def jpeg():
    Image.fromarray(RANDOM.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def wav():
    soundfile.write(data := io.BytesIO(), RANDOM.uniform(-1, 1, 8000), 16_000, format="WAV")
    return data.getvalue()


def write_jsonl(folder, rows):
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table(rows).to_pylist()))


def in_classes(make, suffix):
    def write(folder, rows):
        for number in range(rows):
            (folder / str(number % 10)).mkdir(exist_ok=True)
            (folder / f"{number % 10}/{number}{suffix}").write_bytes(make())

    return write


def write_shard(folder, rows):
    with tarfile.open(folder / "rows.tar", "w") as shard:
        for number in range(rows):
            for suffix, data in (("jpg", jpeg()), ("cls", b"%d" % (number % 10))):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


def read_image(file):
    return np.asarray(Image.open(file))


def read_shard(file):
    with tarfile.open(file) as shard:
        return [
            (read_image if m.name.endswith("jpg") else lambda f: int(f.read()))(shard.extractfile(m)) for m in shard
        ]


FORMATS = {
    "parquet": Format(lambda to, n: pq.write_table(table(n), to / "rows.parquet"), pq.read_table, "pyarrow"),
    "arrow": Format(
        lambda to, n: pa.feather.write_feather(table(n), to / "rows.arrow"), pa.feather.read_table, "pyarrow"
    ),
    "csv": Format(lambda to, n: pa.csv.write_csv(table(n), to / "rows.csv"), pa.csv.read_csv, "pyarrow"),
    "jsonl": Format(write_jsonl, pa.json.read_json, "pyarrow"),
    "numpy": Format(lambda to, n: np.save(to / "x.npy", RANDOM.random((n, 16), np.float32)), np.load, "NumPy"),
    "images": Format(in_classes(jpeg, ".jpg"), read_image, "Pillow", 50),
    "audio": Format(in_classes(wav, ".wav"), lambda file: soundfile.read(file, dtype="float32"), "soundfile", 50),
    "webdataset": Format(write_shard, read_shard, "tarfile and Pillow", 50),
}
