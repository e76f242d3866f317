"""Streaming, functions and pipelines through real Ray Train workers and Ray Data."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist
from samples import Drawn, calls, count_call, flat, image_bytes, lists, save, toy, toy_files
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, plain_loop, rows

import lockstep as ls

pytestmark = pytest.mark.usefixtures("cluster")


def test_windows_reach_workers_that_hold_every_cpu(capsys):
    run = ls.fit(toy(toy_files(24), micro_batch=3), workers=4)
    assert "Dataset" not in capsys.readouterr().out
    assert_same_run(run, fit_here(toy(toy_files(24), micro_batch=3)), 1e-11)
    assert_close(run.latest.weights(), plain_loop(toy(toy_files(24)), 15))


def test_a_worker_killed_in_mid_window_ends_bit_for_bit():
    class Dies(Everything):
        def step(self, model, batch):
            if self.progress.step == 8 and dist.get_rank() == 1 and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(model, batch)

    runs = [ls.fit(toy(toy_files(24), base), workers=2, save_every="2step") for base in (Dies, Everything)]
    assert Path("died").exists()
    assert_same_run(*runs)


def test_drawn_and_augmented_rows_are_those_of_one_process():
    assert_same_run(ls.fit(Drawn(), workers=3), fit_here(Drawn()), 1e-11)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.rows, self.seconds = rows(50, 0), seconds

    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(self.seconds)
        count_call(f"process-{os.getpid()}")
        return {"x": self.rows["x"][index] + random.random() + np.random.rand(), "y": self.rows["y"][index]}


def test_heavy_functions_spread_over_the_cluster_with_the_same_result():
    def trainer(seconds):
        return toy({"train": Noisy(seconds), "val": Noisy(0)}, micro_batch=6, train_for="4ep")

    run = ls.fit(trainer(0.03), workers=2)
    assert len(list(Path().glob("process-*"))) == 4
    assert_same_run(run, fit_here(trainer(0)), 1e-11)


def test_a_heavy_map_runs_in_the_cluster_s_actors():
    def where(row):
        time.sleep(0.05)
        return {**row, "actor": ray.get_runtime_context().get_actor_id() or ""}

    class Mapped(Toy):
        def build_data(self):
            data = ls.data(rows(50, 0)).map(where)
            self.actors = len(set(lists(data)["actor"]))
            return {"train": data}

        def build_model(self):
            assert self.actors == 5  # One for each CPU, and the driver.
            return super().build_model()

    assert_close(ls.fit(Mapped()).latest.weights(), plain_loop(Toy(), 15))


def test_a_corrupt_image_in_a_window_is_named():
    class Images(Toy):
        def step(self, model, batch):
            return super().step(model, {"x": batch["image"][:, 0, 0].double(), "y": batch["label"]})

    for i in range(30):
        save(f"d/{i % 2}/{i}.png", image_bytes(flat(i)))
    trainer = toy(lambda: ls.read("d", window=12), Images, train_for="1ep")
    assert_close(ls.fit(trainer, workers=2).latest.weights(), fit_here(trainer).latest.weights())
    save("d/1/7.png", b"broken")
    with pytest.raises(ls.Refused, match=r"^\S*d/1/7\.png cannot be decoded"):
        ls.fit(trainer, workers=2)


def pipeline(counter):
    def note(batch):
        count_call(counter)
        return batch

    items = [{name: column[i] for name, column in rows(50, 0).items()} for i in range(50)]
    return ray.data.from_items(items, override_num_blocks=2).map_batches(note, batch_size=None)


def test_a_ray_pipeline_runs_each_epoch_beside_workers_on_every_cpu():
    counter = os.path.abspath("calls")
    run = ls.fit(toy(lambda: {"train": pipeline(counter), "val": rows(11, 1)}), workers=4)
    assert calls() == 2 * 3
    assert_close(run.latest.weights(), plain_loop(Toy(), 15))
    run = ls.fit(toy(lambda: ls.data(pipeline(counter)).cache().split(val=0.2)), workers=2)
    assert (calls(), run.latest.step, run.data["val"]["fingerprint"]) == (2, 12, "unchecked")


def test_the_columns_of_a_ray_pipeline():
    def row(given):
        n = given["id"] + 1
        return {"fixed": np.ones((2, 3), np.float32), "varies": np.ones((n, 2), np.int16), "text": "a" * n}

    batch = ls.batch(toy(ray.data.range(3, override_num_blocks=2).map(row)), 0)
    assert (batch["fixed"].shape, batch["varies"].shape, batch["varies"].dtype) == ((3, 2, 3), (3, 3, 2), torch.int16)
    assert batch["varies_lengths"].tolist() == list(map(len, batch["text"]))
