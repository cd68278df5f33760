"""Image files as pixels, and the ``--image`` text that says how to normalise them."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from onnxfit.errors import InputError, UsageError
from onnxfit.graph.tensors import Array

MOST_PIXELS = 80_000_000
IMAGE_EXAMPLES = (
    "--image range=0,1, --image range=-1,1, --image imagenet or "
    "--image 'mean=104,117,123 std=57.4 bgr'"
)

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_NOT_DECODED = ("EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR")
"""Pillow only recognises these, or hands them to another program."""


@dataclass(frozen=True)
class Normalization:
    """``(pixel * scale - mean) / std``, for pixels to 255. Each is one number or one a channel."""

    scale: tuple[float, ...] = (1.0,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    @classmethod
    def parse(cls, text: str) -> Normalization:
        """Read words such as ``scale=1/255 mean=0.5 std=0.5 bgr``. A later word wins."""
        result = cls()
        for word in re.sub(r"\s*([,=])\s*", r"\1", text.lower()).replace(";", " ").split() or [""]:
            key, _, numbers = word.partition("=")
            match key, _numbers(word, numbers) if numbers else ():
                case "rgb" | "bgr", ():
                    result = replace(result, bgr=key == "bgr")
                case "imagenet", ():
                    result = cls(
                        (1 / 255,), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), result.bgr
                    )
                case "range", (low, high):
                    result = cls(((high - low) / 255,), (-low,), bgr=result.bgr)
                case "scale", (_, *_) as values:
                    result = replace(result, scale=values)
                case "mean", (_, *_) as values:
                    result = replace(result, mean=values)
                case "std", (_, *_) as values if all(values):
                    result = replace(result, std=values)
                case _:
                    raise _not_understood(word)
        return result

    def apply(self, pixels: Array) -> Array:
        """Normalise pixels whose last axis is the colour. Numbers are in the model's order."""
        channels = pixels.shape[-1]
        for numbers in (self.scale, self.mean, self.std):
            if len(numbers) not in (1, channels):
                raise UsageError(
                    f"--image gives {len(numbers)} numbers where the model has {channels} channels"
                )
        if self.bgr and channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        return np.asarray((pixels * np.array(self.scale) - self.mean) / self.std, np.float32)


def _numbers(word: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(_number(*part.split("/", 1)) for part in text.split(","))
    except ValueError, ZeroDivisionError:
        raise _not_understood(word) from None


def _number(numerator: str, denominator: str = "1") -> float:
    if not math.isfinite(number := float(numerator) / float(denominator)):
        raise ValueError(number)
    return number


def _not_understood(word: str) -> UsageError:
    return UsageError(
        f"--image does not understand {word!r}; it takes range=LOW,HIGH, scale=, mean=, std=, "
        f"imagenet, rgb and bgr, as in {IMAGE_EXAMPLES}"
    )


@cache
def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


@cache
def image_suffixes() -> set[str]:
    from PIL import Image

    return {end for end, name in Image.registered_extensions().items() if name in _formats()}


def is_image(path: Path) -> bool:
    try:
        read_image(path, 3, 1, 1)
    except InputError:
        return False
    return True


def read_image(path: Path, channels: int, height: int | None, width: int | None) -> Array:
    """Return upright pixels from 0 to 255, as height by width by channels.

    With one size left open the picture keeps its proportions, and with both it keeps its size.
    """
    from PIL import Image, ImageOps

    too_large = f"it has more than the limit of {MOST_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # Of damaged EXIF, and of size.
            with Image.open(path, formats=_formats()) as stored:
                if stored.width * stored.height > MOST_PIXELS:
                    raise InputError(too_large)
                if height and width:  # A photograph decodes much faster at a fraction of its size.
                    stored.draft(None, (2 * max(height, width),) * 2)
                picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
            picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
        if picture.mode == "F" and np.asarray(picture).max() <= 1:
            picture = picture.point(lambda value: value * 255)
        if picture.has_transparency_data:
            picture = picture.convert("RGBA")
            if channels < 4:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
        picture = picture.convert(_MODES[channels])
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except InputError, MemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - each of its decoders fails in its own way.
        raise InputError(f"it is a damaged image: {error}") from None
    factor = height / picture.height if height else width / picture.width if width else 1
    size = (
        width or max(round(picture.width * factor), 1),
        height or max(round(picture.height * factor), 1),
    )
    picture = picture.resize(size, Image.Resampling.BILINEAR)
    return np.asarray(picture).reshape(size[1], size[0], channels)
