from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from samples import stored_rows
from toys import Toy, assert_same_run, fit_here, rows

import lockstep as ls
from lockstep.datasets import columns
from lockstep.datasets.formats import parquet


def write(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


def test_parquet_columns_keep_their_dtypes_and_shapes():
    images = np.arange(3 * 2 * 4, dtype=np.uint8).reshape(3, 2, 4)
    write(
        "a.parquet",
        id=np.arange(3),
        image=pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        turned=pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 2, 1)),
        nested=pa.array(images.tolist(), pa.list_(pa.large_list(pa.int16()))),
        fixed=pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        half=np.array([0.5, 1, 2], np.float16),
        flags=[[True, False]] * 3,
        text=["a", None, "é"],
        category=pa.array(["x", "y", "x"]).dictionary_encode(),
    )
    batch = stored_rows(ls.read("a.parquet"))
    expected = {
        "image": torch.tensor(images),
        "turned": torch.tensor(images).transpose(1, 2),
        "nested": torch.tensor(images, dtype=torch.int16),
        "fixed": torch.tensor([[1.0, 2], [3, 4], [5, 6]]),
        "half": torch.tensor([0.5, 1, 2], dtype=torch.float16),
        "flags": torch.tensor([[True, False]] * 3),
    }
    torch.testing.assert_close({name: batch[name] for name in expected}, expected, rtol=0, atol=0)
    assert (batch["text"], batch["category"]) == (["a", None, "é"], ["x", "y", "x"])


def test_a_folder_as_other_programs_leave_it(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 16)
    write("d/b.PARQUET", text=pa.array(["c", "d", "e"], pa.large_string()), id=[2, 3, 4])
    write("d/a.parquet", id=[0, 1], text=["a", "b"])
    write("d/sub/c.parquet", id=[5], text=["f"], __index_level_0__=[7])
    write("d/empty.parquet", id=[], text=[])
    write("d/_temporary/x.parquet", id=[9], text=["z"])
    for name in ("_SUCCESS", ".DS_Store", "._a.parquet", "README.md"):
        Path("d", name).write_text("not data")
    assert stored_rows(ls.read("d"))["text"] == list("abcdef")
    assert list(stored_rows(ls.read("d", columns=["id"]))) == ["id"]


def test_parquet_trains_as_the_same_arrays_do():
    class FromFiles(Toy):
        def build_data(self):
            return {"train": ls.read("train.parquet"), "val": ls.read(Path("val.parquet"))}

    for name, data in (("train", rows(50, 0)), ("val", rows(11, 1))):
        write(f"{name}.parquet", x=list(data["x"]), y=data["y"])
    assert_same_run(fit_here(FromFiles()), fit_here(Toy()))


def test_dicts_take_arrays_tensors_and_lists():
    grid = torch.arange(6.0).view(2, 3).T
    batch = stored_rows({"id": [0, 1, 2], "grid": grid, "text": ["a", "bb", "c\0"], "names": np.array(list("xyz"))})
    assert torch.equal(batch["grid"], grid)
    assert (batch["text"], batch["names"]) == (["a", "bb", "c\0"], ["x", "y", "z"])


def test_a_step_that_changes_its_batch_leaves_the_data_alone():
    class Scribbles(Toy):
        def step(self, model, batch):
            outputs = super().step(model, {**batch, "x": batch["x"].clone()})
            batch["x"].zero_()
            return outputs

    assert_same_run(fit_here(Scribbles()), fit_here(Toy()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "build_data returned a NoneType"),
        (lambda: {"train": [1, 2]}, "is a list"),
        (lambda: {"id": []}, "has no rows"),
        (lambda: {"id": [1, 2], "x": [1]}, "differ in length"),
        (lambda: {"id": [1, 2], "x": [[1], [[2, 3]]]}, "Column 'x' of the 'train' data cannot be used"),
        (lambda: {"id": [1, 2], "x": [1, "a"]}, "mixes text"),
        (lambda: {"train": "a.csv"}, r"is a str. Give ls.read\(path\)"),
        (lambda: {"train": torch.utils.data.DataLoader([1])}, "Give its .dataset"),
        (lambda: {"id": [1, 2], "x": [1, None]}, "Column 'x' .* gaps"),
        (lambda: {"id": np.ma.masked_equal([1, 2], 2)}, "masked values"),
        (lambda: ls.read(["a", "b"]), "one path or URI"),
        (lambda: {"id": 3}, "a single int"),
        (lambda: ls.read("nowhere"), "no file or folder .*nowhere"),
        (lambda: ls.read("."), "holds no file whose suffix"),
        (lambda: ls.read(__file__, format="parquet"), "test_data.py cannot be read as Parquet"),
        (lambda: ls.read(write("a.pq", id=[0, 1, None])), "'id' of .*a.pq has missing values"),
        (lambda: ls.read(write("a.pq", id=[[1], [None]])), "missing values"),
        (lambda: ls.read(write("a.pq", x=[[[1], [2, 3]]])), "'x' of .*a.pq has a row whose own lists differ"),
        (lambda: ls.read(write("a.pq", x=[[[1]], [[2, 3]]])), r"rows of different sizes, \[1, .\] and \[1, .\]"),
        (lambda: ls.read(write("a.pq", x=[{"lockstep.pickle": b"."}])), "is reserved"),
        (lambda: ls.read("*.parquet"), r"No file matches .*\*.parquet"),
        (lambda: ls.read(write("a.pq", id=[1]), size=3), "size= is not an option for parquet"),
        (lambda: ls.read(write("a.pq", id=[1]), window=0), "window=0 is not valid"),
        (lambda: (write("a.arrow", id=[1]) and np.save("b.npy", [1])) or ls.read("."), "several formats"),
        (lambda: ls.read(write("a.pq", id=[1]), columns=["idd"]), "Did you mean 'id'"),
        (lambda: write("a.pq", id=[1]) and write("b.pq", id=[1.5]) and ls.read("."), "double in .*b.pq, but int64"),
        (lambda: write("a.pq", id=[1], x=[1]) and write("b.pq", id=[1]) and ls.read("."), "'x' is missing in"),
    ],
)
def test_bad_data_is_refused_with_its_cause(make, message):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(make())


def test_data_beyond_the_limit_is_refused_without_being_read(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 100}))
    monkeypatch.setattr(parquet.Parquet, "_batches", lambda *_: pytest.fail("read"))
    with pytest.raises(ls.Refused, match="the limit is half"):
        stored_rows(ls.read(write("a.pq", id=range(100))))
