"""An LSTM estimates the signal-to-noise ratio of each frame of noisy speech."""

import random
import re
import shutil
import subprocess
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import torch
from torch import nn

import lockstep as ls

SPEECH = "data/speech"
RATE, WINDOW, HOP, BANDS, MFCCS = 16_000, 400, 200, 64, 40
SHORTEST, LONGEST = 24_000, 30_000
LIMIT = 30.0  # dB


def write_speech(count):
    if not shutil.which("espeak-ng"):
        raise ls.Refused("espeak-ng is not installed. Install it, or name a folder of recordings with speech=FOLDER.")
    choose, words = random.Random(0), re.findall("[a-z]{2,}", topics["types"])
    (partial := Path(f"{SPEECH}.partial")).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        voice = "en+" + choose.choice(["m1", "m2", "m3", "m4", "m5", "m6", "m7", "f1", "f2", "f3", "f4", "f5"])
        text = ", ".join(" ".join(choose.choices(words, k=5)) for _ in range(2))
        subprocess.run(["espeak-ng", "-v", voice, "-w", partial / f"{number}.wav", text], check=True)
    partial.rename(SPEECH)


MELS = torch.log1p(torch.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
TRIANGLES = (1 - (MELS[:, None] / MELS[-1] * (BANDS + 1) - torch.arange(1, BANDS + 1)).abs()).relu()
COSINES = torch.cos(torch.pi / BANDS * (torch.arange(BANDS)[:, None] + 0.5) * torch.arange(MFCCS))


def power(sound):
    """Frames by frequencies."""
    return torch.fft.rfft(sound.unfold(0, WINDOW, HOP) * torch.hann_window(WINDOW)).abs().square()


def make_noise(length, rng):
    """Anything from white to brown, with a loudness that drifts."""
    spectrum = np.fft.rfft(rng.standard_normal(length))
    spectrum /= np.maximum(np.fft.rfftfreq(length, 1 / RATE), 100) ** rng.uniform(0, 1)
    loudness = np.interp(np.linspace(0, 4, length), range(5), rng.uniform(0.3, 1, 5))
    return torch.from_numpy(np.fft.irfft(spectrum, length) * loudness).float()


def mix(row, seed=None):
    """With no seed, Lockstep gives one for the row and the epoch."""
    rng = np.random.default_rng(seed)
    length = rng.integers(SHORTEST, LONGEST, endpoint=True)
    start = rng.integers(len(row["audio"]) - length, endpoint=True)
    speech, noise = row["audio"][start : start + length], make_noise(length, rng)
    speech = speech / speech.abs().max().clamp(min=1e-6) * rng.uniform(0.05, 1)
    noise = noise / noise.abs().max() * rng.uniform(0.05, 0.7)
    return {
        "mfcc": (power(speech + noise) @ TRIANGLES + 1e-8).log() @ COSINES,
        "snr": (10 * (power(speech).sum(1) / power(noise).sum(1)).log10()).clamp(-LIMIT, LIMIT),
    }


def fixed_mix(row):
    return mix(row, seed=zlib.crc32(row["audio"].numpy().tobytes()))


class Estimator(nn.Module):
    def __init__(self, width, layers, causal):
        super().__init__()
        self.norm = nn.BatchNorm1d(MFCCS, affine=False)
        outputs = width if causal else 2 * width
        sizes = [MFCCS] + [outputs] * (layers - 1)
        self.forwards = nn.ModuleList(nn.LSTM(size, width, batch_first=True) for size in sizes)
        self.backwards = nn.ModuleList(nn.LSTM(size, width, batch_first=True) for size in sizes if not causal)
        self.head = nn.Linear(outputs, 1)

    def forward(self, mfcc, lengths):
        frames = torch.arange(mfcc.shape[1], device=mfcc.device)
        real = frames < lengths[:, None]
        x = mfcc.index_put([real], self.norm(mfcc[real]))
        # Each row is reversed within its length, so that the backward direction too meets the padding last.
        # A packed sequence gives the same result, but more slowly on a CPU.
        reverse = ((lengths[:, None] - 1 - frames) % mfcc.shape[1])[..., None]
        for layer, lstm in enumerate(self.forwards):
            directions = [lstm(x)[0]]
            if self.backwards:
                directions.append(self.backwards[layer](x.take_along_dim(reverse, 1))[0].take_along_dim(reverse, 1))
            x = torch.cat(directions, 2)
        return LIMIT * self.head(x)[..., 0]


class SNR(ls.Sequence):
    speech: Annotated[str, "a folder of clean recordings"] = SPEECH
    clips: Annotated[int, "how many recordings espeak-ng makes, if the default folder is absent"] = 480
    width: Annotated[int, "units in each direction of a layer"] = 300
    layers: int = 4
    causal: Annotated[bool, "use no later frames"] = False
    inputs = "mfcc"
    targets = "snr"
    loss = "mae"
    metrics = ("mae",)
    train_for = "4ep"
    batch_size = 8
    lr = 2e-3
    clip = 1.0
    monitor = None

    def build_data(self):
        if self.speech == SPEECH and not Path(SPEECH).exists():
            write_speech(self.clips)
        speech = ls.read(self.speech, rate=RATE).select("audio").filter(lambda row: len(row["audio"]) >= LONGEST)
        parts = speech.split(test=0.15)
        return {"train": parts["train"].augment(mix).pad("mfcc", "snr"), "test": parts["test"].map(fixed_mix)}

    def build_model(self):
        return Estimator(self.width, self.layers, self.causal)

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("10step").then(ls.schedules.cosine())

    def eval_step(self, model, batch):
        frames = [snr[:length] for snr, length in zip(batch["snr"], batch["snr_lengths"], strict=True)]
        return {**self.step(model, batch), "snr": ls.Collect(torch.cat(frames))}

    def summarize(self, split, results):
        """The error of always answering with the mean."""
        return {"baseline_mae": (results["snr"] - results["snr"].mean()).abs().mean()}


if __name__ == "__main__":
    ls.main(SNR)
