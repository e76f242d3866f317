"""One sweep by one contestant. Arguments: the contestant, the number of learning rates, and for Lockstep its options.

All try the same rates in the same order, with successive halving by 3 over 4 epochs.
"""

import json
import os
import random
import sys
import tempfile

import job
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

RATES = np.logspace(-4.5, -1.5, int(sys.argv[2])).tolist()
random.Random(0).shuffle(RATES)
SIZE, WORKERS = job.MODEL.batch_size, 2


def with_lockstep():
    import lockstep as ls

    class Fashion(ls.Trainer):
        train_for = f"{job.EPOCHS}ep"
        batch_size = SIZE
        monitor = "accuracy:max"

        def build_data(self):
            return {"train": ls.read(job.DATA / "train"), "val": ls.read(job.DATA / "val")}

        def build_model(self):
            return job.MODEL()

        def build_optimizer(self, model):
            return torch.optim.Adam(model.parameters(), self.lr)

        def step(self, model, batch):
            logits = model(batch["x"])
            return {"loss": F.cross_entropy(logits, batch["y"]), "accuracy": logits.argmax(1) == batch["y"]}

    options = {name: int(value) for name, value in (argument.split("=") for argument in sys.argv[3:])}
    table = ls.sweep(Fashion(), {"lr": RATES}, dir=job.OUT / "sweep", device=job.DEVICE, **options).table
    return sum(table["epoch"].to_pylist()), table["accuracy"][0].as_py()


def with_optuna():
    """Around a hand-tuned loop: resident tensors, fused Adam, no training metrics and no checkpoints."""
    import optuna

    images, labels, val_images, val_labels = (t.to(job.DEVICE) for split in ("train", "val") for t in job.load(split))
    seen = []

    def objective(trial):
        torch.manual_seed(0)
        model = job.MODEL().to(job.DEVICE)
        optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-5, 1, log=True), fused=True)
        for epoch in range(1, job.EPOCHS + 1):
            for rows in torch.randperm(len(labels)).to(job.DEVICE).split(SIZE):
                optimizer.zero_grad()
                F.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                batches = zip(val_images.split(1000), val_labels.split(1000), strict=True)
                seen.append(sum((model(x).argmax(1) == y).sum() for x, y in batches).item() / len(val_labels))
            trial.report(seen[-1], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return seen[-1]

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for rate in RATES:
        study.enqueue_trial({"lr": rate})
    study.optimize(objective, len(RATES))
    return len(seen), max(seen)


def as_in_the_guides(model, rate, loaders, api, rank=0):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for epoch in range(job.EPOCHS):
        if hasattr(loaders[0].sampler, "set_epoch"):
            loaders[0].sampler.set_epoch(epoch)
        for x, y in loaders[0]:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(job.DEVICE)), y.to(job.DEVICE)).backward()
            optimizer.step()
        with torch.no_grad():
            right = torch.cat([model(x.to(job.DEVICE)).argmax(1).cpu() == y for x, y in loaders[1]])
        counts = torch.tensor([right.sum(), len(right)])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(counts)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                torch.save((model.state_dict(), optimizer.state_dict()), os.path.join(folder, "checkpoint.pt"))
                job.epoch_done(counts[0] / counts[1])
            checkpoint = api.Checkpoint.from_directory(folder) if rank == 0 else None
            api.report({"accuracy": (counts[0] / counts[1]).item()}, checkpoint=checkpoint)


def loaders(size):
    return [DataLoader(TensorDataset(*job.load(split)), size, shuffle=split == "train") for split in ("train", "val")]


def tuned(trainable, **settings):
    from ray import tune

    scheduler = tune.schedulers.ASHAScheduler(max_t=job.EPOCHS, grace_period=1, reduction_factor=3)
    tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search(RATES)},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", scheduler=scheduler, **settings),
        run_config=tune.RunConfig(storage_path=str(job.OUT)),
    ).fit()
    seen = [json.loads(line)["accuracy"] for line in (job.OUT / "epochs.jsonl").read_text().splitlines()]
    return len(seen), max(seen)


def with_tune():
    """Ray Tune's guide to PyTorch, with one CPU for each trial and the actors reused."""
    from ray import tune

    def trial(config):
        torch.manual_seed(0)
        as_in_the_guides(job.MODEL().to(job.DEVICE), config["lr"], loaders(SIZE), tune)

    trial = tune.with_resources(trial, {"cpu": 1, "gpu": 1 / 16}) if job.DEVICE == "cuda" else trial
    return tuned(trial, reuse_actors=True)


def with_tune_and_train():
    """Ray Train's guide to tuning: each trial is a driver that starts a TorchTrainer."""
    import ray
    import ray.train.torch
    from ray.tune.integration.ray_train import TuneReportCallback

    def worker(config):
        torch.manual_seed(0)
        model = ray.train.torch.prepare_model(job.MODEL())
        own = list(map(ray.train.torch.prepare_data_loader, loaders(SIZE // WORKERS)))
        as_in_the_guides(model, config["lr"], own, ray.train, ray.train.get_context().get_world_rank())

    def driver(config):
        name = f"train-{ray.tune.get_context().get_trial_id()}"
        ray.train.torch.TorchTrainer(
            worker,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
            run_config=ray.train.RunConfig(name, str(job.OUT), callbacks=[TuneReportCallback()]),
        ).fit()

    ray.init(num_cpus=WORKERS + 1)  # The driver takes one, and the workers would wait for ever.
    return tuned(driver, max_concurrent_trials=1)


epochs, accuracy = globals()[f"with_{sys.argv[1]}"]()
(job.OUT / "result.json").write_text(json.dumps([epochs, accuracy]))
