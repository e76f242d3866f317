"""Trains a small classifier on scikit-learn's handwritten digits. `python run.py --help` lists the settings."""

from pathlib import Path

import lockstep as ls

DATA = Path("data/digits")


class Digits(ls.Trainer):
    """Reads digits from images of 8 by 8 pixels."""

    width: int = 128
    dropout: float = 0.1
    train_for = "15ep"
    batch_size = 64
    lr = 3e-3
    monitor = "accuracy:max"

    def build_data(self):
        if not (DATA / "val.parquet").exists():
            write_digits()
        return {"train": ls.read(DATA / "train.parquet"), "val": ls.read(DATA / "val.parquet")}

    def build_model(self):
        from torch import nn  # Here, so that --help does not wait for torch.

        return nn.Sequential(nn.Linear(64, self.width), nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(self.width, 10))

    def step(self, model, batch):
        import torch.nn.functional as F

        logits = model(batch["pixels"] / 16)
        return {"loss": F.cross_entropy(logits, batch["label"]), "accuracy": logits.argmax(1) == batch["label"]}


def write_digits():
    """Store the UCI digits (E. Alpaydin and C. Kaynak) as Parquet, with every fifth image for validation."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    table = pa.table({"pixels": list(pixels.astype("uint8")), "label": labels})
    DATA.mkdir(parents=True, exist_ok=True)
    for name, wanted in (("train", False), ("val", True)):
        rows = [row for row in range(len(table)) if (row % 5 == 0) == wanted]
        pq.write_table(table.take(rows), DATA / f"{name}.parquet")


if __name__ == "__main__":
    ls.main(Digits, workers=(1, 2))  # Two workers, or one on a machine with a single GPU.
