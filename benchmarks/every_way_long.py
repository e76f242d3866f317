"""Whether a long run ends as fast and as small as it began."""

import os
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import islice

import numpy as np
import psutil
from compare import HERE
from every_way_job import TRAINERS
from every_way_ways import JOB, as_words, timed

import lockstep as ls

HEADER = [
    "Run",
    "steps/s, first tenth",
    "last tenth",
    "last over first",
    "plain loop",
    "last over loop",
    "peak resident MB, first tenth",
    "last tenth",
    "last over first",
]


def tenths(title, name, fields, steps, dir, peer_fields):
    """A row of the table. The run has a process of its own, whose memory is read from outside."""
    settings = fields | {"train_for": f"{steps}step", "eval_every": f"{steps}step", "dir": dir}
    settings |= {"log_every": f"{min(50, max(1, steps // 100))}step"}
    command, readings = [sys.executable, JOB, name, *as_words(settings)], []
    environment = os.environ | {"LOCKSTEP_CACHE": f"{dir}-cache"}
    process = psutil.Popen(command, cwd=HERE, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            readings.append((time.time(), process.memory_info().rss / 1e6))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"The run of {title} failed.")

    rows = [row for row in ls.Run(dir).history.to_pylist() if (row["split"], row["name"]) == ("train", "loss")]
    at, times = ([row[column] for row in rows] for column in ("step", "time"))
    speeds, peaks = [], []
    for first in (at[0], steps * 0.9):
        begin, end = np.interp([first, first + steps / 10], at, times)
        speeds.append(steps / 10 / (end - begin))
        peaks.append(np.interp(np.linspace(begin, end, 1000), *zip(*readings, strict=True)).max())

    loop, count = TRAINERS[name](**fields | peer_fields).loop(), min(steps // 10, 20_000)
    next(loop)
    peer = count / timed(lambda: deque(islice(loop, count), 0))
    return [
        title,
        *(f"{speed:,.0f}" for speed in speeds),
        f"{speeds[1] / speeds[0]:.2f}",
        f"{peer:,.0f}",
        f"{speeds[1] / peer:.2f}",
        *(f"{peak:,.0f}" for peak in peaks),
        f"{peaks[1] / peaks[0]:.2f}",
    ]
