"""Runs scripts as a user would, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

TESTS = Path(__file__).absolute().parent
ROOT = TESTS.parent


class Script:
    """Marks all that it starts, so that a test can see what is left."""

    def __init__(self, path, *arguments, python=sys.executable, prefix=(), env=None):
        self._mark = uuid.uuid4().hex
        paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**os.environ, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "TEST_MARK": self._mark}
        self._output = Path(f"output-{self._mark}.txt").absolute()
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*prefix, python, str(path), *arguments],
                # Ray's process titles would overwrite the environment that `left_behind` reads.
                env=environment | {"SPT_NOENV": "1"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    def finish(self, status=0):
        try:
            assert self.process.wait(200) == status, self.output
        finally:
            self.process.kill()
        return self.output

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def left_behind(self, seconds=0):
        """The live processes of this script's session, once `seconds` have been allowed for them to end."""
        deadline = time.monotonic() + seconds
        while (alive := list(filter(self._is_ours, psutil.process_iter()))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive

    def _is_ours(self, process):
        try:
            ours = os.getsid(process.pid) == self.process.pid or process.environ().get("TEST_MARK") == self._mark
            return ours and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error, OSError:
            return False


def write(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(source))
    return path
