"""The job as Lightning's guide writes it, with its defaults. Arguments: the number of processes, and "compiled"."""

import sys

import job
import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

workers = int(sys.argv[1])


class Fashion(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = job.build_model()
        if "compiled" in sys.argv:  # Compiling the whole module fails in self.log.
            self.net.compile()

    def training_step(self, batch, _):
        loss = F.cross_entropy(self.net(batch[0]), batch[1].flatten())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1].flatten()).float().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            job.epoch_done(self.trainer.callback_metrics["accuracy"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), job.MODEL.lr)


L.seed_everything(0)
precision = "bf16-mixed" if job.MODEL.bf16 else "32-true"
trainer = L.Trainer(
    max_epochs=job.EPOCHS, accelerator=job.DEVICE, devices=workers, precision=precision, default_root_dir=job.OUT
)
trainer.fit(
    Fashion(),
    DataLoader(TensorDataset(*job.load("train")), job.MODEL.batch_size // workers, shuffle=True),
    DataLoader(TensorDataset(*job.load("val")), job.MODEL.batch_size // workers),
)
