"""What Lockstep's own machinery costs: a job on warm workers, a large checkpoint, and messages as workers grow."""

import argparse
import contextlib
import gc
import io
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

import lockstep as ls
from lockstep.cluster import mailbox, session
from lockstep.trainers.group import Group


class Timed(ls.Trainer):
    """After each step rank 0 notes the time, its CPU time, and its collective calls so far."""

    numbers: int = 0
    pause: float = 0.0
    train_for = "20step"
    eval_every = "100000step"
    batch_size = 64
    monitor = None

    def build_data(self):
        return {"train": {"x": torch.rand(6400, 784), "y": torch.randint(10, (6400,))}}

    def build_model(self):
        model = torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
        model.ballast = torch.nn.Parameter(torch.rand(self.numbers), requires_grad=False)
        return model

    def step(self, model, batch):
        return {"loss": F.cross_entropy(model(batch["x"]), batch["y"])}

    def after_update(self, model):
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            with open("steps", "a") as file:
                print(time.time(), time.thread_time(), sum(g.meetings for g in getattr(self, "groups", ())), file=file)
        time.sleep(self.pause)


def steps_of(fit, trainer, **options):
    """What `Timed` noted."""
    Path("steps").write_text("")
    with contextlib.redirect_stdout(io.StringIO()):
        fit(trainer, **options)
    return [tuple(map(float, line.split())) for line in Path("steps").read_text().splitlines()]


def spread(values):
    return f"{median(values):.3f} s ({min(values):.3f} to {max(values):.3f})"


def warm():
    """From the call to the end of the first step."""
    with ls.Cluster(workers=2, device="cpu") as cluster:
        first, second, *later = [-time.time() + steps_of(cluster.fit, Timed(seed=seed))[0][0] for seed in range(8)]
    print(f"first job {first:.2f} s, second {second:.3f} s, later ones {spread(later)}")


def saving():
    """All the time that steps lose from one save to the next, and so also to the writing behind them."""
    state, every = {"ballast": torch.rand(250_000_000)}, 200
    copies, saves = [], []
    for _ in range(5):
        began = time.perf_counter()
        copy = state["ballast"].clone()
        copies.append(time.perf_counter() - began)
        del copy
        began = time.perf_counter()
        with open("state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        saves.append(time.perf_counter() - began)
        os.remove("state.pt")
    print(f"one copy {spread(copies)}, torch.save with fsync {spread(saves)}")
    for workers in (1, 2):
        trainer = Timed(numbers=len(state["ballast"]), pause=0.02, train_for=f"{6 * every}step")
        times = [
            at for at, *_ in steps_of(ls.fit, trainer, workers=workers, device="cpu", save_every=f"{every}step", keep=1)
        ]
        gaps = [b - a for a, b in pairwise(times)]
        usual = sum(gaps[every - 51 : every - 1]) / 50
        at_save = [gaps[step - 1] - usual for step in range(every, 6 * every, every)]
        in_all = [sum(gaps[step - 1 : step - 1 + every]) - every * usual for step in range(every, 6 * every, every)]
        for what, (first, *later) in (("the step that saves", at_save), ("all steps", in_all)):
            print(f"workers={workers}, {what}: the first save {first:.3f} s, later ones {spread(later)}", flush=True)


def messages():
    """In 400 steps of 50 ms with 4 checkpoints. All that passes between workers and the driver passes the mailbox."""
    notes = os.path.abspath("calls")

    class Counting(mailbox.Mailbox):
        async def post(self, letters):
            self.note()
            return await super().post(letters)

        async def orders(self, rank):
            self.note()
            return await super().orders(rank)

        def note(self):
            with open(notes, "a") as file:
                print(time.time(), file=file)

    class Counted(Timed):
        def build_model(self):
            gc.unfreeze()
            self.groups = [one for one in gc.get_objects() if type(one) is Group]
            return super().build_model()

    mailbox.Mailbox = Counting
    print(
        "| workers | calls from workers | a second | CPU of the driver | collectives a step | CPU of rank 0 |\n"
        + "|---" * 6
        + "|"
    )
    with session.embedded(8, 0, lambda line: None):
        for workers in (2, 4, 8):
            trainer = Counted(pause=0.05, train_for="420step", batch_size=16 * workers)
            with ls.Cluster(workers=workers, device="cpu") as cluster:
                steps_of(cluster.fit, Timed())
                before = time.process_time()
                steps = steps_of(cluster.fit, trainer, save_every="100step")
                driver = time.process_time() - before
            (began, cpu_before, met_before), (ended, cpu_after, met_after) = steps[9], steps[409]
            calls = sum(began < float(at) < ended for at in Path(notes).read_text().split())
            rate, each = calls / (ended - began), (cpu_after - cpu_before) / 400 * 1e3
            met = (met_after - met_before) / 400
            print(f"| {workers} | {calls} | {rate:.1f} | {driver:.2f} s | {met:.2f} | {each:.2f} ms |", flush=True)


def main():
    parts = {part.__name__: part for part in (warm, saving, messages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        for name in options.only:
            parts[name]()


if __name__ == "__main__":
    main()
