"""`lockstep check` with no job: tries a cluster's nodes, its storage, and the link between its workers."""

import os
import statistics
import time
import uuid
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lockstep.cluster import session
from lockstep.cluster.address import cluster_address
from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers import inbox
from lockstep.trainers.display import Display, format_path
from lockstep.trainers.options import Options
from lockstep.trainers.storage import Folder
from lockstep.trainers.tasks import Rank
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.writer import Writer

if TYPE_CHECKING:
    from lockstep.cluster.nodes import Versions

_MIB = 1 << 20
_LARGE_MIB, _STORAGE_MIB = 64, 16


def check_cluster(**given: Any) -> None:
    """Takes the options of `ls.fit`. By default there is a worker on each GPU, or else on each node."""
    options = Options(**given)
    if not (address := cluster_address()):
        raise Refused(
            "No Ray cluster runs here. Name the configuration of one, or a job file: lockstep check cluster.yaml"
        )
    with session.joined(address, lambda line: None):
        from lockstep.cluster.nodes import Versions

        gpus, hosts = _list_nodes(versions := Versions())
        if "workers" not in given:
            options.workers = (1, int(gpus) if gpus and options.device != "cpu" else hosts)
        place = Folder.at(options.dir or "runs")
        scratch = place / f".check-{uuid.uuid4().hex}"
        try:
            _try_storage(scratch, place)
            with (
                inbox.opened(scratch) as opened,
                Launcher(options, versions) as launcher,
                closing(Writer(Display(0))) as writer,
            ):
                assert opened
                _report(launcher.run("Checking", Trainer(), {}, lambda: _Probe(opened), writer))
        finally:
            scratch.delete_all()
    print("All is well.", flush=True)


def _list_nodes(versions: Versions) -> tuple[float, int]:
    """Gives the numbers of GPUs and of nodes with CPUs."""
    from lockstep.cluster import autoscaler, nodes

    known = nodes.listed()
    alive = sorted((node for node in known if node.is_alive), key=lambda node: (not node.is_head, node.address))
    versions.await_all(alive)
    print(f"{'node':<23} CPUs  GPUs  {'Python':<9} {'torch':<9} Lockstep")
    faults = []
    for node in alive:
        has = versions.of(node)
        software = f"{has['Python']:<9} {has['torch']:<9} {has['Lockstep']}" if has else "no answer"
        role = " (head)" * node.is_head + " (leaving)" * node.is_leaving
        print(f"{node.address + role:<23} {node.cpus:>4g}  {node.gpus:>4g}  {software}", flush=True)
        faults.append(versions.fault(node) if has else f"The node {node.address} runs no task.")
    for host in autoscaler.absent_hosts(autoscaler.configuration(known), known):
        faults.append(f"The host {host} has not joined; `ray monitor` shows why.")
    if any(faults):
        raise RunFailed(" ".join(filter(None, faults)))
    return sum(node.gpus for node in alive), sum(node.cpus > 0 for node in alive)


def _try_storage(scratch: Folder, place: Folder) -> None:
    data, began = os.urandom(_STORAGE_MIB * _MIB), time.perf_counter()
    scratch.write("probe", data)
    seconds = time.perf_counter() - began
    if scratch.read("probe") != data:
        raise RunFailed(f"{place} gave back other bytes than were written.")
    print(f"Storage: {format_path(str(place))} takes {len(data) / seconds / 1e6:,.0f} MB/s.", flush=True)


@dataclass(frozen=True)
class _Found:
    host: str
    device: str
    sees_storage: bool
    seconds: tuple[float, float]
    """To sum one number, and `_LARGE_MIB`."""


@dataclass(frozen=True)
class _Probe:
    """A `Task`."""

    inbox: inbox.Inbox

    def run(self, rank: Rank) -> list[_Found]:
        import ray

        group = rank.group

        def time_sum(numbers: int, times: int) -> float:
            seconds = []
            for _ in range(times + 1):
                ones = torch.ones(numbers, device=group.device)
                group.any(False)
                began = time.perf_counter()
                total = group.start_sum(ones).wait()[-1].item()
                seconds.append(time.perf_counter() - began)
                if not (ones == group.size).all():
                    raise RunFailed(f"A sum of ones over {group.size} workers came to {total:g} on rank {group.rank}.")
            return statistics.median(seconds[1:])

        device = torch.cuda.get_device_name(group.device) if group.device.type == "cuda" else "CPU"
        seconds = time_sum(1, 20), time_sum(_LARGE_MIB * _MIB // 4, 3)
        return group.gather(_Found(ray.util.get_node_ip_address(), device, self.inbox.is_open, seconds))


def _report(ranks: list[_Found]) -> None:
    for host in dict.fromkeys(found.host for found in ranks):
        own = [found for found in ranks if found.host == host]
        storage = "writes checkpoints itself" if own[0].sees_storage else "sends checkpoints to this machine"
        print(f"{host}: {len(own)} on {' and '.join(sorted({found.device for found in own}))}; {storage}.")
    small, large = (max(found.seconds[i] for found in ranks) for i in (0, 1))
    if len(ranks) > 1:
        print(
            f"All-reduce: one number in {small * 1e3:.2f} ms, {_LARGE_MIB} MiB in {large * 1e3:,.0f} ms "
            f"({_LARGE_MIB * _MIB / large / 1e9:.2f} GB/s)."
        )
