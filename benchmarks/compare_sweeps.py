"""Runs Lockstep's sweeps and their peers in turn, several times, and prints how many times faster Lockstep is."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from compare import SOURCE, run, write_parquet
from models import MODELS

# The model, the number of trials, and the contestants with their arguments. The first is the one compared with.
JOBS = {
    "plain": (
        "mlp",
        16,
        {
            "Lockstep": "lockstep",
            "Lockstep, pack=16": "lockstep pack=16",
            "Ray Tune's guide, actors reused": "tune",
            "Optuna, hand-tuned loop": "optuna",
        },
    ),
    "packed": (
        "small",
        64,
        {
            "Lockstep, pack=16": "lockstep pack=16",
            "Lockstep": "lockstep",
            "Ray Tune's guide, actors reused": "tune",
            "Optuna, hand-tuned loop": "optuna",
        },
    ),
    "card": ("mlp", 64, {"Lockstep, pack=64": "lockstep pack=64", "Ray Tune, 16 trials to the card": "tune"}),
    "ddp": (
        "mlp",
        16,
        {"Lockstep, workers=2": "lockstep workers=2", "Ray's guide to Tune with Train": "tune_and_train"},
    ),
}


def measure(arguments, model, trials, data, device):
    name, *options = arguments.split()
    with tempfile.TemporaryDirectory() as out:
        _, seconds = run(" ".join(["sweep_jobs.py", name, str(trials), *options]), model, device, data, out)
        return seconds, *json.loads(Path(out, "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["plain", "packed", "ddp"])
    parser.add_argument("--only", nargs="+", default=["lockstep", "tune", "optuna", "tune_and_train"])
    parser.add_argument("--source", type=Path, default=SOURCE)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data:
        write_parquet(options.source, MODELS["mlp"], Path(data))
        for name in options.jobs:
            (model, trials, contestants), device = JOBS[name], "cuda" if name == "card" else "cpu"
            results = {title: [] for title, arguments in contestants.items() if arguments.split()[0] in options.only}
            for number in range(options.rounds):
                for title, rounds in results.items():
                    rounds.append(measure(contestants[title], model, trials, data, device))
                    print(f"round {number + 1}, {title}: {rounds[-1]}", file=sys.stderr)
            print(f"\n| {trials} trials of {model} | whole process | epochs | best accuracy | time over the first's |")
            print("|---" * 5 + "|")
            first = next(iter(results.values()))
            for title, rounds in results.items():
                seconds, epochs, accuracy = map(median, zip(*rounds, strict=True))
                ratios = [theirs[0] / ours[0] for theirs, ours in zip(rounds, first, strict=True)]
                ratio = "" if rounds is first else f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {title} | {seconds:.1f} s | {epochs:g} | {accuracy:.4f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
