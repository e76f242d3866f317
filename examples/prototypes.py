"""A prototypical network learns to tell apart characters that it never trained on, from a few examples of each."""

from typing import Annotated

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torch import nn

import lockstep as ls

SIZE = 28


def scribbles(characters, drawings=20):
    """Invented characters of three strokes. Each drawing is slanted, shifted and shaky in its own way."""
    rng, images = np.random.default_rng(0), []
    for strokes in rng.uniform(-9, 9, (characters, 3, 3, 2)):
        for _ in range(drawings):
            slant, shift = np.eye(2) + rng.normal(0, 0.15, (2, 2)), rng.normal(SIZE / 2, 1.5, 2)
            picture = PIL.Image.new("L", (SIZE, SIZE))
            for points in rng.normal(strokes, 0.7) @ slant + shift:
                PIL.ImageDraw.Draw(picture).line(points.ravel().tolist(), fill=255)
            images.append(np.asarray(picture)[None])
    return ls.data({"image": np.stack(images), "label": np.arange(characters).repeat(drawings)})


class Prototypes(ls.FewShot):
    pictures: Annotated[str | None, "a folder with a folder for each class, in place of invented characters"] = None
    characters: Annotated[int, "how many characters to invent"] = 500
    width: Annotated[int, "channels of each layer"] = 32
    ways = 5
    shots = 1
    train_for = "3ep"
    first_eval = "0step"
    lr = 3e-3
    monitor = None

    def build_data(self):
        data = ls.read(self.pictures, size=SIZE, channels=1) if self.pictures else scribbles(self.characters)
        return data.standardize("image").split(test=0.2, group="label")  # No class is in both parts.

    def build_model(self):
        layers = []
        for inputs in (1, self.width, self.width):
            layers += [
                nn.Conv2d(inputs, self.width, 3, padding=1),
                nn.MaxPool2d(2),
                nn.BatchNorm2d(self.width),
                nn.ReLU(),
            ]
        return nn.Sequential(*layers, nn.Conv2d(self.width, 2 * self.width, 3)).to(memory_format=torch.channels_last)

    def build_schedule(self, optimizer):
        return ls.schedules.cosine()


if __name__ == "__main__":
    ls.main(Prototypes)
