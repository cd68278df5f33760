"""Turning an image file into the value of an input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.errors import InputError, UsageError
from onnxfit.graph.tensors import Array
from onnxfit.options import listing
from onnxfit.samples.generated.roles import Kind, channel_axis
from onnxfit.samples.generated.values import as_type
from onnxfit.samples.given.images import IMAGE_EXAMPLES, Normalization, read_image
from onnxfit.samples.inputs import InputSpec


def picture_feed(path: Path, spec: InputSpec, image: Normalization | None) -> Array:
    """Return a picture in an input's layout, size and type."""
    sizes = [axis.size for axis in spec.axes]
    colours = channel_axis(sizes)
    if colours is None:  # A greyscale picture with no axis of colours.
        pixels = _normalised(read_image(path, 1, *sizes[-2:]), spec, image)[..., 0]
    else:
        height, width = [size for at, size in enumerate(sizes) if at != colours][-2:]
        pixels = _normalised(read_image(path, sizes[colours] or 3, height, width), spec, image)
        pixels = np.moveaxis(pixels, -1, colours - len(sizes))
    batch = [size or 1 for size in sizes[: len(sizes) - pixels.ndim]]
    return as_type(np.broadcast_to(pixels, (*batch, *pixels.shape)), spec)


def image_input(specs: Sequence[InputSpec]) -> InputSpec:
    needed = [spec for spec in specs if not (spec.has_default or spec.is_state)]
    takers = [spec for spec in needed if spec.role.kind is Kind.IMAGE]
    # Of a picture and its mask, the picture is the one in colour.
    takers = [spec for spec in takers if any(axis.size == 3 for axis in spec.axes[-3:])] or takers
    if not takers and len(needed) == 1 and _is_plane(needed[0]):
        takers = needed
    if len(takers) != 1:
        problem = "several inputs take images" if takers else "no input has the shape of one"
        raise InputError(
            f"it is an image, but {problem}: the model expects "
            f"{listing([str(spec) for spec in needed])}; save named arrays with numpy.savez"
        )
    return takers[0]


def _is_plane(spec: InputSpec) -> bool:
    sizes = [axis.size for axis in spec.axes]
    is_square = len(sizes) == 3 and sizes[1] is not None and sizes[1] == sizes[2]
    return is_square and spec.role.kind is not Kind.TOKENS


def _normalised(pixels: Array, spec: InputSpec, image: Normalization | None) -> Array:
    if not spec.dtype.is_integer():
        if image is None:
            raise UsageError(
                f"the input {spec.name!r} takes floats, and no preprocessor_config.json beside the "
                f"model says how pixels become those; say so with {IMAGE_EXAMPLES}"
            )
        return image.apply(pixels)
    if image is None or image == Normalization(bgr=image.bgr):
        raw = (image or Normalization()).apply(pixels)
        return raw - 128 if spec.dtype == ir.DataType.INT8 else raw
    scale, zero_point = next(filter(None, (use.quantization for use in spec.uses)), (1, 0))
    return (image.apply(pixels) / scale + zero_point).clip(spec.dtype.min, spec.dtype.max)
