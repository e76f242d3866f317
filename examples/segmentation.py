"""A small network marks the discs and squares in noisy pictures, and is scored by Dice."""

import random
from pathlib import Path
from typing import Annotated

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch.nn.functional as F
from torch import nn
from torchmetrics.segmentation import DiceScore

import lockstep as ls

SIZE, CLASSES = 32, 3


def draw_shapes(folder, count=400):
    """Both shapes have one brightness, so only the outline tells a disc (1) from a square (2)."""
    rng = np.random.default_rng(0)
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True)
    for number in range(count):
        mask = PIL.Image.new("L", (SIZE, SIZE))
        pen = PIL.ImageDraw.Draw(mask)
        for index, shape in ((2, pen.rectangle), (1, pen.ellipse)):
            corner, side = rng.integers(0, SIZE - 12, 2), rng.integers(7, 12)
            shape([*corner, *corner + side], fill=index)
        pixels = rng.normal(80, 20, (SIZE, SIZE, 3)) + 90 * (np.asarray(mask) > 0)[..., None]
        PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{number:04}.jpg")
        mask.save(folder / "masks" / f"{number:04}.png")


def turn_and_flip(row):
    """One draw serves the picture and its mask."""
    turns, flipped = random.randrange(4), [-1] * random.randrange(2)
    return row | {name: row[name].rot90(turns, (-2, -1)).flip(flipped) for name in ("image", "label")}


def entropy_and_dice(logits, labels):
    """A value for each picture, so that the loss does not depend on how a batch is cut."""
    chances, true = logits.softmax(1), F.one_hot(labels, CLASSES).movedim(-1, 1)
    dice = (2 * (chances * true).sum((2, 3)) + 1) / ((chances + true).sum((2, 3)) + 1)
    return F.cross_entropy(logits, labels, reduction="none").mean((1, 2)) + 1 - dice.mean(1)


class Shapes(ls.Classification):
    folder: Annotated[str, "holds images/ and masks/; shapes are drawn there if it does not exist"] = "data/shapes"
    width: Annotated[int, "channels of each layer"] = 16
    loss = entropy_and_dice
    metrics = {"dice": DiceScore(CLASSES, include_background=False, average="macro", aggregation_level="global")}  # noqa: RUF012
    monitor = "dice:max"
    batch_size = 16
    lr = 5e-3

    def read_data(self, path):
        masks = Path(path, "masks")
        return ls.read(Path(path, "images"), masks=masks if masks.exists() else None, size=SIZE)

    def build_data(self):
        if not Path(self.folder).exists():
            draw_shapes(Path(self.folder))
        return self.read_data(self.folder).standardize("image").augment(turn_and_flip).split(val=0.15, test=0.15)

    def build_model(self):
        layers = []
        for inputs, gap in ((3, 1), (self.width, 2), (self.width, 4), (self.width, 1)):
            layers += [
                nn.Conv2d(inputs, self.width, 3, padding=gap, dilation=gap),
                nn.GroupNorm(4, self.width),
                nn.ReLU(),
            ]
        return nn.Sequential(*layers, nn.Conv2d(self.width, CLASSES, 1))

    def predict_step(self, model, batch):
        return {"mask": model(batch["image"]).argmax(1).byte()}


if __name__ == "__main__":
    ls.main(Shapes)
