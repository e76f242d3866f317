"""The job as the guides of Ray Train and Ray Data write it, on 2 workers. Argument: "stream" or "materialize"."""

import os
import sys
import tempfile

import job
import ray
import ray.train.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F

WORKERS = 2


def train():
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(job.build_model())
    optimizer = torch.optim.Adam(model.parameters(), job.MODEL.lr)
    shards = {split: ray.train.get_dataset_shard(split) for split in ("train", "val")}
    size = job.MODEL.batch_size // WORKERS
    for _ in range(job.EPOCHS):
        model.train()
        for batch in shards["train"].iter_torch_batches(batch_size=size, local_shuffle_buffer_size=10_000):
            loss = F.cross_entropy(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        counts = torch.zeros(2)
        with torch.no_grad():
            for batch in shards["val"].iter_torch_batches(batch_size=size):
                correct = model.module(batch["x"]).argmax(1) == batch["y"]
                counts += torch.tensor([correct.sum(), len(correct)])
        dist.all_reduce(counts)
        accuracy = (counts[0] / counts[1]).item()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, os.path.join(folder, "checkpoint.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"accuracy": accuracy}, checkpoint=checkpoint)
            if checkpoint:
                job.epoch_done(accuracy)


# Ray Data waits for ever if the workers hold every CPU.
ray.init(num_cpus=max(os.cpu_count(), 2 * WORKERS))
data = {split: ray.data.read_parquet(str(job.DATA / split)) for split in ("train", "val")}
if sys.argv[1] == "materialize":
    data = {split: rows.materialize() for split, rows in data.items()}
ray.train.torch.TorchTrainer(
    train,
    datasets=data,
    scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
    run_config=ray.train.RunConfig(storage_path=str(job.OUT)),
).fit()
