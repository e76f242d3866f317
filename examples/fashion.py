"""A convolutional network on Fashion-MNIST, with augmentation, a schedule and averaged weights."""

import gzip
import random
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lockstep as ls

FOLDER = "/usr/share/datasets/fashion-mnist"
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read_fashion(folder, part):
    """The columns of "train" or "t10k". The other examples use it too."""

    def read(name, header):
        file = Path(folder, f"{part}-{name}-ubyte.gz")
        if not file.is_file():
            raise ls.Refused(
                f"There is no {file}. Run `apt install dataset-fashion-mnist`, or download the four files from "
                "https://github.com/zalandoresearch/fashion-mnist and name their folder with fashion=FOLDER."
            )
        return np.frombuffer(bytearray(gzip.decompress(file.read_bytes())), np.uint8, offset=header)

    return {"image": read("images-idx3", 16).reshape(-1, 1, 28, 28), "label": read("labels-idx1", 8).astype(np.int64)}


def shift_and_flip(row):
    top, left = random.randrange(3), random.randrange(3)
    image = F.pad(row["image"], (1, 1, 1, 1), "replicate")[:, top : top + 28, left : left + 28]
    return {**row, "image": image.flip(2) if random.random() < 0.5 else image}


def convolution(inputs, outputs, pool=False):
    # Pooling first leaves a quarter of the work to the norm and the activation.
    layers = [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2) if pool else nn.Identity()]
    return nn.Sequential(*layers, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Fashion(ls.Classification):
    fashion: Annotated[str, "the folder of Fashion-MNIST's four files"] = FOLDER
    width: Annotated[int, "channels of the first layer"] = 32
    train_for = "10ep"
    lr = 4e-3
    label_smoothing = 0.1
    average_weights = 0.99
    class_names = CLASSES
    monitor = None  # The test images pick no checkpoint.

    def build_data(self):
        train, test = (ls.data(read_fashion(self.fashion, part)) for part in ("train", "t10k"))
        return {"train": train.standardize("image").augment(shift_and_flip), "test": test}

    def build_model(self):
        width = self.width
        return nn.Sequential(
            convolution(1, width, pool=True),
            convolution(width, width),
            convolution(width, 2 * width, pool=True),
            convolution(2 * width, 2 * width),
            convolution(2 * width, 4 * width, pool=True),
            nn.Flatten(),
            nn.Linear(4 * width * 3 * 3, len(CLASSES)),
        ).to(memory_format=torch.channels_last)

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), self.lr, weight_decay=0.1)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("0.5ep").then(ls.schedules.linear())


if __name__ == "__main__":
    ls.main(Fashion)
