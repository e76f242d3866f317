"""A small diffusion model draws Fashion-MNIST's clothes, and a hook shows its pictures in TensorBoard."""

from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from fashion import CLASSES, FOLDER, read_fashion
from torch import nn

import lockstep as ls


class Block(nn.Module):
    def __init__(self, width, conditions):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm, self.film = nn.GroupNorm(4, width), nn.Linear(conditions, 2 * width)

    def forward(self, x, condition):
        scale, shift = self.film(condition)[..., None, None].chunk(2, 1)
        return x + self.second(F.silu(self.norm(self.first(F.silu(x))) * (1 + scale) + shift))


class UNet(nn.Module):
    """From a noisy picture, its time from 0 (clean) to 1 (noise) and its class, gives the velocity."""

    def __init__(self, width):
        super().__init__()
        wide = 2 * width
        self.time, self.label = nn.Linear(16, wide), nn.Embedding(len(CLASSES), wide)
        self.enter, self.down = nn.Conv2d(1, width, 4, 2, 1), nn.Conv2d(width, wide, 2, 2)
        self.blocks = nn.ModuleList(Block(channels, wide) for channels in (width, wide, wide, width))
        self.up = nn.Sequential(nn.Conv2d(wide, width, 1), nn.Upsample(scale_factor=2))
        self.leave = nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x, time, label):
        waves = torch.cos(torch.pi * time[:, None] * torch.arange(1, 17, device=x.device))
        condition = F.silu(self.time(waves) + self.label(label))
        fine = self.blocks[0](self.enter(x), condition)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), condition), condition)
        return self.leave(self.blocks[3](fine + self.up(coarse), condition))

    def sample(self, labels, steps=30):
        """Follows the velocity from noise back to a picture."""
        x = torch.randn(len(labels), 1, 28, 28, device=labels.device)
        for time, earlier in pairwise(torch.linspace(1, 0, steps + 1, device=labels.device)):
            x = x + (earlier - time) * self(x, time.expand(len(x)), labels)
        return x


class Samples(ls.Hook):
    def after_evaluation(self, now, metrics):
        """The model has its averaged weights, and the noise is the same each time."""
        labels = torch.arange(len(CLASSES), device=now.model.label.weight.device).repeat_interleave(10)
        now.log("samples", ls.Image(now.model.sample(labels) / 2 + 0.5))


class Diffusion(ls.Trainer):
    fashion: Annotated[str, "the folder of Fashion-MNIST's four files"] = FOLDER
    width: Annotated[int, "channels of the outer layers, a multiple of 4"] = 32
    train_for = "100000sample"
    eval_every = "25000sample"
    batch_size = 64
    lr = 3e-3
    clip = 1.0
    average_weights = 0.99

    def build_data(self):
        return ls.data(read_fashion(self.fashion, "train")).split(val=0.02)

    def build_model(self):
        return UNet(self.width).to(memory_format=torch.channels_last)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("3000sample").then(ls.schedules.cosine(to=0.1))

    def build_hooks(self):
        return [Samples()]

    def step(self, model, batch):
        clean = batch["image"] / 127.5 - 1
        noise, time = torch.randn_like(clean), torch.rand(len(clean), device=clean.device)
        noisy = clean.lerp(noise, time[:, None, None, None])
        return {"loss": F.mse_loss(model(noisy, time, batch["label"]), noise - clean)}


if __name__ == "__main__":
    ls.main(Diffusion)
