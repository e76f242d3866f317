"""Machines made of Linux namespaces, on a network with no way out.

Each has its own address, processes, home, /tmp and /dev/shm. They share the installed software, and the folder SHARED.
The operator's is where a user sits; the others run sshd, and offer Ray two CPUs each.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).absolute().parent.parent
HOME, SHARED = "/run/home", "/run/shared"
_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
_TWO_CPUS = """RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 0}'"""
_BOOT = """
set -e
hostname {name}
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/sshd /run/lab {home} {shared}
mount --bind {lab}/etc /run/lab
mount --bind {lab}/shared {shared}
mount --bind {disk}/home {home}
mount --bind /run/lab/passwd /etc/passwd
mount --bind /run/lab/hosts /etc/hosts
for kept in {kept}; do mkdir -p {disk}$kept; mount --bind $kept {disk}$kept; done
mount --rbind {disk}/tmp /tmp
ip link set lo up
echo booted
{service} &
wait
"""


def why_not():
    """Why this machine cannot make hosts, if it cannot."""
    tools = ("ip", "nsenter", "rsync", "setpriv", "ssh", "sshd", "unshare")
    if missing := [tool for tool in tools if not shutil.which(tool, path=_PATH)]:
        return f"needs {', '.join(missing)}"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        return "needs root, to make namespaces"
    return None


def wait_until(condition, seconds=120, context=str):
    """Gives the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s. {context()}"
        time.sleep(0.05)
    return value


class Command:
    def __init__(self, process, output):
        self.process, self._output = process, output

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def finish(self, status=0, seconds=240):
        """With `status=None`, any but 0."""
        try:
            ended = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"No end after {seconds} s:\n{self.output}") from None
        assert ended != 0 if status is None else ended == status, self.output
        return self.output

    def wait_for(self, condition, seconds=150):
        def is_met():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(is_met, seconds, lambda: self.output)

    def hang_up(self):
        """Kill all that it started on its own machine, SSH clients too."""
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Machine:
    def __init__(self, lab, name, number):
        self.name, self.address, self._lab = name, f"10.77.0.{number}", lab
        self._mac, self._disk = f"02:77:00:00:00:{number:02x}", lab.folder / name
        self.home = self._disk / "home"
        self.home.mkdir(parents=True)
        (self._disk / "tmp").mkdir()
        (self.home / ".bashrc").write_text(f"export PATH={shlex.quote(_PATH)} {_TWO_CPUS}\n")
        self._process = None

    def boot(self):
        lab, is_operator = self._lab, self.name == "operator"
        script = _BOOT.format(
            name=self.name,
            home=HOME,
            shared=SHARED,
            lab=shlex.quote(str(lab.folder)),
            disk=shlex.quote(str(self._disk)),
            kept=shlex.join(p for p in (str(ROOT), sys.prefix, sys.base_prefix) if p.startswith("/tmp/")),
            service="sleep infinity" if is_operator else "/usr/sbin/sshd -D -f /run/lab/sshd_config",
        )
        alone = "setpriv --pdeathsig KILL unshare --net --pid --mount-proc --uts --ipc --kill-child sh -c"
        self._process = subprocess.Popen(
            [*alone.split(), script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={"PATH": _PATH}
        )
        with self._process.stdout as output:
            said = output.readline()
        assert said == b"booted\n", said
        [self._init] = psutil.Process(self._process.pid).children()
        if is_operator:
            self._ip(f"link add eth0 address {self._mac} type bridge")
        else:
            peer = f"peer name eth0 address {self._mac} netns {self._init.pid}"
            lab.operator._ip(f"link add to-{self.name} up master eth0 type veth {peer}")
        self._ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def cut_off(self):
        """Pull the cable."""
        self._lab.operator._ip(f"link set to-{self.name} nomaster")

    def reconnect(self):
        self._lab.operator._ip(f"link set to-{self.name} master eth0")

    def power_off(self):
        """The others hear nothing of it."""
        if self._process:
            if self is not self._lab.operator:
                self._lab.operator._ip(f"link delete to-{self.name}")
            self._init.send_signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def start(self, command):
        """A shell command, in the home."""
        output = self._lab.folder / f"output-{time.monotonic_ns()}.txt"
        environment = {"PATH": _PATH, "HOME": HOME, "USER": "root", "LANG": "C.UTF-8", "TERM": "dumb"}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true"}
        with output.open("w") as file:
            process = subprocess.Popen(
                ["nsenter", "-t", str(self._init.pid), "-m", "-u", "-i", "-n", "-p", "bash", "-c", f"cd; {command}"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        return Command(process, output)

    def run(self, command, status=0):
        return self.start(command).finish(status)

    def _ip(self, *commands):
        batch = ["nsenter", "-t", str(self._init.pid), "-n", "ip", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True, env={"PATH": _PATH})


class Lab:
    """An operator, a head and a worker. `project` is the operator's, with tests/hosted and the root's cluster.yaml."""

    def __init__(self, folder):
        self.folder, self.shared, etc = folder, folder / "shared", folder / "etc"
        self.shared.mkdir()
        etc.mkdir()
        self._machines = [Machine(self, name, i) for i, name in enumerate(("operator", "head", "worker"), 1)]
        self.operator, self.head, self.worker = self._machines
        for key in (etc / "host_key", self.operator.home / "key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(self.operator.home / "key.pub", etc)
        settings = ["HostKey /run/lab/host_key", "AuthorizedKeysFile /run/lab/key.pub", "StrictModes no", "UsePAM no"]
        settings += ["PasswordAuthentication no", "PidFile none", "SetEnv AWS_EC2_METADATA_DISABLED=true"]
        (etc / "sshd_config").write_text("\n".join(settings) + "\n")
        others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (etc / "passwd").write_text("\n".join([f"root:x:0:0::{HOME}:/bin/bash", *others, ""]))
        # As on Debian, where a host's own name is of no use to the others.
        (etc / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 operator head worker\n")

        self.project = self.operator.home / "work"

        shutil.copytree(ROOT / "tests/hosted", self.project, dirs_exist_ok=True)
        text = (ROOT / "cluster.yaml").read_text()
        blanks = {"HEAD_ADDRESS": self.head.address, "WORKER_ADDRESS": self.worker.address}
        for blank, value in (blanks | {"USER": "root", "PATH_TO_KEY": "~/key"}).items():
            assert text.count(blank) == 1
            text = text.replace(blank, value)
        (self.project / "cluster.yaml").write_text(text)

    def __enter__(self):
        for machine in self._machines:
            machine.boot()
        return self

    def __exit__(self, *_):
        for machine in reversed(self._machines):
            machine.power_off()

    def start(self, command):
        """As the user would type it, in the project."""
        return self.operator.start(f"cd work; {command}")

    def run(self, command, status=0):
        return self.start(command).finish(status)

    def submit(self, script, arguments=""):
        return self.start(f"ray submit cluster.yaml {script} -- {arguments}")

    def sign(self, rank=0):
        """Where that rank of tests/hosted/job.py last took a step."""
        file = self.shared / f"signs/rank-{rank}"
        return json.loads(file.read_text()) if file.exists() else {"step": -1, "time": 0, "workers": 0}

    def pace(self, seconds):
        """The pause after each step of that job."""
        (self.shared / "signs").mkdir(exist_ok=True)
        (self.shared / "signs/pause").write_text(str(seconds))

    def on_head(self, command, status=0):
        return self.run(f"ray exec cluster.yaml {shlex.quote(command)}", status)
