"""What an autoscaler may yet add to a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from lockstep.cluster import nodes, ray_internals
from lockstep.cluster.nodes import Node

_UNKNOWN = float(1 << 20)


@dataclass(frozen=True)
class Prospect:
    """The most that the cluster can have."""

    cpus: float
    gpus: float
    awaited: str = ""
    """For a message: what would bring the rest."""


def configuration(known: Sequence[Node]) -> dict[str, Any] | None:
    """That of the cluster's autoscaler. Ray does not publish it, so it is read from the file on the head."""
    head = next((node.id for node in known if node.is_head and node.is_alive), nodes.own_id())
    read = ray_internals.autoscaler_configuration
    found: Any = read() if head == nodes.own_id() else ray.get(nodes.call_on(head, read))
    return dict(found) if found else None


def absent_hosts(config: dict[str, Any] | None, known: Sequence[Node]) -> list[str]:
    """Of those that the configuration lists."""
    listed = config["provider"].get("worker_ips", []) if config else []
    there = [node.address for node in known if node.is_alive]
    return [host for host in listed if host not in there] if len(there) <= len(listed) else []  # Some may be names.


def prospect(config: dict[str, Any] | None, known: Sequence[Node], wants_gpus: bool) -> Prospect:
    """`wants_gpus` says that machines of an unknown make may be taken to have some."""
    alive = [node for node in known if node.is_alive]
    cpus, gpus = sum(node.cpus for node in alive), sum(node.gpus for node in alive)
    unknown_gpus = _UNKNOWN if wants_gpus or gpus else 0
    if not config:
        return Prospect(cpus, gpus)
    if "worker_ips" in config["provider"]:
        if not (absent := absent_hosts(config, known)):
            return Prospect(cpus, gpus)
        return Prospect(_UNKNOWN, unknown_gpus, f"{', '.join(absent)} join{'s' * (len(absent) == 1)}")
    if not (kinds := config.get("available_node_types")):
        return Prospect(_UNKNOWN, unknown_gpus, "the autoscaler adds nodes")

    def most(resource: str, unstated: float) -> float:
        sizes = {name: kind.get("resources", {}).get(resource, unstated) for name, kind in kinds.items()}
        total, places = sizes[config["head_node_type"]], config["max_workers"]
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            count = min(places, kinds[name].get("max_workers", places))
            total, places = total + count * sizes[name], places - count
        return float(total)

    return Prospect(max(cpus, most("CPU", _UNKNOWN)), max(gpus, most("GPU", 0)), "the autoscaler adds nodes")
