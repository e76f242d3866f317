"""What Ray Train's controller is given. Nothing here imports torch, so neither does the controller."""

from contextlib import suppress
from typing import Any

import ray

from lockstep.cluster.mailbox import Died
from lockstep.cluster.ray_internals import Backend, BackendConfig, UserCallback
from lockstep.datasets import importing


def serve(config: dict[str, Any]) -> None:
    importing.quickly("lockstep.cluster.worker").serve(config["mailbox"])


class OwnProcessGroup(BackendConfig):
    """The workers form the process group themselves, on the interface of their Ray address alone."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL must see a node's other cards to reach them directly.


class ReportDeaths(UserCallback):
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        causes = {rank: str(error) for rank, error in worker_exceptions.items()}
        with suppress(ray.exceptions.RayActorError):  # The driver has dismissed them itself.
            ray.get(self._mailbox.post.remote([Died(causes)]))
