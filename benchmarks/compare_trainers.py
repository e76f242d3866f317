"""Times a step of each kind of Trainer beside a hand-written loop that does the same work."""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stdout
from itertools import islice
from statistics import median

import numpy as np
from trainer_jobs import JOBS

import lockstep as ls

STEPS, LAP = 500, 100


def with_lockstep(job):
    """Seconds a step, from the times in the history. The first lap warms up."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        rows = ls.fit(job.trainer(), dir=folder, device="cpu", log_every=f"{LAP}step").history.to_pylist()
    return np.diff([row["time"] for row in rows if row["name"] == "loss"]).mean() / LAP


def by_hand(job):
    steps = job.loop()
    list(islice(steps, LAP))
    began = time.perf_counter()
    list(islice(steps, STEPS - LAP))
    return (time.perf_counter() - began) / (STEPS - LAP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    print("| Trainer | Lockstep | by hand | Lockstep's time over the loop's |\n|---|---|---|---|")
    for name in options.only:
        job = JOBS[name](train_for=f"{STEPS}step", eval_every=f"{STEPS}step")
        rounds = [(with_lockstep(job), by_hand(job)) for _ in range(options.rounds)]
        ratios = [ours / theirs for ours, theirs in rounds]
        times = " | ".join(f"{1000 * median(own):.2f} ms" for own in zip(*rounds, strict=True))
        print(f"| {name} | {times} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True)


if __name__ == "__main__":
    main()
