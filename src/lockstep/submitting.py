"""`lockstep submit`: as `ray submit`, but with all of the project's files, and with arguments as they were typed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from lockstep.cluster import ray_internals
from lockstep.commands import COMMANDS
from lockstep.datasets.errors import Refused, RunFailed


def is_cluster_file(path: str) -> bool:
    return os.path.isfile(path) and bool(re.search(rb"(?m)^provider:", Path(path).read_bytes()))


def submit(cluster: str, file: str, *arguments: str) -> NoReturn:
    """`file` is a script or a job file."""
    if not is_cluster_file(cluster):
        raise Refused(
            f"{cluster} is not a cluster's configuration. Give that first: lockstep submit cluster.yaml run.py"
        )
    if not os.path.isfile(file) or (file := os.path.relpath(file)).startswith("../"):
        raise Refused(
            f"There is no file {file} in this folder, which is the one that is sent. Run this in the project's."
        )
    words = list(arguments[arguments[:1] == ("--",) :])
    if file.lower().endswith((".yaml", ".yml")):
        command = words.pop(0) if words and words[0] in COMMANDS else "train"
        words = ["lockstep", command, file, *words]
    else:
        words = ["python", f"./{file}", *words]
    sent = subprocess.run([*ray_internals.COMMAND, "rsync-up", cluster], capture_output=True, text=True)
    if sent.returncode:
        cause = sent.stderr.strip().rpartition("\n")[2]
        raise RunFailed(f"The project could not be sent: {cause} Is the cluster up? `ray up {cluster}` starts it.")
    on_head(cluster, "python", "-Pm", "lockstep.cluster.host", "start", *words)


def on_head(cluster: str, *words: str) -> NoReturn:
    os.execv(sys.executable, [*ray_internals.COMMAND, "exec", cluster, shlex.join(words)])
