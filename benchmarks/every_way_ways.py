"""The ways in. Each carries out a `Case`, and has a floor: what it costs to come in that way and do nothing."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from compare import HERE
from every_way_job import TRAINERS
from on_hosts import hosts

import lockstep as ls
from lockstep import controlling
from lockstep.trainers.trainer import trainer_fields

JOB = "every_way_job.py"


class Case(NamedTuple):
    """One feature on one input. In `settings`, {data} is the folder of inputs and {out} the way's own folder."""

    feature: str
    input: str
    command: str
    trainer: str | None
    """None for a command of `lockstep` that needs no Trainer."""
    settings: Mapping[str, object]
    peer: str = ""
    by_peer: Callable[[], object] | None = None
    imports: str = "torch"
    """What the peer would import in a process of its own."""


def timed(function):
    with redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        function()
        return time.perf_counter() - began


def execute(*words):
    done = subprocess.run(words, cwd=HERE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{shlex.join(map(str, words))} failed:\n{done.stdout[-4000:]}")


def as_words(settings):
    return [f"{n}={','.join(map(str, v)) if isinstance(v, list) else v}" for n, v in settings.items()]


class Way:
    def __init__(self, data):
        """`data` is the folder of inputs, as this way's machine names it."""
        self._data = data
        self.floor = cache(self._floor)

    def seconds(self, case):
        places = {"data": self._data, "out": f"{self._data}/out-{type(self).__name__}"}
        settings = {name: v.format(**places) if isinstance(v, str) else v for name, v in case.settings.items()}
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, LOCKSTEP_CACHE=empty):
            return timed(lambda: self._do(case.command, case.trainer, settings))


class Python(Way):
    """Calls in a process that has made its imports."""

    title = "Python"

    def _floor(self, imports):
        return "", 0.0

    def _do(self, command, name, settings):
        if not name:
            tools = {"show": controlling.show, "report": ls.report}
            return tools[command](*settings.values())
        space = {key: settings.pop(key) for key, value in list(settings.items()) if isinstance(value, list)}
        fields = {key: settings.pop(key) for key in settings.keys() & trainer_fields(TRAINERS[name]).keys()}
        trainer, options = TRAINERS[name](**fields), {"device": "cpu"}
        if command == "train":
            return ls.fit(trainer, **settings, **options)
        if command == "sweep":
            return ls.sweep(trainer, space, **settings, **options)
        if command == "export":
            return ls.export(trainer, settings["dir"], settings["out"])
        return getattr(ls, command)(trainer, settings.pop("dir"), **settings, **options)


class CommandLine(Way):
    """A new process each time."""

    title = "command line"

    def _floor(self, imports):
        code = f"import {imports}"
        return f'`python -c "{code}"`', min(timed(lambda: execute(sys.executable, "-c", code)) for _ in range(3))

    def _do(self, command, name, settings):
        if command == "run.py --help":
            return execute(sys.executable, HERE.parent / "run.py", "--help")
        program = [sys.executable, JOB, name] if name else [Path(sys.executable).with_name("lockstep")]
        return execute(*program, command, *as_words(settings))


class Submit(Way):
    """From an operator's machine, on two workers. The commands of `lockstep` go through `ray exec`."""

    title = "`ray submit`"

    def __init__(self, lab):
        super().__init__(hosts.SHARED)
        self._lab = lab

    def _floor(self, imports):
        (self._lab.project / "floor.py").write_text(f"import {imports}\n")
        seconds = min(timed(lambda: self._lab.submit("floor.py").finish()) for _ in range(2))
        return f"`ray submit` of `import {imports}`", seconds

    def _do(self, command, name, settings):
        if command == "run.py --help":
            return self._lab.submit("run.py", "--help").finish()
        if not name:
            return self._lab.on_head(shlex.join(["lockstep", command, *as_words(settings)]))
        workers = ["workers=2"] * (command not in ("export", "sweep"))
        return self._lab.submit(JOB, shlex.join([name, command, *as_words(settings), *workers])).finish()


@contextmanager
def two_hosts(lab):
    """With Ray started on them from cluster.yaml."""
    for file in (HERE / JOB, HERE / "trainer_jobs.py", HERE.parent / "run.py"):
        shutil.copy(file, lab.project)
    if paths := os.environ.get("PYTHONPATH"):  # They must time the same Lockstep as the other ways.
        for host in (lab.head, lab.worker):
            with (host.home / ".bashrc").open("a") as file:
                print(f"export PYTHONPATH={shlex.quote(paths)}", file=file)
    with lab:
        lab.run("ray up -y cluster.yaml")
        yield Submit(lab)
