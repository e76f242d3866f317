"""Turns the bytes of an image or a sound into an array. Each raises on whatever it cannot decode whole."""

import io
import warnings
from collections.abc import Mapping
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
        from PIL import Image, ImageOps

        image, size = _open_image(data), _width_first(self.size)
        if size:
            image.draft(None, (max(size),) * 2)  # A JPEG decodes far sooner at a half, a quarter or an eighth.
        if _orientation(image) != 1:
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
class MaskDecoder:
    """Gives int64 HW, turned and cut as `ImageDecoder` does its picture, and with no two values ever blended."""

    size: int | tuple[int, int] | None
    values: Mapping[Any, int]
    """The index for a stored number or colour. Other numbers stay."""

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping) or not all(
            isinstance(index, int) and np.shape(stored) in ((), (3,)) and np.asarray(stored).dtype.kind in "iu"
            for stored, index in self.values.items()
        ):
            raise Refused(
                f"mask_values={self.values!r:.80} is not valid. Give an index for each stored number or colour, like "
                "{255: 1} or {(0, 0, 0): 0, (255, 0, 0): 1}."
            )

    def __call__(self, data: bytes) -> np.ndarray:
        from PIL import Image, ImageOps

        image, size = _open_image(data), _width_first(self.size)
        if image.format in ("JPEG", "MPO") or image.mode == "F":
            raise Refused("a JPEG or floats hold no exact indices of classes. Save the masks as PNG")
        image = ImageOps.exif_transpose(image) if _orientation(image) != 1 else image
        if size and image.size != size:
            image = ImageOps.fit(image, size, Image.Resampling.NEAREST)
        by_colour = any(isinstance(stored, tuple) for stored in self.values)
        if len(image.getbands()) == 1 and not by_colour:
            pixels = np.asarray(image).astype(np.int64)
        else:
            pixels = np.asarray(image.convert("RGB")).astype(np.int64) @ np.array([1 << 16, 1 << 8, 1], np.int64)
            by_colour = True
        found, places = np.unique(pixels, return_inverse=True)
        indices = [self._of_colour(value) if by_colour else self.values.get(value, value) for value in found.tolist()]
        mask: np.ndarray = np.array(indices, np.int64)[places].reshape(pixels.shape)
        return mask

    def _of_colour(self, packed: int) -> int:
        colour = tuple(packed.to_bytes(3))
        if colour in self.values:
            return self.values[colour]
        if len(set(colour)) > 1:
            raise Refused(f"it has the colour {colour}. Give each its index, as in mask_values={{{colour}: 1}}")
        return self.values.get(colour[0], colour[0])


def upright_size(data: bytes) -> tuple[int, int] | None:
    """A picture's width and height from its header, or None if that cannot be read."""
    try:
        image = _open_image(data)
        # Pillow reports a TIFF's size as it will be once upright.
        is_turned = image.format != "TIFF" and _orientation(image) > 4
    except Exception:  # Its decoder says what is wrong.
        return None
    return (image.height, image.width) if is_turned else (image.width, image.height)


def _open_image(data: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("it is in no format that Pillow knows" if data else "it is empty or missing") from None
    except Image.DecompressionBombError:
        image = None
    if image is None or image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
    return image


def _orientation(image: Any) -> Any:
    return image.getexif().get(_ORIENTATION, 1) if "exif" in image.info or image.format == "TIFF" else 1


def _width_first(size: int | tuple[int, int] | None) -> Any:
    return (size, size) if isinstance(size, int) else size and tuple(size[::-1])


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
