"""`.map`, `.filter`, `.augment` and `.collate`, and the cache."""

import functools
import os
import random
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from samples import calls, count_call, epoch, lists, save, stored_rows, toy, toy_files, toy_table, trainer_of
from scripts import Script, write
from toys import Everything, Toy, assert_same_run, fit_here, rows, stopping_at

import lockstep as ls
from lockstep.datasets import cache as caching
from lockstep.datasets import identity, parcels, spool

NUMBERS = {"id": np.arange(10), "x": np.arange(20, dtype=np.float32).reshape(10, 2)}


def test_map_gives_tensors_and_takes_whatever_comes_back():
    def function(row):
        row["x"] += 1
        n = int(row["id"])
        boxes = {"boxes": torch.ones(n % 2, 4), "name": "box"}
        return {**row, "half": n / 2 if n else 0, "text": str(n) if n > 4 else None, "ones": [1] * n, "target": boxes}

    for where in ("disk", "memory"):
        batch = stored_rows(ls.data(NUMBERS).map(function, cache=where))
        assert torch.equal(batch["x"], torch.arange(20.0).view(10, 2) + 1) and NUMBERS["x"][0, 0] == 0
        assert (batch["half"].tolist()[:2], batch["text"][4:6]) == ([0, 0.5], [None, "5"])
        assert (batch["ones"].dtype, batch["ones"].sum(1).tolist()) == (torch.int64, list(range(10)))
        assert [target["boxes"].shape for target in batch["target"][:2]] == [(0, 4), (1, 4)]


def test_map_may_return_words_gaps_and_a_buffer_of_its_own():
    buffer = np.zeros(1)

    def function(row):
        buffer[0] = row["id"]
        return {"words": ["a"] * (row["id"] % 3), "maybe": {"a": 1} if row["id"] % 2 else None, "buffer": buffer}

    for count in (3, 3000):
        data = ls.data({"id": np.arange(count)}).map(function)
        made = lists(data)
        assert (made["words"][:3], made["maybe"][:2]) == ([[], ["a"], ["a", "a"]], [None, {"a": 1}])
        assert made["buffer"] == [[i] for i in range(count)]
    assert len(set(map(len, ls.batch(toy(data.group_by_length("words"), batch_size=8), 0)["words"]))) <= 2


def test_map_over_batches_may_change_the_number_of_rows():
    twice = ls.data(NUMBERS).map(lambda batch: {"id": batch["id"][batch["id"] > 3].repeat_interleave(2)}, batch=3)
    assert lists(twice)["id"] == sorted([*range(4, 10)] * 2)


def test_the_cache_is_used_until_the_files_or_a_captured_value_change():
    settings = {"scale": 2}

    def total():
        data = ls.read("a.csv").map(lambda row: count_call() or {"x": row["x"] * settings["scale"]})
        return sum(lists(data)["x"]), calls()

    save("a.csv", "x\n1\n2\n" + "\n" * 2**20)
    time.sleep(0.1)
    assert [total(), total()] == [(6, 2), (6, 0)]
    settings["scale"] = 3
    assert total() == (9, 2)
    before = os.stat("a.csv")
    save("a.csv", "x\n1\n4\n" + "\n" * 2**20)
    os.utime("a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [total(), total()] == [(15, 2), (15, 0)]


SCRIPT = """
    import lockstep as ls
    import settings

    WORDS = {{"a", "b", "c"}}

    def helper(x):
        return x + {constant}

    class Trainer(ls.Trainer):
        scale: int = {scale}
        lr = {lr}

        def change(self, row):
            from local import OFFSET
            print("called")
            return {{"x": helper(row["x"]) * self.scale + settings.Settings().shift() + OFFSET + len(WORDS)}}

        def build_data(self):
            return {{"train": ls.data({{"x": [1]}}).map(self.change)}}

    print(ls.batch(Trainer(), 0)["x"].item())
"""


def test_the_cache_follows_code_and_values_from_one_process_to_the_next(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(constant=0, scale=1, lr=0.1, shift=0, offset=0):
        write("settings.py", f"class Settings:\n    def shift(self):\n        return {shift}\n")
        write("local.py", f"OFFSET = {offset}\n")
        return Script(write("main.py", SCRIPT.format(constant=constant, scale=scale, lr=lr))).finish().split()

    assert [run(), run(lr=0.2)] == [["called", "4"], ["4"]]
    assert [run(constant=1), run(scale=3), run(shift=3), run(offset=4)] == [["called", n] for n in "5678"]


def variants(value):
    class Holder:
        @staticmethod
        def static():
            return value

        @property
        def prop(self):
            return value

        def __call__(self, row):
            return self.prop

    class Looping:
        size: int = value
        kind = 0

        def each(self, row):  # One instruction stores the item and loads self.
            return self.kind, [self.size for _ in row]

    holder, tensor, array = Holder(), torch.full((3,), value), np.full(3, value)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    cached = functools.lru_cache(lambda: value)
    table = {"key": value}
    return [
        lambda row, default=value: default,
        functools.partial(max, value),
        functools.update_wrapper(functools.partial(save, value), save),
        eval("lambda row: eval('K')", {"K": value}),
        holder,
        holder.__call__,
        lambda row: Holder.static(),
        lambda row: holder.prop,
        lambda row: [tensor for _ in row],
        lambda row: array.sum(),
        lambda row: table.get("key"),
        lambda row: model(row),
        lambda row: cached(),
        Looping().each,
        torch.no_grad()(lambda row: value),
    ]


def test_a_digest_changes_with_whatever_a_function_can_reach():
    one, again, other = ([identity.digest(f) for f in variants(value)] for value in (1, 1, 2))
    assert None not in one and one == again
    assert [i for i, digest in enumerate(one) if digest == other[i]] == []


def test_a_function_that_cannot_be_compared_runs_each_time_and_leaves_nothing(cache):
    guard = threading.Lock()
    for _ in range(2):
        data = ls.data(NUMBERS).map(lambda row: count_call() or (guard and row))
        assert (len(data), calls()) == (10, 10)
    del data
    assert not list(cache.glob("rows-*"))


def test_a_damaged_or_unfinished_cache_entry_is_not_used(cache):
    def function(row):
        return row if Path("works").exists() else 1 / 0

    with pytest.raises(ZeroDivisionError):
        ls.data(NUMBERS).map(function)
    assert not list(cache.glob("rows-*"))
    Path("works").touch()
    ls.data(NUMBERS).map(function)
    next(cache.glob("rows-*/*.arrow")).write_bytes(b"cut")
    assert lists(ls.data(NUMBERS).map(function))["id"] == list(range(10))


def test_old_entries_are_pruned_unless_they_are_in_use(cache):
    held = ls.data(NUMBERS).cache()
    ls.data({"id": [1]}).cache()
    mine = save(cache / "mine", "not Lockstep's")
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    ls.data({"id": [2]}).cache()
    assert len(list(cache.glob("rows-*"))) == 2 and mine.exists()
    assert lists(held)["id"] == list(range(10))


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv(caching.VARIABLE, save("file", ""))
    with pytest.raises(ls.Refused, match=r"Cannot write to the cache in .*file.*LOCKSTEP_CACHE"):
        ls.data(NUMBERS).cache()
    assert len(stored_rows(toy_files()["train"])["id"]) == 50


def test_a_resume_accepts_a_rewritten_function_only_if_its_rows_are_the_same(monkeypatch):
    def trainer(function, length):
        return toy(lambda: ls.data(rows(50, 0)).map(function), train_for=length)

    fit_here(trainer(lambda row: {**row, "x": row["x"] * 2}, "1ep"), dir="r")
    monkeypatch.setattr(spool.columns, "BLOCK_BYTES", 100)
    assert fit_here(trainer(lambda row: {**row, "x": row["x"] + row["x"]}, "2ep"), dir="r").latest.step == 10
    with pytest.raises(ls.Refused, match="'train' data: 50 rows"):
        fit_here(trainer(lambda row: {**row, "x": row["x"] * 3}, "3ep"), dir="r")


def test_filter_and_select():
    pq.write_table(toy_table(), "a.parquet", row_group_size=7)
    assert lists(ls.read("a.parquet").filter(lambda row: row["id"] % 9 == 0).select("id")) == {"id": [*range(0, 50, 9)]}


DRAWS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "gauss": lambda: np.random.randn(),
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "unseeded": lambda: np.random.default_rng().random(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_augmentation_is_fixed_by_seed_epoch_and_row(draw):
    def augment(row):
        row["x"] += 1
        return {**row, "noise": DRAWS[draw]() if row["id"] > 1 else float(row["id"])}

    def noise(number, batch_size=10, seed=0):
        trainer = toy(ls.data(NUMBERS).augment(augment), batch_size=batch_size, seed=seed)
        steps = 10 // batch_size
        batches = [ls.batch(trainer, number * steps + step) for step in range(steps)]
        assert all(torch.equal(batch["x"][:, 0], batch["id"] * 2.0 + 1) for batch in batches)
        return [
            n for _, n in sorted(p for b in batches for p in zip(b["id"].tolist(), b["noise"].tolist(), strict=True))
        ][2:]

    assert noise(0) == noise(0, batch_size=2)
    assert len({*noise(0), *noise(1), *noise(0, seed=1)}) == 24


def test_only_training_rows_are_augmented_and_each_draw_of_one_differently():
    data = ls.data(NUMBERS).augment(lambda row: {**row, "id": random.random()})
    assert lists({"train": data, "val": data}, "val")["id"] == list(range(10))
    assert len(epoch(data.sample(rows=40))["id"].unique()) == 40


def jitter(seconds):
    def augment(row):
        time.sleep(seconds)
        count_call(f"process-{os.getpid()}")
        return {**row, "x": row["x"] + random.random() + np.random.rand() + torch.rand(6)}

    return augment


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_heavy_functions_move_to_other_processes_with_the_same_result():
    def trainer(seconds, base):
        return toy(lambda: toy_files(24) | {"train": toy_files(24)["train"].augment(jitter(seconds))}, base)

    expected = fit_here(trainer(0, Everything))
    with pytest.raises(KeyboardInterrupt):
        fit_here(trainer(0.03, stopping_at(Everything, 6)), dir="r")
    assert_same_run(fit_here(trainer(0.03, Everything), dir="r"), expected)
    processes = [int(path.name.partition("-")[2]) for path in Path().glob("process-*")]
    assert len(processes) > 2 and [pid for pid in processes if Path(f"/proc/{pid}").exists()] == [os.getpid()]

    mapped = ls.data(rows(50, 0)).map(lambda row: time.sleep(0.005) or {"id": row["id"], "process": os.getpid()})
    assert lists(mapped)["id"] == list(range(50)) and len(set(lists(mapped)["process"])) > 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_an_error_in_another_process_is_raised_as_itself_and_a_crash_is_named():
    def slow(act):
        return lambda row: time.sleep(0.01) or (act() if row["id"] == 9 else row)

    with pytest.raises(KeyError, match="mine"):
        ls.data(NUMBERS).map(slow(lambda: {}["mine"]))
    here = os.getpid()
    only_here = ls.data({"id": np.arange(60)}).map(slow(lambda: {"id": 9 // (os.getpid() == here)}))
    assert lists(only_here)["id"] == list(range(60))
    with pytest.raises(ls.RunFailed, match="SIGKILL"):
        ls.data(NUMBERS).map(slow(lambda: os.kill(os.getpid(), 9)))


def test_large_rows_are_made_a_few_steps_ahead_at_most():
    data = ls.data({"id": np.arange(500)}).augment(lambda row: count_call() or torch.zeros(2**20))
    with closing(ls.batches(toy(data, batch_size=2))) as batches:
        assert [next(batches).shape for _ in range(10)] == [(2, 2**20)] * 10
    assert calls() <= 2 * (10 + 1 + 2 * len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("tensor", [torch.ones(3, 4)[:1, 1], torch.ones(0, 4), torch.ones((), dtype=torch.bfloat16)])
def test_any_tensor_survives_the_way_to_another_process(tensor):
    for buffers in (None, []):
        pickled = parcels.dumps(tensor, buffers)
        torch.testing.assert_close(parcels.loads(pickled, [b.raw() for b in buffers or ()]), tensor)


def test_a_tensor_received_into_torch_s_memory_keeps_that_storage():
    """Pinned memory is only kept from reuse, during a copy to the card, through its own storage."""
    pickled = parcels.dumps(torch.arange(6.0).view(2, 3), buffers := [])
    room = torch.frombuffer(bytearray(buffers[0].raw()), dtype=torch.uint8).clone()
    received = parcels.loads(pickled, [room.numpy()])
    assert received.untyped_storage() is room.untyped_storage() and received.sum(1).tolist() == [3, 12]


def test_a_collate_function_gets_rows_and_its_result_is_the_batch():
    data = ls.data({"id": [0, 1], "t": [[1], [2, 3]]}).collate(lambda rows: (torch.cat([r["t"] for r in rows]), 7))
    tokens, seven = stored_rows(data)
    assert (tokens.tolist(), seven) == ([1, 2, 3], 7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.map(lambda row: None), "returned a NoneType"),
        (lambda data: data.augment(lambda row: None), "returned None"),
        (lambda data: data.filter(lambda row: None), "returned None"),
        (lambda data: data.filter(lambda row: False), "has no rows"),
        (lambda data: data.map(lambda row: {f"c{row['id']}": 1}), "Some rows have the columns"),
        (lambda data: data.map(lambda row: {"a": 1 if row["id"] else None}), "'a' is missing in some rows"),
        (lambda data: data.map(lambda row: {"a": 1 if row["id"] else "x"}), "'a' is string in some rows"),
        (lambda data: data.augment(dict).map(dict), r"Call \.map first"),
        (lambda data: data.augment(lambda row: {"t": torch.ones(row["id"])}), r"\.pad\('t'\)"),
        (lambda data: data.augment(dict).standardize("x"), r"Call \.standardize first"),
        (lambda data: data.augment(dict).filter(bool), r"Call \.filter first"),
        (lambda data: data.collate(list).augment(dict), r"Call \.augment first"),
        (lambda data: data.augment(dict).pad(xx=9), "Did you mean 'x'"),
        (lambda data: data.pad(x=9).map(lambda row: {"u": row["x"]}), "'x' is dropped here"),
        (lambda data: data.map("x"), "takes a function"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(make(ls.data(NUMBERS)))


def test_a_function_of_data_cannot_read_the_progress():
    class Curriculum(Toy):
        def build_data(self):
            return {"train": ls.data(rows(50, 0)).augment(lambda row: {**row, "epoch": self.progress.epoch})}

    with pytest.raises(ls.Refused, match=r"cannot read self\.progress"):
        fit_here(Curriculum())


@pytest.mark.parametrize("kind", ["tensor", "array", "dict"])
def test_a_function_may_fill_one_buffer_for_every_row(kind):
    tensor, array, whole = torch.zeros(1), np.zeros(1), {}

    def refill(row):
        tensor[0] = array[0] = whole["x"] = float(row["id"])
        return {"tensor": {"x": tensor}, "array": {"x": array}, "dict": whole}[kind]

    batch = ls.batch(trainer_of(ls.data({"id": np.arange(8)}).augment(refill), batch_size=8), 0)
    assert sorted(batch["x"].flatten().tolist()) == list(range(8))
