"""One job of compare_inference.py, from a checkpoint and Parquet files. Arguments: library, job, split, batch size."""

import sys
import time

import job
import torch.nn.functional as F

library, doing, split, size = *sys.argv[1:4], int(sys.argv[4])

if library == "lockstep":
    import lockstep as ls

    class Fashion(ls.Classification):
        train_for = "1ep"

        def build_data(self):
            return {"train": ls.read(job.DATA / "val")}

        def build_model(self):
            return job.MODEL()

    run, options = job.OUT / "run", {"micro_batch": size, "device": "cpu"}
    jobs = {
        "train": lambda: ls.fit(Fashion(), dir=run, device="cpu"),
        "evaluate": lambda call=ls.evaluate: call(Fashion(), run, job.DATA / split, **options),
        "predict": lambda call=ls.predict: call(Fashion(), run, job.DATA / split, job.OUT / "predictions", **options),
    }
else:
    import lightning as L
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.MODEL()

        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, _):
            logits, y = self.net(batch[0]), batch[1]
            top5 = (logits.topk(5).indices == y[:, None]).any(1).float().mean()
            self.log_dict(
                {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).float().mean(), "top5": top5}
            )

        def predict_step(self, batch, _):
            logits = self.net(batch[0])
            return logits.argmax(1), logits.softmax(1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def call(method, **options):
        trainer = L.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=job.OUT)
        getattr(trainer, method)(Module(), DataLoader(TensorDataset(*job.load(split)), size), **options)
        return trainer

    saved = job.OUT / "lightning.ckpt"
    jobs = {
        "train": lambda: call("fit").save_checkpoint(saved),
        "evaluate": lambda: call("validate", ckpt_path=saved),
        "predict": lambda: call("predict", ckpt_path=saved),
    }

began = time.perf_counter()
jobs[doing]()
(job.OUT / "seconds").write_text(str(time.perf_counter() - began))
