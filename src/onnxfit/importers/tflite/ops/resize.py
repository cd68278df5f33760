"""Resizing images, to the very pixels that LiteRT picks.

Nearest-neighbour coordinates often fall exactly between two pixels, where float rounding decides.
LiteRT multiplies by in/out and ONNX divides by out/in, so they can decide differently. Where sizes
are known, the two index maps are compared, and Gather serves if no Resize has LiteRT's.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from onnxfit.graph.constants import constant
from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.registry import builtin

MOST_PIXELS_A_SIDE = 1 << 24  # Past this, float32 cannot count them.

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "ceil": np.ceil,
}
_MODES = ("asymmetric", "half_pixel", "align_corners")


@builtin("RESIZE_BILINEAR")
def resize_bilinear(
    b: Context,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    x = b.cast(x, FLOAT)
    return _resize(b, x, size, "linear", _mode(align_corners, half_pixel_centers), None)


@builtin("RESIZE_NEAREST_NEIGHBOR", stored=True)
def resize_nearest_neighbor(
    b: Context,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    fixed_point: bool = True,
) -> Value:
    """No file sets ``fixed_point``: LiteRT has such a kernel, and TensorFlow has none."""
    mode = _mode(align_corners, half_pixel_centers)
    natural = mode, "floor" if mode == "asymmetric" else "round_prefer_ceil"
    old = [length for length in b.dims(x)[1:3] if length is not None]
    new = constant(size)
    if new is None or len(old) < 2:
        if align_corners and half_pixel_centers:
            raise b.unsupported("with dynamic sizes, align_corners and half_pixel_centers")
        return _resize(b, b.widened(x), size, "nearest", *natural)
    pairs = list(zip(old, new.ravel().tolist(), strict=True))
    if not all(0 < length <= MOST_PIXELS_A_SIDE for pair in pairs for length in pair):
        raise ValueError(f"each side has to be from 1 to {MOST_PIXELS_A_SIDE:,} pixels")
    is_fixed_point = fixed_point and b.output.dtype.bitwidth == 8 and mode == "asymmetric"
    maps = [_litert_map(*pair, align_corners, half_pixel_centers, is_fixed_point) for pair in pairs]
    if found := _matching_attributes(pairs, maps, natural):
        return _resize(b, b.widened(x), size, "nearest", *found)
    for axis, (length, indices) in enumerate(zip(old, maps, strict=True), 1):
        if not np.array_equal(indices, np.arange(length)):
            x = b.Gather(x, indices, axis=axis)
    return x


def _mode(align_corners: bool, half_pixel_centers: bool) -> str:
    if align_corners:
        return "align_corners"
    return "half_pixel" if half_pixel_centers else "asymmetric"


def _resize(b: Context, x: Value, size: Value, kind: str, mode: str, rounding: str | None) -> Value:
    """Add one Resize, in the most widely supported form that says exactly this."""
    settings = {"mode": kind, "coordinate_transformation_mode": mode, "nearest_mode": rounding}
    batch, height, width, channels = b.dims(x)
    if batch is not None and channels is not None:
        y = b.Resize(b.channels_first(x), sizes=b.vector(batch, channels, size), **settings)
    elif scales := _scales([height, width], constant(size), may_nudge=kind == "linear"):
        y = b.Resize(b.channels_first(x), scales=[1.0, 1.0, *scales], **settings)
    elif b.input(0).is_quantized:
        # ONNX Runtime breaks a Resize with axes if it can cancel Transposes around it, and it puts
        # such Transposes around integer convolutions.
        x = b.channels_first(x)
        y = b.Resize(x, sizes=b.vector(b.sizes(x, 0, 2), size), **settings)
    else:
        return b.Resize(x, sizes=b.vector(size), axes=[1, 2], **settings)
    return b.transpose(y, [0, 2, 3, 1])


def _scales(old: Sequence[int | None], new: Array | None, may_nudge: bool) -> list[float] | None:
    """Return scales that floor to the new sizes. The next float up is no error in a blend."""
    if new is None:
        return None
    scales = []
    for before, after in zip(old, new.ravel().tolist(), strict=True):
        if not before:
            return None
        scale = np.float32(after) / np.float32(before)
        if may_nudge and float(scale) * before < after:
            scale = np.nextafter(scale, np.float32(np.inf))
        if not int(float(scale) * before) == int(scale * np.float32(before)) == after:
            return None
        scales.append(float(scale))
    return scales


def _matching_attributes(
    pairs: Sequence[tuple[int, int]], maps: Sequence[Array], natural: tuple[str, str]
) -> tuple[str, str] | None:
    """Find a Resize with these maps: in exact arithmetic too if there is one, for every runtime."""
    candidates = [natural, *product(_MODES, _ROUNDINGS)]
    for types in ((np.float32, np.float64), (np.float32,)):
        for candidate in candidates:
            if all(
                np.array_equal(indices, _onnx_map(*pair, *candidate, kind))
                for pair, indices in zip(pairs, maps, strict=True)
                for kind in types
            ):
                return candidate
    return None


def _litert_map(old: int, new: int, aligned: bool, centred: bool, is_fixed_point: bool) -> Array:
    """Return the source index of each output pixel, as LiteRT's default kernel computes it."""
    if is_fixed_point:
        step = (old << 16) // new + 1
        return np.asarray(np.minimum(np.arange(new) * step >> 16, old - 1))
    less = int(aligned and new > 1)
    scale = np.float32(old - less) / np.float32(new - less)
    position = (np.arange(new, dtype=np.float32) + np.float32(0.5 * centred)) * scale
    return np.minimum(position.astype(np.float64) + 0.5 * aligned, old - 1).astype(np.int64)


def _onnx_map(old: int, new: int, mode: str, rounding: str, kind: type[np.floating]) -> Array:
    """Return a Resize's source indices: ONNX Runtime's in float32, and exact ones in float64."""
    index = np.arange(new, dtype=kind)
    centre = kind(0.5 * (mode == "half_pixel"))
    if mode == "align_corners":
        position = index * kind(old - 1) / kind(max(new - 1, 1))
    elif kind is np.float32:
        position = (index + centre) / (kind(new) / kind(old)) - centre
    else:
        position = (index + centre) * old / new - centre
    return np.clip(_ROUNDINGS[rounding](position.astype(np.float64)), 0, old - 1)
