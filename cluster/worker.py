"""What runs on each Ray Train worker: joins the process group, and runs one job after another."""

import gc
import logging
import os
import socket
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray import cloudpickle

from lockstep.cluster import mailbox as mail
from lockstep.cluster import ray_internals, reader
from lockstep.cluster.crews import Actors
from lockstep.cluster.link import WorkerLink
from lockstep.cluster.placement import Placement
from lockstep.cluster.shipping import Shipped
from lockstep.trainers import ring, tracebacks
from lockstep.trainers.display import printing_to
from lockstep.trainers.group import NEVER, Group
from lockstep.trainers.inbox import Inbox
from lockstep.trainers.tasks import Rank, Task


@dataclass(frozen=True)
class Job:
    shipped: Shipped
    """The Trainer and its splits."""
    data: reader.Stored
    task: ray.ObjectRef
    """The `Task` may hold objects of the user's modules, and so is fetched once those can be imported."""
    placement: Placement
    threads: int
    inbox: Inbox | None


def serve(mailbox: Any) -> None:
    """The function that Ray Train runs. It returns on the driver's order, never with an error."""
    rank = ray.train.get_context().get_world_rank()
    address = ray.util.get_node_ip_address()
    # Given no socket, torch's store would listen on every interface.
    listener = ring.listen(address) if rank == 0 else None
    link = WorkerLink(mailbox, rank)
    runtime = ray.get_runtime_context()
    store, group = listener.getsockname()[:2] if listener else None, ray.util.get_current_placement_group()
    link.send(mail.Hello(rank, runtime.get_node_id(), address, runtime.current_actor, group, store))

    jobs = 0
    while begin := link.begin.get():
        try:
            with printing_to(lambda line: link.send(mail.Printed(rank, line))), ray_internals.lean_data():
                logging.getLogger("ray.data").setLevel(logging.ERROR)
                if link.group:
                    gc.collect()  # The last job's model may be in a cycle of references.
                if (jobs := jobs + 1) == 2:
                    gc.freeze()  # Later collections need not walk what the first job imported.
                job: Job = ray.get(begin.job)
                link.inbox = job.inbox
                link.group = link.group or _join_group(job, begin, rank, address, listener)
                link.send(mail.Done(_run(job, link.group, link)))
        except BaseException as error:
            # This rank stays in the group, so that the others wait instead of raising errors of their own.
            link.send(_raised(rank, error))


def _run(job: Job, group: Group, link: WorkerLink) -> Any:
    trainer, splits = job.shipped.unpack()
    workers = job.placement.workers
    actors = Actors(type(trainer), workers * (1 if job.placement.gpus else job.threads), workers, job.data.node)
    task: Task = ray.get(job.task)
    return task.run(Rank(trainer, splits, reader.OnWorker(job.data, actors, workers), group, link))


def _join_group(job: Job, begin: mail.Begin, rank: int, address: str, listener: socket.socket | None) -> Group:
    torch.set_num_threads(job.threads)
    device = torch.device("cpu")
    if job.placement.gpus:
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    # gloo would bind to whatever the host's name resolves to.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    size = job.placement.workers
    store: dist.Store
    if isinstance(begin.store, str):
        store = dist.FileStore(begin.store, size)
        store.set_timeout(NEVER)
    else:
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(*begin.store, size, rank == 0, NEVER, master_listen_fd=descriptor, use_libuv=False)
    if listener:
        listener.close()
    # NCCL refuses two ranks on one card.
    backend = "cpu:gloo,cuda:nccl" if job.placement.gpus == 1 else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NEVER)
    return Group(device, distributed=True, address=None if isinstance(begin.store, str) else address)


def _raised(rank: int, error: BaseException) -> mail.Raised:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    lost = ray.exceptions.RayError, dist.DistNetworkError, dist.DistStoreError, dist.DistBackendError
    # gloo raises plain RuntimeErrors, and a RayTaskError wraps what a task's own code raised.
    is_of_the_cluster = not isinstance(error, ray.exceptions.RayTaskError) and (
        isinstance(error, lost) or (type(error) is RuntimeError and "gloo/transport/tcp" in str(error))
    )
    return mail.Raised(rank, pickled, tracebacks.describe(error), is_of_the_cluster)
