"""A run that says where each rank is, and crawls for as long as a test needs it to."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import sizes
import torch
import torch.distributed as dist
import torch.nn.functional as F

import lockstep as ls

SIGNS = Path("/run/shared/signs")


class Job(ls.Trainer):
    ballast: int = 0
    train_for = "600step"
    eval_every = "200step"
    batch_size = 48
    micro_batch = 12
    lr = 0.01

    def build_data(self):
        x = np.random.RandomState(0).randn(250, 6)
        rows = {"x": x, "y": x[:, :3].argmax(1)}
        return {"train": rows, "val": {name: column[:31] for name, column in rows.items()}}

    def build_model(self):
        from parts.nets import net  # Which the driver never imports.

        model = net(sizes.WIDTH)
        model.ballast = torch.nn.Parameter(torch.rand(self.ballast), requires_grad=False)
        return model

    def step(self, model, batch):
        return {"loss": F.cross_entropy(model(batch["x"]), batch["y"])}

    def after_update(self, model):
        if SIGNS.exists():
            sign = {"host": socket.gethostname(), "pid": os.getpid(), "workers": dist.get_world_size()}
            sign |= {"step": self.progress.step, "time": time.time()}
            (draft := SIGNS / f"draft-{sign['host']}-{sign['pid']}").write_text(json.dumps(sign))
            draft.replace(SIGNS / f"rank-{dist.get_rank()}")
            with suppress(FileNotFoundError, ValueError):
                time.sleep(float((SIGNS / "pause").read_text()))


if __name__ == "__main__":
    ls.main(Job)
