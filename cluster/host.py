"""What cluster.yaml runs on its machines, as `python -m lockstep.cluster.host prepare|save|wait`.

`ray submit` copies a script alone into the head's home, and runs it there. After `prepare`, the script runs in the
project's folder instead, as it would on the user's own machine.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import NoReturn

import psutil

from lockstep.cluster import ray_internals
from lockstep.cluster.address import started_here
from lockstep.cluster.processes import is_alive
from lockstep.trainers import synced

HOME = Path.home()
PROJECT, OWN = HOME / "project", HOME / ".lockstep"
_BASHRC = "[ ! -f ~/.lockstep/shell.sh ] || . ~/.lockstep/shell.sh"
_SHELL = """\
# For the commands of Ray's launcher, and the shells that they start.
case ${{BASH_EXECUTION_STRING-}} in "source ~/.bashrc; export OMP_NUM_THREADS="*)
  export {variable}=~/project RAY_ADDRESS=auto
  cd ~/project
esac
[ -z "${{{variable}-}}" ] || export PATH=~/.lockstep/bin:{programs}:$PATH
"""
_PYTHON = """\
#!/bin/sh
case $1 in "$HOME"/*/*) ;; "$HOME"/*.py) exec {python} -P -m lockstep.cluster.host run "$@" ;; esac
exec {python} "$@"
"""
_SECONDS_TO_ANSWER, _SECONDS_TO_SAVE, _SECONDS_TO_INSTALL = 45.0, 300.0, 1800.0


def prepare() -> None:
    """Give the launcher's commands this Python, the project's folder, and the cluster."""
    programs = shlex.quote(os.path.dirname(sys.executable))
    (OWN / "bin").mkdir(parents=True, exist_ok=True)
    (OWN / "shell.sh").write_text(_SHELL.format(variable=synced.VARIABLE, programs=programs))
    (OWN / "bin" / "python").write_text(_PYTHON.format(python=shlex.quote(sys.executable)))
    (OWN / "bin" / "python").chmod(0o755)
    with (HOME / ".bashrc").open("ab+") as bashrc:
        bashrc.seek(0)
        if _BASHRC.encode() not in bashrc.read():
            bashrc.write(f"\n{_BASHRC}\n".encode())
    synced.link_runs(PROJECT)  # At each start the launcher reads every file of the project, but follows no link.


def save() -> None:
    """Have the jobs that run here save and end, before Ray is stopped under them."""
    if address := started_here():
        drivers = []
        for host, pid, began in ray_internals.drivers(address):
            with suppress(psutil.Error):
                if host == address.rpartition(":")[0] and (driver := psutil.Process(pid)).create_time() < began + 1:
                    print(f"Ray is about to restart, so this is told to save and end: {shlex.join(driver.cmdline())}")
                    driver.terminate()
                    drivers.append(driver)
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while time.monotonic() < deadline and any(map(is_alive, drivers)):
            time.sleep(0.2)


def wait() -> None:
    """Hold `ray up` back until the hosts that the configuration lists have joined, or cannot."""
    address, hosts = started_here(), _configuration()["provider"]["worker_ips"]
    assert address
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _SECONDS_TO_INSTALL:
        joined, stages = ray_internals.joining_nodes(address)
        if len(joined) > len(hosts):
            return print(f"All {len(joined)} hosts have joined.")
        if waited > _SECONDS_TO_ANSWER and not {"syncing-files", "setting-up"} & stages:
            break
        time.sleep(0.5)
    print(
        f"Not joined: {', '.join(host for host in hosts if host not in joined)}. The head keeps trying; `ray monitor` "
        f"shows how it goes. A host needs SSH from the head, and this Ray and Python ({sys.version.split()[0]})."
    )


def run(script: str, *arguments: str) -> NoReturn:
    """Run a script that `ray submit` has sent, in the place of the project's copy of it."""
    name, source = os.path.basename(script), Path(script).read_bytes()
    copies = [Path(folder, name) for folder, _, files in os.walk(PROJECT) if name in files]
    likeness = {
        copy: SequenceMatcher(None, copy.read_bytes().splitlines(), source.splitlines()).ratio() for copy in copies
    }
    alike = [copy for copy in copies if likeness[copy] == max(likeness.values()) >= 0.5]
    if len(alike) > 1:
        names = " or ".join(str(copy.relative_to(PROJECT)) for copy in alike)
        sys.exit(f"error: `ray submit` does not say whether this is {names}. Use `lockstep submit` in its place.")
    place = alike[0] if alike else PROJECT / name
    place.write_bytes(source)
    print(f"Sent {place.relative_to(PROJECT)} alone. `lockstep submit` also sends edits to other files.", flush=True)
    start(sys.executable, str(place), *arguments)


def start(program: str, *arguments: str) -> NoReturn:
    """Become a job's driver."""
    synced.restore_links(PROJECT)
    if not started_here():
        print("Ray is not running on the head, so it is started again.", flush=True)
        config = _configuration()
        with_token = os.environ | {"RAY_AUTH_MODE": config.get("auth_mode", "token")}
        for command in config["head_start_ray_commands"]:
            # In a session of its own, or it would end with this terminal.
            subprocess.run(["bash", "-c", command], check=True, env=with_token, start_new_session=True)
    # The launcher sets these for its own sake.
    environment = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "PYTHONWARNINGS")}
    os.execvpe(program, [program, *arguments], environment)


def _configuration() -> dict:
    return dict(json.loads((HOME / "ray_bootstrap_config.yaml").read_bytes()))


if __name__ == "__main__":
    steps: dict = {step.__name__: step for step in (prepare, save, wait, run, start)}
    steps[sys.argv[1]](*sys.argv[2:])
