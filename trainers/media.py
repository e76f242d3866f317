"""Pictures, sounds and texts, for hooks and `summarize` to show in TensorBoard."""

import io
import math
import wave
from typing import Any

import numpy as np
import torch

from lockstep.datasets.errors import Refused


class Medium:
    """A file's suffix and its bytes."""

    suffix: str
    data: bytes


class Image(Medium):
    """A PIL image, or pixels as HW, CHW, or NCHW for a grid: uint8, or other numbers from 0 to 1."""

    suffix = "png"

    def __init__(self, pixels: Any) -> None:
        import PIL.Image

        picture = pixels if isinstance(pixels, PIL.Image.Image) else PIL.Image.fromarray(_grid(pixels))
        picture.save(file := io.BytesIO(), "png", compress_level=1)
        self.data = file.getvalue()


class Audio(Medium):
    """Samples from -1 to 1, with one axis or as channels by samples."""

    suffix = "wav"

    def __init__(self, samples: Any, rate: int) -> None:
        channels = torch.atleast_2d(torch.as_tensor(samples).detach().cpu())
        if channels.ndim > 2 or len(channels) > 8 or not channels.is_floating_point():
            raise Refused(
                f"ls.Audio takes floats as channels by samples, and got {channels.dtype} {list(channels.shape)}."
            )
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((len(channels), 2, rate, 0, "NONE", ""))
            sound.writeframes((channels.float().nan_to_num().clamp(-1, 1) * 32767).round().short().T.numpy().tobytes())
        self.data = file.getvalue()


class Text(Medium):
    """Shown as it is, never as Markdown."""

    suffix = "txt"

    def __init__(self, text: str) -> None:
        self.data = str(text).encode(errors="replace")


def _grid(pixels: Any) -> np.ndarray:
    given = torch.as_tensor(pixels).detach().cpu()
    images = given.reshape(*[1] * (4 - given.ndim), *given.shape)
    if not 2 <= given.ndim <= 4 or images.shape[1] not in (1, 3, 4) or not given.numel():
        raise Refused(
            f"ls.Image takes HW, CHW or NCHW, with 1, 3 or 4 channels, and got the shape {list(given.shape)}."
        )
    if images.dtype != torch.uint8:
        images = (images.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    across = math.ceil(math.sqrt(len(images)))
    images = torch.cat([images, images.new_zeros(-len(images) % across, *images.shape[1:])])
    grid = images.unflatten(0, (-1, across)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return grid.squeeze(2).contiguous().numpy()
