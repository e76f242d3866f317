"""The job as a hand-tuned loop, alone or under torchrun: resident tensors, fused Adam, no training metrics.

The argument "graph" captures the whole step as a CUDA graph, and "compiled" compiles the model and the loss.
"""

import os
import sys
from contextlib import nullcontext

import job
import torch
import torch.distributed as dist
import torch.nn.functional as F

rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
captured = "graph" in sys.argv
torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
images, labels = (tensor.to(job.DEVICE) for tensor in job.load("train"))
val_images, val_labels = (tensor[rank::workers].contiguous().to(job.DEVICE) for tensor in job.load("val"))
model = net = job.build_model().to(job.DEVICE)
if workers > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
optimizer = torch.optim.Adam(model.parameters(), job.MODEL.lr, fused=True, capturable=captured)


def autocast():
    return torch.autocast(job.DEVICE, torch.bfloat16, cache_enabled=False) if job.MODEL.bf16 else nullcontext()


def loss_of(x, y):
    return F.cross_entropy(model(x), y.flatten())


whole_loss_of = torch.compile(loss_of) if "compiled" in sys.argv else loss_of


def step(rows):
    optimizer.zero_grad()
    with autocast():
        loss = (whole_loss_of if len(rows) * workers == job.MODEL.batch_size else loss_of)(images[rows], labels[rows])
    loss.backward()
    optimizer.step()


if captured:
    static_rows = torch.arange(job.MODEL.batch_size, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(static_rows)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(static_rows)

for epoch in range(job.EPOCHS):
    model.train()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
    for rows in order[rank::workers].to(job.DEVICE).split(job.MODEL.batch_size // workers):
        if captured and len(rows) == job.MODEL.batch_size:
            static_rows.copy_(rows)
            graph.replay()
        else:
            step(rows)
    model.eval()
    with torch.no_grad(), autocast():
        batches = zip(
            val_images.split(job.MODEL.eval_batch_size), val_labels.split(job.MODEL.eval_batch_size), strict=True
        )
        correct = sum((net(x).argmax(1) == y.flatten()).sum() for x, y in batches)
    if workers > 1:
        dist.all_reduce(correct)
    if rank == 0:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, job.OUT / "checkpoint.pt")
        job.epoch_done(correct / (val_labels.numel() * workers))

if workers > 1:
    dist.barrier()
    os._exit(0)  # gloo now and then aborts while Python shuts down.
