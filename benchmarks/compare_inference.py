"""Times ls.evaluate and ls.predict beside Lightning's validate and predict, and measures prediction's memory."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from compare import HERE, write_parquet
from models import MLP


def launch(data, *arguments):
    """The seconds of the call itself and of its whole process, and the process's peak memory in MB."""
    environment = os.environ | {"BENCHMARK_DATA": str(data), "BENCHMARK_OUT": str(data), "BENCHMARK_DEVICE": "cpu"}
    environment |= {"BENCHMARK_MODEL": "mlp", "LOCKSTEP_CACHE": str(data / "cache")}
    for leftover in ("predictions", "cache"):
        shutil.rmtree(data / leftover, ignore_errors=True)
    with (data / "output").open("w") as output:
        began = time.perf_counter()
        command = [sys.executable, HERE / "inferring.py", *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((data / "output").read_text()[-4000:])
    return float((data / "seconds").read_text()), time.perf_counter() - began, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_parquet(options.source, MLP, data := Path(folder))
        for library in ("lockstep", "lightning"):
            launch(data, library, "train", "val", 128)
        print("| Job | rows | batch | Lockstep | Lightning | the call | the whole process |\n" + "|---" * 7 + "|")
        for job in ("evaluate", "predict"):
            for split, rows, batch in (("val", 10_000, 128), ("train", 60_000, 128), ("train", 60_000, 1000)):
                rounds = [
                    [launch(data, library, job, split, batch) for library in ("lockstep", "lightning")]
                    for _ in range(options.rounds)
                ]
                cells = [job, f"{rows:,}", str(batch), *(f"{median(r[i][0] for r in rounds):.2f} s" for i in (0, 1))]
                for column in (0, 1):
                    ratios = [theirs[column] / ours[column] for ours, theirs in rounds]
                    cells.append(f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")
                print(f"| {' | '.join(cells)} |", flush=True)

        print("\n| Rows predicted | seconds | peak memory |\n|---|---|---|")
        for copies in (30, 100, 300):
            (data / f"copies-{copies}").mkdir()
            for number in range(copies):
                os.link(data / "val/00000.parquet", data / f"copies-{copies}/{number:04d}.parquet")
            seconds, _, memory = launch(data, "lockstep", "predict", f"copies-{copies}", 128)
            print(f"| {copies * 10_000:,} | {seconds:.1f} | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
