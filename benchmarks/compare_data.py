"""Rows a second from Lockstep's data layer and from its peers, in turn, and the limits of streaming."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
import scaling
from compare import HERE, write_parquet
from models import MLP
from PIL import Image

JPEGS = 3000
CORES = len(os.sched_getaffinity(0))
LOADERS = [f"torch {workers}" for workers in sorted({0, max(2, CORES // 2), CORES, min(2 * CORES, CORES + 4)})]

# For each kind: Lockstep's way, and each peer with the settings of which its best counts.
KINDS = {
    "arrays": ("lockstep -", {"DataLoader": LOADERS, "Ray Data": ["ray -"]}),
    "parquet": ("lockstep window", {"Ray Data": ["ray -"], "Lockstep, resident": ["lockstep -"]}),
    "jpeg": ("lockstep -", {"DataLoader": LOADERS, "Lockstep, streaming": ["lockstep window"]}),
    "dataset": ("lockstep -", {"DataLoader": LOADERS}),
    "noisy": ("lockstep -", {"DataLoader": LOADERS}),
}


def write_data(source, folder, kinds):
    write_parquet(source, MLP, folder)
    table = pq.read_table(folder / "train")
    np.save(folder / "x.npy", table["x"].combine_chunks().to_numpy_ndarray())
    np.save(folder / "y.npy", table["y"].to_numpy())
    if "jpeg" in kinds:
        write_jpegs(folder / "jpeg")


def write_jpegs(folder):
    """Crops of 500 by 375 pixels, ImageNet's usual size, of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.RandomState(0)
    for number in range(JPEGS):
        top, left = random.randint(52), random.randint(140)
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        crop = Image.fromarray(photos[number % 2][top : top + 375, left : left + 500])
        crop.save(folder / str(number % 10) / f"{number}.jpg", quality=90)


def measure(folder, kind, way, model):
    """The seconds of the first epoch, and of a later one."""
    loader, setting = way.split()
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "loaders.py", folder, kind, loader, model, setting]
        environment = os.environ | {"LOCKSTEP_CACHE": cache}
        done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{kind} by {way} failed:\n{done.stderr[-4000:]}")
    first, *later = json.loads(re.search(r"^seconds (.*)", done.stdout, re.MULTILINE)[1])
    print(f"{kind}, {model}, {way}: {first:.3f} s, then {median(later):.3f} s", file=sys.stderr)
    return first, median(later)


def compare(folder, kind, model, rounds, without):
    ours, peers = KINDS[kind]
    peers = {name: ways for name, ways in peers.items() if name not in without}
    ways = [ours, *(way for own in peers.values() for way in own)]
    results = [{way: measure(folder, kind, way, model) for way in ways} for _ in range(rounds)]
    rows = JPEGS if kind == "jpeg" else 60_000
    for name, own in peers.items():
        cells = [kind, "yes" if model == "model" else "no", name]
        for epoch in (1, 0):
            best = min(own, key=lambda way: median(result[way][epoch] for result in results))
            ratios = [result[best][epoch] / result[ours][epoch] for result in results]
            if epoch:
                cells[2] += f", {best.split()[1]} workers" * (len(own) > 1)
                cells += [f"{rows / median(result[way][1] for result in results):,.0f}" for way in (ours, best)]
            cells.append(f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*KINDS, *scaling.CHECKS], default=[*KINDS, *scaling.CHECKS])
    parser.add_argument("--models", nargs="+", choices=["none", "model"], default=["none", "model"])
    parser.add_argument("--without", nargs="+", default=[], help="peers to leave out, by name")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    if not options.source.is_dir():
        sys.exit(f"There is no {options.source}. Install Debian's dataset-fashion-mnist, or give --source.")

    with tempfile.TemporaryDirectory() as folder:
        write_data(options.source, Path(folder), options.only)
        if kinds := [kind for kind in options.only if kind in KINDS]:
            print("| Data | Model | Peer | Lockstep, rows/s | Peer, rows/s | Later epochs | First epoch |")
            print("|---" * 7 + "|")
        for kind in kinds:
            for model in options.models:
                compare(folder, kind, model, options.rounds, options.without)
        for name in options.only:
            if name in scaling.CHECKS:
                os.environ["LOCKSTEP_CACHE"] = f"{folder}/cache-{name}"
                scaling.CHECKS[name](Path(folder))


if __name__ == "__main__":
    main()
