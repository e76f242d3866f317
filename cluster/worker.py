"""What runs on each Ray Train worker: joins the process group, and runs one job after another."""

import gc
import logging
import os
import queue
import socket
import sys
import threading
import traceback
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
from lockstep.cluster.placement import Placement
from lockstep.cluster.shipping import Shipped
from lockstep.trainers import tracebacks
from lockstep.trainers.display import printing_to
from lockstep.trainers.events import Logged, Predicted, Snapshot, Turn
from lockstep.trainers.group import NEVER, Group
from lockstep.trainers.tasks import Rank, Task


@dataclass(frozen=True)
class Job:
    shipped: Shipped
    """The Trainer and its splits."""
    data: reader.Stored
    task: Task
    placement: Placement
    threads: int


def serve(mailbox: Any) -> None:
    """The function that Ray Train runs. It returns on the driver's order, never with an error."""
    rank = ray.train.get_context().get_world_rank()
    address = ray.util.get_node_ip_address()
    # Given no socket, torch's store would listen on every interface.
    listener = socket.create_server((address, 0), family=_family(address)) if rank == 0 else None
    link = WorkerLink(mailbox, rank)
    runtime = ray.get_runtime_context()
    link.send(
        mail.Hello(rank, runtime.get_node_id(), runtime.current_actor, listener.getsockname()[:2] if listener else None)
    )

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
                link.group = link.group or _join_group(job, begin, rank, address, listener)
                link.send(mail.Done(_run(job, link.group, link)))
        except BaseException as error:
            # This rank stays in the group, so that the others wait instead of raising errors of their own.
            link.send(_raised(rank, error))


def _run(job: Job, group: Group, link: "WorkerLink") -> Any:
    trainer, splits = job.shipped.unpack()
    workers = job.placement.workers
    actors = Actors(type(trainer), workers * (1 if job.placement.gpus else job.threads), workers)
    return job.task.run(Rank(trainer, splits, reader.OnWorker(job.data, actors, workers), group, link))


class WorkerLink:
    """The loop's `Link` on a worker. Two threads do the talking, so the loop makes no call to Ray."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self.rank = rank
        self.begin: queue.SimpleQueue[mail.Begin | None] = queue.SimpleQueue()
        self.group: Group | None = None
        self._mailbox = mailbox
        self._main_thread = threading.get_ident()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._stop = False
        self._saved = threading.Event()
        self._saved.set()
        self._answers: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for work in (self._post, self._listen):
            threading.Thread(target=self._or_exit, args=(work,), daemon=True).start()

    def send(self, event: Any) -> None:
        if isinstance(event, Snapshot | Predicted):
            self._saved.clear()
        self._outbox.put(event)
        # Each call to Ray takes CPU time from training, so these wait for company.
        if not isinstance(event, Logged | Turn | mail.Printed):
            self._urgent.set()

    def wait_until_saved(self) -> None:
        self._saved.wait()

    def stop_requested(self) -> bool:
        return self._stop

    def answer(self) -> list[int]:
        return self._answers.get()

    def _post(self) -> None:
        while True:
            self._urgent.wait(1.0)
            self._urgent.clear()
            if letters := [_wrap(self._outbox.get()) for _ in range(self._outbox.qsize())]:
                ray.get(self._mailbox.post.remote(letters))

    def _listen(self) -> None:
        count = 0
        while True:
            for order in ray.get(self._mailbox.orders_after.remote(count)):
                count += 1
                if order == mail.STOP:
                    self._stop = True
                elif isinstance(order, mail.Saved):
                    if order.rank == self.rank:
                        self._saved.set()
                elif isinstance(order, mail.Answer):
                    self._answers.put(order.trials)
                elif order == mail.ROLL_CALL:
                    self.send(self._present())
                elif order == mail.QUIT:
                    self.begin.put(None)
                    return
                else:
                    self._stop = False
                    self.begin.put(order)

    def _present(self) -> mail.Present:
        stack = tracebacks.users_part(traceback.extract_stack(sys._current_frames()[self._main_thread]))
        return mail.Present(self.rank, *((self.group.passes, self.group.all_meetings) if self.group else (0, 0)), stack)

    @staticmethod
    def _or_exit(work: Any) -> None:
        """A worker that cannot reach the driver is of no use, and its death is noticed."""
        try:
            work()
        except Exception:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)


def _wrap(letter: Any) -> Any:
    """What is large goes through the object store, so that the mailbox never holds its bytes."""
    return ray.put(letter) if isinstance(letter, Snapshot | Predicted) else letter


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
    return Group(device, distributed=True, one_host=isinstance(begin.store, str))


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _raised(rank: int, error: BaseException) -> mail.Raised:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return mail.Raised(rank, pickled, tracebacks.describe(error))
