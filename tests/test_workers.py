"""The promises, through real Ray Train workers."""

import gc
import math
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Everything, Toy, assert_board_agrees, assert_close, assert_same_run, fit_here, plain_loop, rows, values

import lockstep as ls
from lockstep.datasets import columns
from lockstep.trainers.inbox import Inbox
from lockstep.trainers.ring import Ring

pytestmark = pytest.mark.usefixtures("cluster")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def once(name):
    """True for the first caller in any process."""
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


class Recording(Toy):
    """Notes which rows each step and each evaluation saw, in files under a relative path."""

    def step(self, model, batch):
        assert dist.get_backend() == "gloo" and ray.train.get_context().get_world_size() == dist.get_world_size()
        with open(f"{'train' if model.training else 'val'}-{self.progress.step}-{rank()}.ids", "a") as file:
            print(*batch["id"].tolist(), file=file)
        return {**super().step(model, batch), "id": batch["id"]}


def seen(split, step):
    return [int(row) for path in sorted(Path().glob(f"{split}-{step}-*.ids")) for row in path.read_text().split()]


@pytest.fixture(scope="class")
def warm(workers):
    """For the tests of one class only, since others need every CPU."""
    with ls.Cluster(workers=workers) as cluster:
        yield cluster


@pytest.mark.parametrize("workers", [1, 2, 3], scope="class")
class TestOnAnyNumberOfWorkers:
    def test_promises_1_2_and_4_with_an_unset_micro_batch(self, warm, workers):
        val_rows = 1 if workers == 3 else 11
        trainer = Recording(val_rows=val_rows, clip=0.5)
        run = warm.fit(trainer)
        for step in range(15):
            assert seen("train", step) == ls.batch(trainer, step)["id"].tolist()
        assert seen("val", 15) == list(range(val_rows))
        assert run.metrics["id"] == (val_rows - 1) / 2
        assert run.fields["micro_batch"] == 12 // workers
        assert_close(run.latest.weights(), plain_loop(trainer, 15))
        alone = fit_here(Toy(val_rows=val_rows, clip=0.5))
        assert run.metrics["loss"] == pytest.approx(alone.metrics["loss"], abs=1e-11)

    def test_promise_2_with_dropout_and_batch_norm(self, warm):
        trainer = Toy(dropout=0.3, norm=True, micro_batch=3)
        run = warm.fit(trainer)
        assert_close(run.latest.weights(), plain_loop(trainer, 15))
        # The history agrees only if every rank evaluates with the statistics that are saved.
        assert_same_run(run, fit_here(trainer), 1e-11)


class Unruly(Everything):
    """A branch that few rows take, a part never used, a frozen part, buffers that shape the forward pass,
    a parameter outside the model, two dtypes, a recomputed layer larger than a bucket, and a one-row last batch."""

    train_rows = 49

    def build_model(self):
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6).double())
        self.rare, self.never = nn.Linear(6, 1).double(), nn.Linear(2, 2)
        self.large = nn.Linear(6, 90_000).double()
        model = super().build_model()
        model[-1].bias.requires_grad_(False)
        return model

    def build_optimizer(self, model):
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))
        parts = nn.ModuleList([model, self.spectral, self.rare, self.never, self.large])
        return torch.optim.AdamW([*parts.parameters(), self.scale], self.lr, weight_decay=0.1)

    def step(self, model, batch):
        x = self.spectral(batch["x"]) * self.scale
        x = x + (checkpoint(self.large, x, use_reentrant=True) if model.training else x).tanh().mean(1, keepdim=True)
        outputs = super().step(model, {**batch, "x": x + self.rare(x) if 7 in batch["id"] else x})
        return {**outputs, "rare": self.rare.weight.sum(), "never": self.never.weight.sum()}


@pytest.fixture(params=["shared memory", "sockets"])
def transport(request, monkeypatch):
    """Workers on different hosts sum round a ring of sockets, and large buckets through gloo."""
    if request.param == "sockets":
        monkeypatch.setattr("lockstep.cluster.workers.Workers._store", lambda self: self._hellos[0].store)


@pytest.mark.parametrize("workers", [2, 3])
def test_promise_2_with_an_unruly_model(workers, transport):
    assert_same_run(ls.fit(Unruly(), workers=workers), fit_here(Unruly()), 1e-9)


def test_promise_3_a_killed_worker_is_replaced_and_the_run_ends_bit_for_bit(transport, capsys):
    class Dies(Unruly):
        def step(self, model, batch):
            if self.progress.step == 8 and rank() == 1 and once("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(model, batch)

    options = {"workers": 3, "log_every": "2step", "save_every": "3step"}
    run = ls.fit(Dies(), **options)
    assert "Restarting from the latest checkpoint (1 of 3): the worker of rank 1 died" in capsys.readouterr().out
    assert_same_run(run, ls.fit(Unruly(), **options))
    assert_board_agrees(run)


def test_a_broken_connection_is_no_error_of_the_user(monkeypatch, capsys):
    class Cut(Toy):
        def step(self, model, batch):
            if self.progress.step == 8 and rank() == 1 and once("cut"):
                for ring in [one for one in gc.get_objects() if type(one) is Ring]:
                    ring._next.shutdown(socket.SHUT_RDWR)
            return super().step(model, batch)

    monkeypatch.setattr("lockstep.cluster.workers.Workers._store", lambda self: self._hellos[0].store)
    assert_close(ls.fit(Cut(), workers=2).latest.weights(), plain_loop(Toy(), 15))
    assert "lost touch with the others" in capsys.readouterr().out


def test_only_failures_with_no_checkpoint_between_them_add_up(capsys):
    class Dies(Toy):
        def step(self, model, batch):
            if self.progress.step == 12 or (self.progress.step == 7 and once("died")):
                time.sleep(1)  # The last checkpoint is on its way.
                os._exit(1)
            return super().step(model, batch)

    with pytest.raises(ls.RunFailed, match="after 2 of max_failures=1"):
        ls.fit(Dies(), max_failures=1)
    assert capsys.readouterr().out.count("(1 of 1)") == 2


def test_workers_that_leave_the_cpus_to_a_pipeline_do_not_take_them_for_room(monkeypatch, capsys):
    class Piped(Toy):
        def build_data(self):
            data = rows(50, 0)
            return {"train": ray.data.from_items([{name: data[name][i] for name in data} for i in range(50)])}

        def after_update(self, model):
            time.sleep(0.2)

    monkeypatch.setattr("lockstep.cluster.lookout._STEADY_SECONDS", 0)
    assert ls.fit(Piped(monitor=None), workers=(1, 6)).status == "finished"
    assert "to change workers" not in capsys.readouterr().out


@pytest.mark.parametrize("workers", [2], scope="class")
class TestOnTwoWorkers:
    def test_one_rank_with_one_token_and_the_other_with_99(self, warm):
        class Tokens(ls.Trainer):
            train_for = "1step"
            batch_size = 2

            def build_data(self):
                data = {"target": np.array([[5.0] * 99, [1.0] * 99]), "mask": np.arange(99) < np.array([[1], [99]])}
                return {"train": data, "val": data}

            def build_model(self):
                return nn.ParameterDict({"w": nn.Parameter(torch.ones((), dtype=torch.float64))})

            def build_optimizer(self, model):
                return torch.optim.SGD(model.parameters(), 1.0)

            def step(self, model, batch):
                return {"loss": ls.Mean.of(model["w"] * batch["target"], mask=batch["mask"])}

        run = warm.fit(Tokens())
        assert values(run, "train", "loss") == [(1, pytest.approx(1.04))]
        assert run.latest.weights()["w"].item() == pytest.approx(1 - 1.04)

    def test_nan_on_one_rank_skips_the_step_on_all(self, warm):
        class OneRank(Toy):
            def step(self, model, batch):
                outputs = super().step(model, batch)
                return {"loss": outputs["loss"] + (math.nan if self.progress.step == 2 and rank() == 1 else 0)}

        run = warm.fit(OneRank(norm=True, micro_batch=6))
        assert values(run, "train", "skipped") == [(15, 1)]
        assert_close(run.latest.weights(), plain_loop(Toy(norm=True, micro_batch=6), 15, skip={2}))

    def test_the_default_dtype_and_prints_follow_the_trainer(self, warm, capsys):
        class Double(Toy):
            def build_model(self):
                print("built on", rank())
                return nn.Linear(6, 3)

            def step(self, model, batch):
                return {"loss": F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")}

        torch.set_default_dtype(torch.float64)
        try:
            assert_close(warm.fit(Double()).latest.weights(), plain_loop(Double(), 15))
        finally:
            torch.set_default_dtype(torch.float32)
        assert "built on 0" in (output := capsys.readouterr().out) and "built on 1" not in output
        assert "(rank 1) built on 1" in next(Path("runs").glob("*/logs/ray-001.log")).read_text()


def test_resuming_on_fewer_and_on_more_workers(capsys):
    trainer = Everything
    ls.fit(trainer(micro_batch=None, train_for="7step"), workers=3, dir="r")
    run = ls.fit(trainer(micro_batch=None), workers=2, dir="r")
    assert (run.fields["micro_batch"], run.latest.step) == (4, 15)
    assert_close(run.latest.weights(), fit_here(trainer()).latest.weights())

    fit_here(Toy(train_for="7step"), dir="s")
    run = ls.fit(Toy(), workers=(2, 6), dir="s", save_every="0.001s")
    output = capsys.readouterr().out
    assert "micro_batch is cut from 12 to 2" in output and "4 CPU workers" in output
    assert_close(run.latest.weights(), plain_loop(Toy(), 15))


def test_parquet_reaches_workers_that_hold_every_cpu(monkeypatch):
    class Files(Toy):
        def build_data(self):
            self.from_the_driver = os.getpid()
            return {"train": ls.read("train"), "val": rows(11, 1), "again": ls.read("train")}

        def step(self, model, batch):
            if "text" in batch:
                assert batch["text"] == [str(row) for row in batch["id"].tolist()]
                assert torch.equal(batch["odd"], batch["id"] % 2 == 1)
            return {**super().step(model, batch), "driver": self.from_the_driver}

    monkeypatch.setattr(columns, "BLOCK_BYTES", 500)
    data = rows(50, 0)
    table = pa.table({**data, "x": list(data["x"]), "text": list(map(str, range(50))), "odd": data["id"] % 2 == 1})
    os.mkdir("train")
    for start, stop in [(0, 1), (1, 1), (1, 50)]:
        pq.write_table(table[start:stop], f"train/{start}-{stop}.parquet", row_group_size=7)
    run = ls.fit(Files(), workers=4)
    assert_close(run.latest.weights(), plain_loop(Toy(), 15))
    assert run.metrics["driver"] == os.getpid()

    pq.write_table(table.set_column(1, "y", pa.array([None] * 50, pa.int64())), "train/2.parquet")
    with pytest.raises(ls.Refused, match=r"^Column 'y' of .*2\.parquet has missing values"):
        ls.fit(Files(), workers=2)


def test_tensors_that_ray_data_wrote_keep_their_shape():
    from scripts import Script, write

    ray.data.from_numpy(np.zeros((4, 2, 3), np.float32)).write_parquet(os.path.abspath("tensors"))
    source = """
        import lockstep as ls
        class Reads(ls.Trainer):
            def build_data(self):
                return {"train": ls.read("tensors")}
        print(list(ls.batch(Reads(), 0)["data"].shape))
        import ray.data
        print(list(ls.batch(Reads(), 0)["data"].shape))
    """
    assert Script(write("reads.py", source)).finish() == "[4, 2, 3]\n" * 2


def test_an_error_in_user_code_is_raised_as_itself_and_not_retried():
    class Raises(Toy):
        def step(self, model, batch):
            if self.progress.step == 0:  # So that the error overtakes the checkpoint of step 5.
                Inbox.deliver = lambda _, snapshot: time.sleep(1.5) or snapshot
            if self.progress.step == 7 and rank() == 1:
                assert once("raised")
                raise KeyError("from my step")
            return super().step(model, batch)

    with pytest.raises(KeyError, match="from my step") as caught:
        ls.fit(Raises(), workers=2, dir="r")
    assert "On rank 1" in str(caught.value.__cause__) and 'raise KeyError("from' in str(caught.value.__cause__)
    assert (ls.Run("r").status, ls.Run("r").latest.step) == ("failed", 5)


def test_an_error_in_one_rank_s_evaluation_loses_no_training():
    class Raises(Toy):
        def eval_step(self, model, batch):
            return {"loss": 1 / (1 - rank() * bool(self.progress.step))}

    with pytest.raises(ZeroDivisionError):
        ls.fit(Raises(), workers=2, dir="r")
    assert (ls.Run("r").latest.step, ls.Run("r").metrics) == (5, {})
    assert_same_run(ls.fit(Toy(), workers=2, dir="r"), fit_here(Toy()), 1e-11)


def misbehaving(act):
    class Misbehaves(Toy):
        def step(self, model, batch):
            if self.progress.step == 7 and rank() == 1:
                act()
            return super().step(model, batch)

    return Misbehaves()


def sleep_for_ever():
    time.sleep(1000)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: os._exit(1), "the worker of rank 1 died"),
        (sleep_for_ever, r"(?s): rank 1 hung.*in sleep_for_ever"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "rank 1 hung and stopped answering"),
    ],
    ids=["dies", "hangs", "freezes"],
)
def test_promise_6_a_rank_that_dies_or_hangs_is_named(act, message):
    with pytest.raises(ls.RunFailed, match=message):
        ls.fit(misbehaving(act), workers=2, max_failures=0, hang_after="3s", dir="r")
    assert ls.fit(Toy(), workers=4, dir="r").status == "finished"  # Every CPU is free again.


def test_a_slow_evaluation_is_not_a_hang():
    class Slow(Toy):
        def eval_step(self, model, batch):
            time.sleep(0.4 * rank())
            return super().step(model, batch)

    trainer = Slow(train_for="1step", val_rows=200)
    assert ls.fit(trainer, workers=2, max_failures=0, hang_after="3s").status == "finished"


def test_promise_6_a_request_that_cannot_be_met():
    with pytest.raises(ls.Refused, match="workers=5 cannot be met: the cluster has 4 CPUs"):
        ls.fit(Toy(), workers=5)
    with pytest.raises(ls.Refused, match="needs 2 GPUs, and the cluster has 0"):
        ls.fit(Toy(), workers=2, device="cuda")

    taken = ray.util.placement_group([{"CPU": 3}])
    ray.get(taken.ready())
    time.sleep(0.5)
    try:
        with pytest.raises(ls.RunFailed, match="other jobs leave room for 1 of 2"):
            ls.fit(Toy(), workers=2, hang_after="2s")
    finally:
        ray.util.remove_placement_group(taken)


def test_a_trainer_that_cannot_be_pickled():
    trainer = Toy()
    trainer.guard = threading.Lock()
    with pytest.raises(ls.Refused, match=r"cannot be sent to the workers: cannot pickle '_thread\.lock'"):
        ls.fit(trainer, workers=2)


def test_a_failed_write_fails_a_run_on_workers():
    fit_here(Toy(train_for="1ep"), dir="r")
    Path("r/checkpoints/step-000010").write_text("in the way")
    with pytest.raises(ls.RunFailed, match=r"Cannot write .*step-000010"):
        ls.fit(Toy(train_for="100000ep"), workers=2, dir="r")
    assert ls.Run("r").latest.step == 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_workers_of_a_node_share_one_copy_of_the_data():
    import psutil

    class Large(Toy):
        def build_data(self):
            return {"train": ls.read("large.parquet"), "val": rows(11, 1)}

        def eval_step(self, model, batch):
            maps = psutil.Process().memory_maps()
            shared = sum(m.rss for m in maps if "plasma" in m.path)
            return {"loss": 0, "shared": shared, "own": sum(m.private_dirty for m in maps if "plasma" not in m.path)}

    data = rows(4000, 0)
    padding = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4000, 25_000), np.float32))
    pq.write_table(pa.table({"x": list(data["x"]), "y": data["y"], "large": padding}), "large.parquet", 500)
    metrics = ls.fit(Large(train_for="4ep", batch_size=64, micro_batch=4, eval_every="4ep"), workers=2).metrics
    assert metrics["shared"] > 0.9 * 400e6
    assert metrics["own"] < 0.5 * 400e6
