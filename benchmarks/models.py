"""The benchmark's models. Each takes uint8 inputs, and gives a row of logits for each label."""

import torch
import torch.nn.functional as F
from torch import nn


class Images(nn.Module):
    batch_size, eval_batch_size, lr, bf16 = 128, 1000, 1e-3, False

    @staticmethod
    def columns(images, labels):
        return images, labels

    def forward(self, images):
        return self.layers(images.view(-1, 1, 28, 28) / 255)


class MLP(Images):
    widths = 256, 128

    def __init__(self):
        super().__init__()
        first, second = self.widths
        hidden = [nn.Linear(784, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()]
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(second, 10))


class SmallMLP(MLP):
    widths = 32, 32


class CNN(Images):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()]
        layers += [nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(784, 10))


class ResNet(Images):
    """ResNet-18 on 32 by 32 pixels, with a random crop and flip done on the device. Needs torchvision."""

    batch_size, bf16 = 256, True

    def __init__(self):
        from torchvision.models import resnet18

        super().__init__()
        self.layers = resnet18(num_classes=10)
        self.layers.conv1, self.layers.maxpool = nn.Conv2d(1, 64, 3, 1, 1, bias=False), nn.Identity()
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        if not self.training:
            return self.layers(F.pad(images, [2] * 4)[:, None] / 255)
        count, device = len(images), images.device
        rows, columns = torch.arange(32, device=device) + torch.randint(9, (2, count, 1), device=device)
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
        which = torch.arange(count, device=device)[:, None, None]
        return self.layers(F.pad(images, [6] * 4)[which, rows[:, :, None], columns[:, None]][:, None] / 255)


class Photos(nn.Module):
    """For 224 by 224 pixels in colour, and small enough for loading to matter on a CPU."""

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 4), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))

    def forward(self, images):
        return self.layers(images[:, :, ::2, ::2] / 255)


class GPT2(nn.Module):
    """GPT-2 small, predicting the next of 1,024 pixel values. Needs transformers."""

    batch_size, eval_batch_size, lr, bf16 = 16, 16, 1e-4, True
    flops_per_epoch = 1200 * 1024 * (6 * 123.7e6 + 12 * 12 * 768 * 1024)
    """Of training: for each token, 6 for each weight but the positions', and the attention of 12 layers."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.layers = GPT2LMHeadModel(GPT2Config(vocab_size=50304, use_cache=False))

    @staticmethod
    def columns(images, labels):
        tokens = images.reshape(-1)[: len(images) // 50 * 1025].reshape(-1, 1025)
        return tokens[:, :-1].copy(), tokens[:, 1:].astype("int64")

    def forward(self, tokens):
        return self.layers(tokens.long()).logits.flatten(0, 1)


MODELS = {"mlp": MLP, "small": SmallMLP, "cnn": CNN, "resnet": ResNet, "gpt2": GPT2}
