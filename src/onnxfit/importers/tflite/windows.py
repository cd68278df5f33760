"""TFLite's SAME and VALID padding, for operators that slide a window over a channels-first value.

SAME gives ``ceil(size / stride)`` outputs, and puts the odd pixel of padding at the end.
"""

from collections.abc import Sequence
from typing import Any

from onnxfit.importers.tflite.context import Context, Value

Padding = str | list[int]
"""SAME, VALID, or amounts in ONNX's order."""


def padded(
    b: Context,
    x: Value,
    padding: Padding,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int] | None = None,
    fill: float = 0.0,
) -> tuple[Value, dict[str, Any]]:
    """Return the input and the attributes for a Conv or a pool.

    The input gets a Pad node only if its size is dynamic and ``auto_pad`` cannot serve.
    """
    extents = _extents(kernel, dilations)
    if min(*extents, *strides) < 1:
        raise ValueError("its window, stride and dilation have to be positive")
    is_dilated = extents != list(kernel)
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if is_dilated:
        attributes["dilations"] = dilations
    if isinstance(padding, list):
        return x, attributes | {"pads": padding}
    if padding == "VALID":
        return x, attributes
    totals = [_total(*axis) for axis in zip(b.dims(x)[2:], extents, strides, strict=True)]
    known = [total for total in totals if total is not None]
    if len(known) == len(totals):
        pads = [total // 2 for total in known] + [total - total // 2 for total in known]
        return x, attributes | {"pads": pads if any(pads) else None}
    # ONNX Runtime refuses auto_pad with dilation, and lets it go negative under a small window.
    if not is_dilated and all(map(int.__ge__, extents, strides, strict=False)):
        return x, attributes | {"auto_pad": "SAME_UPPER"}
    before, after = same_padding(b, b.sizes(x, 2), extents, strides)
    return b.Pad(x, b.vector([0, 0], before, [0, 0], after), fill), attributes


def same_padding(
    b: Context, sizes: Value, extents: Sequence[int], strides: Sequence[int]
) -> tuple[Value, Value]:
    """Return what SAME puts before and after some axes, from their sizes at run time."""
    last = b.Mod(b.Sub(sizes, 1), list(strides))
    total = b.Max(b.Sub([extent - 1 for extent in extents], last), 0)
    return (before := b.Div(total, 2)), b.Sub(total, before)


def transposed_convolution(
    b: Context,
    x: Value,
    weights: Value,
    bias: Value | None,
    sizes: Sequence[int] | Value,
    strides: Sequence[int],
    dilations: Sequence[int] | None = None,
    group: int | None = None,
) -> Value:
    """Add a ConvTranspose on operands in ONNX's layout, with the given spatial output sizes.

    The padding follows from those: the full result loses its excess evenly, the odd pixel last.
    """
    kernel = b.fixed_dims(weights)[2:]
    extents, given = _extents(kernel, dilations), b.dims(x)[2:]
    settings: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    settings["group"] = group
    if not isinstance(sizes, Value) and None not in given:
        excess = [
            (have - 1) * stride + extent - size
            for have, stride, extent, size in zip(
                b.fixed_dims(x, 2), strides, extents, sizes, strict=True
            )
        ]
        cut = [max(n, 0) for n in excess]
        pads = [n // 2 for n in cut] + [n - n // 2 for n in cut]
        extra = [max(-n, 0) for n in excess]
        settings |= {"pads": pads, "output_padding": extra if any(extra) else None}
        return b.ConvTranspose(x, weights, bias, **settings)
    extra = [stride - 1 for stride in strides]
    whole = b.ConvTranspose(x, weights, bias, output_padding=extra, **settings)
    wanted = b.vector(sizes)
    start = b.Div(b.Max(b.Sub(b.Sub(b.sizes(whole, 2), extra), wanted), 0), 2)
    return b.Slice(whole, start, b.Add(start, wanted), list(range(2, 2 + len(kernel))))


def _extents(kernel: Sequence[int], dilations: Sequence[int] | None) -> list[int]:
    steps = dilations or [1] * len(kernel)
    return [(size - 1) * step + 1 for size, step in zip(kernel, steps, strict=True)]


def _total(size: int | None, extent: int, stride: int) -> int | None:
    """Return the padding of one axis, unless it depends on a size that is dynamic."""
    if size is None:
        return extent - 1 if 1 in (stride, extent) else None
    return max(extent - 1 - (size - 1) % stride, 0)
