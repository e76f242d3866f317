"""Every kind of data gives the rows that it holds."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from samples import (
    calls,
    count_call,
    epoch,
    flat,
    image_bytes,
    lists,
    save,
    sound_bytes,
    stored_rows,
    tar_bytes,
    toy,
    toy_table,
)
from toys import Toy, assert_same_run, fit_here, rows

import lockstep as ls
from lockstep.datasets.formats import decoders

TABLE = pa.table({"id": range(6), "x": [i / 2 for i in range(6)], "name": list("abcdef")})


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


WRITERS = {
    "parquet": pq.write_table,
    "feather": pyarrow.feather.write_feather,
    "arrow": write_stream,
    "csv": lambda table, path: table.to_pandas().to_csv(path),
    "tsv": lambda table, path: table.to_pandas().to_csv(path, sep="\t", index=False),
    "jsonl": lambda table, path: save(path, "".join(json.dumps(row) + "\n" for row in table.to_pylist())),
    "npz": lambda table, path: np.savez_compressed(path, **{n: np.array(v) for n, v in table.to_pydict().items()}),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_a_folder_a_glob_and_a_uri(suffix):
    os.makedirs("d/sub")
    for name, part in {"d/a": TABLE[:1], "d/empty": TABLE[:0], "d/sub/b": TABLE[1:], "whole": TABLE}.items():
        WRITERS[suffix](part, f"{name}.{suffix}")
    save("d/README.md", "not data")
    for path in (f"whole.{suffix}", "d", f"d/**/*.{suffix}", "?", Path("d").absolute().as_uri()):
        assert lists(ls.read(path)) == TABLE.to_pydict()
    assert lists(ls.read(f"*/*/*.{suffix}", columns=["name"])) == {"name": list("bcdef")}
    streamed = [ls.batch(toy(ls.read("d", window=2), batch_size=2), step)["id"].tolist() for step in range(3)]
    assert streamed == [ls.batch(toy(ls.data(TABLE, window=2), batch_size=2), step)["id"].tolist() for step in range(3)]


def test_npy_files_are_columns_and_numbered_ones_are_shards():
    x = np.arange(48, dtype=">f4").reshape(12, 2, 2)
    for row in range(12):
        np.save(f"x_{row}.npy", x[row : row + 1])
    np.save("y.npy", np.asfortranarray(np.arange(24).reshape(12, 2)))
    assert lists(ls.read(".")) == {"x": x.tolist(), "y": np.arange(24).reshape(12, 2).tolist()}
    np.save("x.npy", x)
    assert lists(ls.read("x.npy").filter(lambda row: row["x"][0, 0] % 12 == 0))["x"] == x[::3].tolist()

    save("cut/x.npy", Path("x.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    for path, message in [("cut", r"x\.npy .* ends too soon"), ("objects.npy", "holds object"), ("[xy]*", "in length")]:
        with pytest.raises(ls.Refused, match=message):
            ls.read(path)


def test_tables_frames_and_hugging_face_train_as_arrays_do():
    import datasets
    import pandas

    arrays = rows(50, 0)
    expected = fit_here(Toy())
    hub = datasets.Dataset.from_dict({name: column[::-1] for name, column in arrays.items()}).sort("id")
    for data in (toy_table(), pandas.DataFrame({**arrays, "x": list(arrays["x"])}, index=range(7, 57)), hub):
        assert_same_run(fit_here(toy({"train": data, "val": rows(11, 1)})), expected)

    frame = pandas.DataFrame({"a": [1.0, None], "b": pandas.Categorical(["x", "y"])})
    with pytest.raises(ls.Refused, match="'a' of the 'train' data has missing values"):
        stored_rows(frame)
    assert lists(ls.data(frame, fill={"a": 0})) == {"a": [1, 0], "b": ["x", "y"]}
    assert lists(ls.data(frame).select("b")) == {"b": ["x", "y"]}


def test_types_that_other_libraries_write():
    import datasets
    import pandas

    words = pa.table({"w": pa.array([["a"], ["b", "c"]], pa.list_(pa.string_view()))})
    assert lists(ls.data(words).split(0.5)["val"])["w"] in ([["a"]], [["b", "c"]])
    assert lists(pandas.DataFrame({"bin": pandas.cut([1, 9], [0, 5, 10])}))["bin"][1] == {"left": 5, "right": 10}
    assert lists(ls.data({"x": np.array([1, np.nan]), "y": [None, 2]}, fill={"x": 0, "y": 0})) == {
        "x": [1, 0],
        "y": [0, 2],
    }
    datasets.Dataset.from_dict({"id": [0, 1]}).save_to_disk("saved")
    datasets.load_from_disk("saved").map(dict)
    assert lists(ls.read("saved")) == {"id": [0, 1]}
    os.mkdir("d")
    for name, text in {"a": [None], "b": ["b"]}.items():
        pq.write_table(pa.table({"text": text}), f"d/{name}.parquet")
    assert lists(ls.read("d")) == {"text": [None, "b"]}


def test_files_that_would_be_lost_or_paired_wrongly_are_refused():
    for name in ("x_0", "x_1", "y_0", "y_2"):
        np.save(name, np.zeros(2))
    save("tables/a.csv", "a\n1\n")
    save("tables/b.csv.xz", "")
    for name in ("train/cat", "train/dog", "val/cat"):
        save(f"images/{name}/1.png", image_bytes(flat(0)))
    for path, message in [("*.npy", "numbered differently"), ("tables", "b.csv.xz"), ("images", "be its classes")]:
        with pytest.raises(ls.Refused, match=message):
            ls.read(path)
    assert lists(ls.read("images/tr*/*/*.png"))["label"] == [0, 1]


def test_hugging_face_images_and_class_names():
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])})
    images = [Image.fromarray(flat(9)), Image.fromarray(flat(7)).convert("L")]
    data = ls.data(datasets.Dataset.from_dict({"image": images, "label": [1, 0]}, features), size=2)
    assert data.classes == {"label": ["dog", "cat"]}
    assert stored_rows(data)["image"].flatten(1).tolist() == [[9] * 12, [7] * 12]


def test_images_of_every_mode_have_one_shape_and_none_is_missed():
    grey = Image.fromarray(flat(100)).convert("L")
    files = {
        "a/grey.png": image_bytes(grey),
        "a/_DSC1.JPG": image_bytes(flat(100), "JPEG"),
        "a/deep/rgba.PNG": image_bytes(grey.convert("RGBA")),
        "b/palette.gif": image_bytes(grey.convert("P"), "GIF"),
        "b/sixteen.png": image_bytes(np.full((4, 6), 100 * 257, np.uint16)),
        "b/cmyk.jpeg": image_bytes(grey.convert("CMYK"), "JPEG"),
    }
    junk = dict.fromkeys(["a/.DS_Store", "a/._grey.png", "b/Thumbs.db", "labels.csv", "__MACOSX/a/x.png"], b"junk")
    for name, data in (files | junk).items():
        save(f"d/{name}", data)
    batch = stored_rows(ls.read("d"))
    assert (batch["image"].shape, batch["image"].dtype, batch["label"].dtype) == (
        (6, 3, 4, 6),
        torch.uint8,
        torch.int64,
    )
    assert (batch["image"].int() - 100).abs().max() <= 1
    assert (batch["path"], batch["label"].tolist()) == (sorted(files), [0, 0, 0, 1, 1, 1])
    assert stored_rows(ls.read("d", size=(2, 5), channels=1))["image"].shape == (6, 1, 2, 5)


def test_images_are_upright_and_need_one_size():
    pixels = np.random.RandomState(0).randint(256, size=(4, 6, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    save("d/turned.png", image_bytes(pixels, exif=exif))
    assert stored_rows(ls.read("d"))["image"][0].tolist() == np.rot90(pixels, -1).transpose(2, 0, 1).tolist()
    save("d/wide.png", image_bytes(pixels))
    with pytest.raises(ls.Refused, match=r"'image' has rows of different sizes.*size="):
        stored_rows(ls.read("d"))
    cropped = ls.read("d").augment(lambda row: {"image": row["image"][:, :3, :3]})
    assert stored_rows(cropped)["image"].shape == (2, 3, 3, 3)


@pytest.mark.parametrize("val_first", [False, True])
def test_a_validation_folder_that_lacks_a_class(val_first):
    for name in ("train/ant", "train/bee", "train/cat", "val/ant", "val/cat"):
        save(f"{name}/1.png", image_bytes(flat(0)))

    def read(change=lambda data: data):
        return lambda: {name: change(ls.read(name)) for name in ("train", "val")[:: -1 if val_first else 1]}

    assert lists(read(), "val")["label"] == [0, 2]
    renamed = read(lambda data: data.map(lambda row: {"y": row["label"]}))
    if val_first:
        with pytest.raises(ls.Refused, match="under other indices"):
            lists(renamed, "val")
    else:
        assert lists(renamed, "val") == {"y": [0, 2]}
    save("val/Bee/1.png", image_bytes(flat(0)))
    with pytest.raises(ls.Refused, match=r"'Bee' is a class of the 'val' data.*Did you mean 'bee'"):
        lists(read())


class Brightness(ls.Trainer):
    train_for = "2ep"

    def build_model(self):
        return torch.nn.Linear(1, len(self.classes["label"]))

    def step(self, model, batch):
        logits = model(batch["image"].float().mean((1, 2, 3))[:, None] / 255)
        return {"loss": torch.nn.functional.cross_entropy(logits, batch["label"])}


@pytest.mark.parametrize("window", [None, 2])
def test_a_corrupt_image_stops_the_run_or_is_counted(window, capsys):
    noise = np.random.RandomState(0).randint(256, size=(40, 60, 3), dtype=np.uint8)
    for name in ("a/1", "a/2", "b/3", "b/4"):
        save(f"d/{name}.jpg", image_bytes(noise, "JPEG"))
    save("d/b/cut.jpg", image_bytes(noise, "JPEG")[:-300])
    with pytest.raises(ls.Refused, match=r"d/b/cut\.jpg cannot be decoded.*skip_bad"):
        fit_here(toy(ls.read("d", window=window), Brightness))
    save("d/a/empty.jpg", b"")
    run = fit_here(toy(ls.read("d", window=window, skip_bad=True), Brightness))
    assert (run.data["train"]["rows"], run.data["train"]["skipped"], run.classes) == (4, 2, {"label": ["a", "b"]})
    assert "Skipped 2 bad rows of the 'train' data" in capsys.readouterr().out


def test_an_image_beyond_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    save("d/large.png", image_bytes(Image.new("1", (10_000, 9000))))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("decoded"))
    with pytest.raises(ls.Refused, match=f"large.png .* limit of {decoders.MOST_PIXELS:,} pixels"):
        stored_rows(ls.read("d"))


def test_sounds_are_one_channel_and_padded():
    save("d/no/1.wav", sound_bytes([0.5] * 3))
    save("d/yes/2.FLAC", sound_bytes([[0.5, 0.0]] * 2, format="FLAC"))
    batch = lists(ls.read("d"))
    assert (batch["audio"], batch["audio_lengths"]) == ([[0.5] * 3, [0.25, 0.25, 0]], [3, 2])
    assert (batch["label"], batch["rate"]) == ([0, 1], [8000] * 2)

    save("d/yes/3.wav", sound_bytes([0.5] * 400, 16000))
    with pytest.raises(ls.Refused, match=r"3\.wav .* 16000 Hz.*Give rate="):
        lists(ls.read("d", skip_bad=True))
    assert lists(ls.read("d", rate=8000))["audio_lengths"] == [3, 2, 200]
    save("d/yes/3.wav", sound_bytes([0.5] * 400)[:-100])
    with pytest.raises(ls.Refused, match=r"3\.wav cannot be decoded: it ends too soon"):
        lists(ls.read("d"))


def shard(first, count, mode="w"):
    members = {}
    for i in range(first, first + count):
        members |= {f"x/{i}.png": image_bytes(flat(i)), f"x/{i}.cls": b"%d\n" % i, f"x/{i}.json": b'{"n": %d}' % i}
    return tar_bytes(members, mode)


def test_webdataset_shards():
    save("d/0.tar", shard(0, 3))
    save("d/1.tar", tar_bytes({}))
    save("d/2.tar.gz", shard(3, 2, "w:gz"))
    batch = lists(ls.read("d", size=1, channels=1))
    assert batch == {
        "image": [[[[i]]] for i in range(5)],
        "label": list(range(5)),
        "json": [{"n": i} for i in range(5)],
        "key": [f"x/{i}" for i in range(5)],
    }
    streamed = [ls.batch(toy(ls.read("d", window=2), batch_size=2), step) for step in range(3)]
    assert sorted(torch.cat([b["image"][:, 0, 0, 0] + 10 * b["label"] for b in streamed])) == [0, 11, 22, 33, 44]


@pytest.mark.parametrize("cut", [2 * 3072, 2 * 3072 + 100, 2 * 3072 + 530])
def test_a_truncated_shard(cut):
    save("d/0.tar", shard(0, 3)[:cut])
    save("d/1.tar", shard(3, 1))
    with pytest.raises(ls.Refused, match=r"0\.tar is cut short"):
        ls.read("d")
    data = ls.read("d", skip_bad=True)
    assert (lists(data)["label"], data.skipped) == ([0, 3], 1)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        count_call()
        return torch.rand(2), {"id": index, "name": str(index)}


def test_a_torch_dataset_keeps_its_structure_and_is_read_afresh_unless_cached():
    def noise(data, number):
        values, extra = epoch(data, number)
        assert extra["name"] == list(map(str, extra["id"].tolist()))
        return values[extra["id"].argsort()].tolist()

    assert noise(Noisy(), 0) == noise(Noisy(), 0) != noise(Noisy(), 1)
    assert calls() == 15
    cached = ls.data(Noisy()).cache()
    assert noise(cached, 0) == noise(cached, 1)
    assert calls() == 5
    assert len(ls.data(Noisy()).split(val=0.4, stratify=[0, 0, 1, 1, 1])["val"]) == 2
    with pytest.raises(ls.Refused, match=r"Call \.cache\(\) first"):
        ls.data(Noisy()).filter(bool)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=lambda: 50):
        self.count = count

    def __iter__(self):
        data = rows(50, 0)
        for i in range(self.count()):
            yield {"x": data["x"][i] + np.random.randn() / 10, "y": data["y"][i], "id": i}


def test_an_iterable_dataset_is_read_afresh_and_resumes_exactly(cache):
    def data():
        return {"train": ls.data(Stream(), window=24), "val": Stream()}

    assert ls.batch(toy(data), 5)["x"].tolist() == ls.batch(toy(data), 5)["x"].tolist()
    assert not set(epoch(Stream(), 0)["x"].flatten().tolist()) & set(epoch(Stream(), 1)["x"].flatten().tolist())
    fit_here(toy(data, train_for="7step", dropout=0.2), dir="r")
    resumed, whole = (fit_here(toy(data, train_for="6ep", dropout=0.2), dir=dir) for dir in "rs")
    torch.testing.assert_close(resumed.latest.weights(), whole.latest.weights(), rtol=0, atol=0)


def test_an_iterable_may_keep_state_and_reuse_its_row():
    class Counts(torch.utils.data.IterableDataset):
        row = torch.zeros(1)

        def __iter__(self):
            for _ in range(2):
                yield self.row.add_(1)

    batches = ls.batches(toy(Counts(), train_for="4ep"))
    assert [sorted(batch.flatten().tolist()) for batch in batches] == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_a_function_that_changes_its_row_leaves_a_torch_dataset_alone():
    data = ls.data(torch.utils.data.TensorDataset(torch.zeros(2, 1))).augment(lambda row: row[0].add_(1))
    assert [batch.tolist() for batch in ls.batches(toy(data, train_for="2ep"))] == [[[1], [1]]] * 2


@pytest.mark.parametrize(
    ("later", "message"),
    [(lambda: 49, "50 rows in its first pass and 49"), (lambda: 1 / 0, "ZeroDivision"), (os.abort, "SIGABRT")],
)
def test_an_iterable_dataset_that_goes_wrong_later(later, message):
    first = os.getpid()
    with pytest.raises(ls.LockstepError, match=message):
        fit_here(toy(Stream(lambda: 50 if os.getpid() == first else later())))
