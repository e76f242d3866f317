"""Two hosts that Ray's launcher has started from cluster.yaml: the speed of an epoch, the time to recover, and kills.

It needs root, for the namespaces of tests/hosts.py.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

import compare
from models import MODELS

import lockstep as ls

sys.path.append(str(compare.HERE.parent / "tests"))
import hosts
from kills import next_step, run_with_kills

KINDS = {"worker": 45, "driver": 35, "worker host": 12, "head host": 8}


def spread(values, unit=" s"):
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def epochs(lab, options):
    """The job of compare.py, with a worker on each host."""
    for name in ("job.py", "models.py", "with_lockstep.py", "with_torch.py"):
        shutil.copy(compare.HERE / name, lab.shared)
    for model in options.models:
        (data := lab.shared / f"data-{model}").mkdir()
        compare.write_parquet(compare.SOURCE, MODELS[model], data)

        def measure(commands, model=model):
            shutil.rmtree(out := lab.shared / "out", ignore_errors=True)
            out.mkdir()
            settings = f"cd {hosts.SHARED}; export BENCHMARK_DATA=$PWD/data-{model} BENCHMARK_OUT=$PWD/out "
            settings += f"BENCHMARK_MODEL={model} BENCHMARK_DEVICE=cpu OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=eth0"
            for started in [host.start(f"{settings}; {command}") for host, command in commands]:
                started.finish(seconds=900)
            times = [json.loads(line)["time"] for line in (out / "epochs.jsonl").read_text().splitlines()]
            return median(b - a for a, b in pairwise(times))

        torchrun = f"torchrun --nnodes=2 --nproc-per-node=1 --master-addr={lab.head.address} --node-rank"
        # Ray's workers do not get the variables that job.py reads.
        variables = "import os, ray; ray.init('auto', runtime_env={'env_vars': "
        variables += "{k: v for k, v in os.environ.items() if 'BENCHMARK' in k}}); "
        script = "import runpy; runpy.run_path('with_lockstep.py', run_name='__main__')"
        rounds = [
            (
                measure([(lab.head, f'python -c "{variables}{script}" 2')]),
                measure([(host, f"{torchrun}={i} with_torch.py") for i, host in enumerate((lab.head, lab.worker))]),
            )
            for _ in range(options.rounds)
        ]
        ours, theirs = zip(*rounds, strict=True)
        ratios = [b / a for a, b in rounds]
        print(f"{model}: Lockstep {spread(ours)}, torchrun {spread(theirs)}, ratio {spread(ratios, 'x')}", flush=True)


def recovery(lab, options):
    """From the fault to the next step, in a run with workers=1..3."""
    lab.pace(0.05)
    job = lab.submit("job.py", "workers=1..3 train_for=1000000step save_every=20step dir=runs/recovery")
    next_step(lab, job, 3)
    seconds = {"a worker is killed": [], "a host loses power": [], "the host boots again": []}
    for _ in range(options.rounds):
        for what, times in seconds.items():
            time.sleep(3)
            sign, began = lab.sign(1), time.time()
            if what == "a worker is killed":
                getattr(lab, sign["host"]).run(f"kill -9 {sign['pid']}")
            else:
                (lab.worker.power_off if what == "a host loses power" else lab.worker.boot)()
            times.append(next_step(lab, job, 2 if what == "a host loses power" else 3)["time"] - began)
    lab.on_head("lockstep stop runs/recovery")
    for what, times in seconds.items():
        print(f"{what}: {spread(times)}", flush=True)


def kills(lab, options):
    """Runs that save 20 MB at every other step, by turns on the head's own disk and in a shared folder."""
    chance, counts = random.Random(options.seed), Counter()
    settings = "workers=2 ballast=5000000 train_for=1200step"
    lab.pace(0)
    lab.submit("job.py", f"{settings} dir=runs/undisturbed").finish()
    expected = ls.Run(lab.head.home / "runs/undisturbed")
    for number in range(options.kills // 10):
        dir, seen_as = [("runs", lab.head.home / "runs"), (hosts.SHARED, lab.shared)][number % 2]
        arguments, folder = f"{settings} dir={dir}/run-{number}", seen_as / f"run-{number}"
        kinds = (chance.choices(list(KINDS), list(KINDS.values()))[0] for _ in range(10))
        counts += run_with_kills(lab, arguments, folder, kinds, chance)
        run, columns = ls.Run(folder), ["step", "split", "name"]
        is_same = all(run.latest.read(f) == expected.latest.read(f) for f in ("model.safetensors", "state.safetensors"))
        is_same &= run.history.select(columns).equals(expected.history.select(columns))
        is_same &= run.metrics == expected.metrics
        counts["runs equal bit for bit" if is_same else "RUNS THAT DIFFER"] += 1
        print(dict(counts), flush=True)


def main():
    parts = {part.__name__: part for part in (epochs, recovery, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["mlp", "cnn"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if reason := hosts.why_not():
        sys.exit(f"This {reason}.")
    with tempfile.TemporaryDirectory() as folder, hosts.Lab(Path(folder)) as lab:
        lab.run("ray up -y cluster.yaml")
        for name in options.only:
            parts[name](lab, options)


if __name__ == "__main__":
    main()
