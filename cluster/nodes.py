"""The machines of a cluster, and whether each has the software of the one that starts the job."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray

from lockstep.cluster import ray_internals

NODE_ID = "ray.io/node-id"
_ANSWER_SECONDS = 30.0


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    is_head: bool
    is_alive: bool
    is_leaving: bool
    """It has had notice of its preemption, or is being drained."""

    @property
    def is_staying(self) -> bool:
        return self.is_alive and not self.is_leaving


def listed() -> list[Node]:
    """All that the cluster has ever had."""
    leaving = ray_internals.draining_nodes()
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            ray_internals.HEAD_RESOURCE in node["Resources"],
            node["Alive"],
            node["NodeID"] in leaving,
        )
        for node in ray_internals.node_table()
    ]


def cpus(node: str | None = None) -> int:
    """Of one node, or of the cluster."""
    if node is None:
        return int(ray_internals.total_resources().get("CPU", 0))
    return int(sum(one["Resources"].get("CPU", 0) for one in ray_internals.node_table() if one["NodeID"] == node))


def own_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def call_on(node: str, function: Callable[[], object]) -> ray.ObjectRef:
    """It takes no CPU, which workers may all hold."""
    return ray.remote(function).options(num_cpus=0, label_selector={NODE_ID: node}).remote()


class Versions:
    """Asks each node once. A node that answers is thereby also known to be within reach."""

    def __init__(self) -> None:
        self._ask = _asker()
        self.own = self._ask()
        self._asked: dict[str, ray.ObjectRef] = {}
        self._known: dict[str, dict[str, str]] = {}

    def of(self, node: Node, seconds: float = 0) -> dict[str, str] | None:
        """None until it has answered."""
        if node.id not in self._known:
            asked = self._asked[node.id] = self._asked.get(node.id) or call_on(node.id, self._ask)
            try:
                if ray.wait([asked], timeout=seconds)[0]:
                    self._known[node.id] = ray.get(asked)
            except ray.exceptions.RayError:
                self._asked.pop(node.id, None)
        return self._known.get(node.id)

    def await_all(self, nodes: Sequence[Node]) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        for node in [node for node in nodes if not self.of(node)]:  # All are asked before any is waited for.
            self.of(node, max(0, deadline - time.monotonic()))

    def ask_again(self) -> None:
        """After a loss, since Ray takes a while to give a silent node up."""
        self._asked, self._known = {}, {node: self._known[node] for node in [own_id()] if node in self._known}

    def fault(self, node: Node) -> str | None:
        """How a node that has answered differs."""
        theirs = self._known.get(node.id, self.own)
        differing = [name for name in ("Python", "torch", "Lockstep") if theirs[name] != self.own[name]]
        if not differing and theirs == self.own:
            return None
        has = ", ".join(f"{name} {theirs[name]} where this machine has {self.own[name]}" for name in differing)
        edited = f"other source files of Lockstep {self.own['Lockstep']} than this machine"
        return f"The node {node.address} has {has or edited}."


def _asker() -> Callable[[], dict[str, str]]:
    """A nested function travels whole, and so runs on a node that has no Lockstep. It imports no torch."""

    def versions() -> dict[str, str]:
        import platform
        import zlib
        from glob import glob
        from importlib import metadata, util

        def version(name: str) -> str:
            try:
                return metadata.version(name).partition("+")[0]  # A head may well have torch's build for CPUs.
            except metadata.PackageNotFoundError:
                return "(none)"

        spec, checksum = util.find_spec("lockstep"), 0
        folder = spec.origin.rpartition("/")[0] if spec and spec.origin else None
        for name in sorted(glob("**/*.py", root_dir=folder, recursive=True)) if folder else ():
            with open(f"{folder}/{name}", "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
        found = {"Python": platform.python_version(), "torch": version("torch"), "Lockstep": version("lockstep")}
        return found | {"source": f"{checksum:08x}"}

    return versions
