"""Turns the bytes of an image or a sound into an array. Each raises on whatever it cannot decode whole."""

import io
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from lockstep.datasets.columns import MOST_ROW_BYTES
from lockstep.datasets.errors import Refused

MOST_PIXELS = 80_000_000

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
AUDIO_SUFFIXES = (".aac", ".aif", ".aiff", ".au", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav")

# Pillow would otherwise try every format on any file, EPS among them, which runs Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_ORIENTATION = 0x0112


def need(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise Refused(f"Reading {extra} needs {module}. Install Lockstep with its extra [{extra}].") from None


@dataclass(frozen=True)
class ImageDecoder:
    """Gives uint8 CHW, upright. A size is reached by scaling until it is covered, and cropping the middle."""

    size: int | tuple[int, int] | None
    channels: int

    def __post_init__(self) -> None:
        sides = [1, 1] if self.size is None else [self.size] * 2 if isinstance(self.size, int) else list(self.size)
        if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise Refused(f"size={self.size!r} is not valid. Give a number of pixels, or (height, width).")
        if sides[0] * sides[1] > MOST_PIXELS or self.channels not in (1, 3, 4):
            raise Refused(f"An image has 1, 3 or 4 channels, and at most {MOST_PIXELS:,} pixels.")

    def __call__(self, data: bytes) -> np.ndarray:
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            with warnings.catch_warnings(action="ignore"):
                image: Any = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        except UnidentifiedImageError:
            raise ValueError("it is in no format that Pillow knows" if data else "it is empty or missing") from None
        except Image.DecompressionBombError:
            image = None
        if image is None or image.width * image.height > MOST_PIXELS:
            raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
        size: Any = (self.size, self.size) if isinstance(self.size, int) else self.size and tuple(self.size[::-1])
        if size:
            image.draft(None, (max(size),) * 2)  # A JPEG decodes far sooner at a half, a quarter or an eighth.
        if ("exif" in image.info or image.format == "TIFF") and image.getexif().get(_ORIENTATION, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
            values = np.asarray(image)
            values = values >> 8 if image.mode != "I" or image.format in ("PNG", "PPM") else values
            if values.min() < 0 or values.max() > 0xFF:
                raise ValueError("it holds 32-bit values, which have no range to scale to 8 bits")
            image = Image.fromarray(values.astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("it holds floating-point values, which have no range to scale to 8 bits")
        elif "transparency" in image.info:
            image = image.convert("RGBA")
        mode = {1: "L", 3: "RGB", 4: "RGBA"}[self.channels]
        image = image if image.mode == mode else image.convert(mode)
        if size and image.size != size:
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        planes = b"".join(image.tobytes("raw", band) for band in mode)
        return np.frombuffer(planes, np.uint8).reshape(self.channels, image.height, image.width)


@dataclass(frozen=True)
class AudioDecoder:
    """Gives float32 samples of one channel, the mean of all. Without `resample`, another rate is an error."""

    rate: int
    resample: bool

    def __call__(self, data: bytes) -> np.ndarray:
        with open_sound(data) as sound:
            rate, frames = sound.samplerate, sound.frames
            if 4 * frames * max(sound.channels, self.rate / rate) > MOST_ROW_BYTES:
                raise ValueError(f"it takes more than the limit of {MOST_ROW_BYTES >> 20} MiB")
            if rate != self.rate and not self.resample:
                raise Refused(f"its rate is {rate} Hz, and that of the first is {self.rate} Hz. Give rate= to resample")
            samples: np.ndarray = sound.read(dtype="float32", always_2d=True).mean(1)
        # libsndfile reads a WAV file that is cut short as if it were whole. A recorder that streams writes no size.
        declared = int.from_bytes(data[4:8], "little") if data[:4] == b"RIFF" else 0
        if len(data) < declared < 0x7FFF0000 or (len(samples) < frames and sound.format != "MP3"):
            raise ValueError("it ends too soon")
        return samples if rate == self.rate else need("soxr", "audio").resample(samples, rate, self.rate)


def open_sound(data: bytes) -> Any:
    soundfile = need("soundfile", "audio")
    try:
        return soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string.rstrip(".")) from None
