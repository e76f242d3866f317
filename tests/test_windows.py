"""Data that is larger than its window, in one process."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import toy, toy_files
from scripts import Script, write
from toys import Everything, assert_close, assert_same_run, fit_here, plain_loop, rows, stopping_at

import lockstep as ls
from lockstep.datasets import feed, splits


def test_streaming_trains_as_the_same_window_in_memory_does():
    run = fit_here(toy(toy_files(24)))
    assert_same_run(run, fit_here(toy({"train": ls.data(rows(50, 0), window=24), "val": rows(11, 1)})))
    assert_close(run.latest.weights(), plain_loop(toy(toy_files(24)), 15))


@pytest.mark.parametrize("step", [3, 4, 7])
def test_a_resume_reads_from_the_current_window_on_and_ends_bit_for_bit(step, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        fit_here(toy(toy_files(24), stopping_at(Everything, step - 1)), dir="r")
    expected, read = fit_here(toy(toy_files(24), Everything)), []
    original = feed.Here.read

    def noting(self, split, rows, epoch):
        read.extend([len(rows)] * (split.name == "train"))
        return original(self, split, rows, epoch)

    monkeypatch.setattr(feed.Here, "read", noting)
    done = ls.Run("r").latest.step
    assert_same_run(fit_here(toy(toy_files(24), Everything), dir="r"), expected)
    trained = 150 - done // 5 * 50 - done % 5 * 12
    assert max(read) <= 24 and trained <= sum(read) <= trained + 12


def test_the_default_window_follows_from_the_row_and_is_kept_by_a_resume(monkeypatch):
    monkeypatch.setattr(splits, "WINDOW_BYTES", 30 * (64 + 32))
    assert fit_here(toy(toy_files(), train_for="1ep"), dir="r").data["train"]["window"] == 30
    monkeypatch.setattr(splits, "WINDOW_BYTES", 2 << 30)
    assert_close(fit_here(toy(toy_files()), dir="r").latest.weights(), plain_loop(toy(toy_files(30)), 15))


def test_another_window_is_refused():
    fit_here(toy(toy_files(24), train_for="1ep"), dir="r")
    with pytest.raises(ls.Refused, match="the window of the 'train' data: 24 -> all rows"):
        fit_here(toy(toy_files(50)), dir="r")


def test_coarse_files_are_rewritten_once_and_fine_ones_never(cache):
    table = pa.table({"id": np.arange(100_000)})
    for name, size, entries in [("fine.parquet", 20, 0), ("coarse.parquet", 10_000, 1), ("coarse.parquet", 10_000, 1)]:
        pq.write_table(table, name, row_group_size=size)
        batch = ls.batch(toy(ls.read(name, window=50_000)), 3)
        assert batch["id"].tolist() == ls.batch(toy(ls.data(table, window=50_000)), 3)["id"].tolist()
        assert len(list(cache.glob("rows-*"))) == entries


def test_data_that_would_fill_the_disk_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 90, 10))
    with pytest.raises(ls.Refused, match=r"Cannot write to the cache.*are free"):
        fit_here(toy(toy_files(24)))


def test_memory_follows_the_window_and_not_the_data():
    source = """
        import resource, sys
        import torch
        import lockstep as ls

        class Large(ls.Trainer):
            train_for = "1ep"
            def build_data(self):
                return {"train": ls.read(sys.argv[1], window=1000)}
            def build_model(self):
                return torch.nn.Linear(1, 1)
            def step(self, model, batch):
                return {"loss": model(batch["x"][:, :1])}

        ls.fit(Large(), device="cpu")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    """
    x = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((10_000, 2000), np.float32))
    Path("d").mkdir()
    pq.write_table(pa.table({"x": x}), "d/0.parquet")
    for copy in range(1, 10):
        shutil.copy("d/0.parquet", f"d/{copy}.parquet")
    small, large = (int(Script(write("large.py", source), path).finish().split()[-1]) for path in ("d/0.parquet", "d"))
    assert large - small < 0.1 * 720e6
