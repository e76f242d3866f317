"""A worker's side of the mailbox."""

import os
import queue
import sys
import threading
import traceback
from typing import Any

import ray

from lockstep.cluster import mailbox as mail
from lockstep.trainers import tracebacks
from lockstep.trainers.events import Logged, Measured, Predicted, Snapshot, Turn
from lockstep.trainers.group import Group
from lockstep.trainers.inbox import Inbox


class WorkerLink:
    """The loop's `Link` on a worker. Two threads do the talking, so the loop makes no call to Ray."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self.rank = rank
        self.begin: queue.SimpleQueue[mail.Begin | None] = queue.SimpleQueue()
        self.group: Group | None = None
        self.inbox: Inbox | None = None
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
        if not isinstance(event, Logged | Measured | Turn | mail.Printed):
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
            if letters := [self._wrap(self._outbox.get()) for _ in range(self._outbox.qsize())]:
                ray.get(self._mailbox.post.remote(letters))

    def _wrap(self, letter: Any) -> Any:
        """What is large goes to the inbox or through the object store, so that the mailbox never holds its bytes."""
        if isinstance(letter, Snapshot) and self.inbox:
            letter = self.inbox.deliver(letter)
        return ray.put(letter) if isinstance(letter, Snapshot | Predicted) else letter

    def _listen(self) -> None:
        while True:
            for order in ray.get(self._mailbox.orders.remote(self.rank)):
                if order == mail.STOP:
                    self._stop = True
                elif order == mail.SAVED:
                    self._saved.set()
                elif isinstance(order, mail.Answer):
                    self._answers.put(order.trials)
                elif order == mail.ROLL_CALL:
                    ray.get(self._mailbox.post.remote([self._present()]))  # Not behind a checkpoint.
                elif order == mail.QUIT:
                    self.begin.put(None)
                    return
                else:
                    self._stop = False
                    self.begin.put(order)

    def _present(self) -> mail.Present:
        stack = tracebacks.users_part(traceback.extract_stack(sys._current_frames()[self._main_thread]))
        position = (self.group.passes, self.group.all_meetings) if self.group else (0, 0)
        return mail.Present(self.rank, *position, stack, is_sending=not self._saved.is_set())

    @staticmethod
    def _or_exit(work: Any) -> None:
        """A worker that cannot reach the driver is of no use, and its death is noticed."""
        try:
            work()
        except Exception:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
