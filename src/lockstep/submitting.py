"""`lockstep submit`: `ray submit`, with the project's other files and with arguments as they were typed."""

import os
import shlex
import subprocess
import sys


def submit(cluster: str, script: str, *arguments: str) -> None:
    """Does not return."""
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    if status := subprocess.run([*ray, "rsync-up", cluster]).returncode:
        sys.exit(status)
    typed = arguments[arguments[:1] == ("--",) :]
    # The launcher hands them to the head's shell unquoted.
    os.execv(sys.executable, [*ray, "submit", cluster, script, "--", *map(shlex.quote, typed)])
