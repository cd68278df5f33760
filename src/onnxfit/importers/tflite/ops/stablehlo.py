"""The StableHLO operators that converters leave, and the builtins that they are lowered to."""

from collections.abc import Sequence

import numpy as np

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin, renames

renames(
    {
        "STABLEHLO_ADD": "Add",
        "STABLEHLO_MAXIMUM": "Max",
        "STABLEHLO_MINIMUM": "Min",
        "STABLEHLO_MULTIPLY": "Mul",
    }
)

# How to combine two values, and how to combine along an axis. Booleans count as 0 and 1.
_SUM, _PRODUCT = ("Add", "ReduceSum"), ("Mul", "ReduceProd")
_LEAST, _MOST = ("Min", "ReduceMin"), ("Max", "ReduceMax")
_COMBINERS = {
    "ADD": _SUM,
    **dict.fromkeys(["MUL", "MULTIPLY"], _PRODUCT),
    **dict.fromkeys(["MINIMUM", "ALL", "AND", "LOGICAL_AND"], _LEAST),
    **dict.fromkeys(["MAXIMUM", "ANY", "OR", "LOGICAL_OR"], _MOST),
}


@builtin("DILATE", stored=True)
def dilate(b: Context, x: Value, factors: Value, fill: Value) -> Value:
    return _dilated(b, b.widened(x), b.static(factors, "factors"), _scalar(b, fill))


@builtin("STABLEHLO_PAD", stored=True)
def pad(
    b: Context,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[int],
    edge_padding_high: Sequence[int],
    interior_padding: Sequence[int],
) -> Value:
    fill = _scalar(b, fill)
    x = _dilated(b, b.widened(x), [gap + 1 for gap in interior_padding], fill)
    return _padded(b, x, [*edge_padding_low, *edge_padding_high], fill)


@builtin("REDUCE_WINDOW", stored=True)
def reduce_window(
    b: Context, x: Value, start: Value, *window: Value, reduce_function: str
) -> Value:
    sizes, strides, dilations = (b.static(part, "a window") for part in window)
    combiner = _combiner(b, reduce_function)
    return _windows(b, b.widened(x), _scalar(b, start), combiner, sizes, strides, dilations)


@builtin("STABLEHLO_REDUCE_WINDOW", stored=True)
def padded_reduce_window(
    b: Context,
    x: Value,
    start: Value,
    *,
    body_subgraph_index: int,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] = (),
    base_dilations: Sequence[int] = (),
    window_dilations: Sequence[int] = (),
    padding: Sequence[int] = (),
) -> Value:
    start, ones = _scalar(b, start), [1] * len(window_dimensions)
    x = _dilated(b, b.widened(x), base_dilations, start)
    x = _padded(b, x, [*padding[::2], *padding[1::2]], start)
    combiner = _combiner(b, body_name(b, body_subgraph_index))
    window = window_dimensions, window_strides or ones, window_dilations or ones
    return _windows(b, x, start, combiner, *window)


def _scalar(b: Context, value: Value) -> Value:
    return b.widened(b.reshape(value, []))


def body_name(b: Context, index: int) -> str:
    """Name what a subgraph does with its two scalars."""
    operators = b.translator.source.subgraphs[index].operators
    return " and ".join(operator.name.removeprefix("STABLEHLO_") for operator in operators)


def _combiner(b: Context, name: str) -> tuple[str, str]:
    if name not in _COMBINERS:
        raise b.unsupported(f"that combines by {name or 'nothing'}")
    return _COMBINERS[name]


def _dilated(b: Context, x: Value, factors: Sequence[int], fill: Value) -> Value:
    """Put ``factor - 1`` elements between neighbours, along each axis."""
    for axis, factor in enumerate(factors):
        if factor > 1:
            runs = b.Pad(b.Unsqueeze(x, [axis + 1]), [0, factor - 1], fill, b.vector(axis + 1))
            joined = b.Reshape(runs, b.vector([0] * axis, -1, b.sizes(x, axis + 1)))
            x = b.Slice(joined, [0], [1 - factor], [axis])
    return x


def _padded(b: Context, x: Value, pads: Sequence[int], fill: Value) -> Value:
    """Pad before cropping, since a negative amount may reach into what the other end adds."""
    for amounts in (np.maximum(pads, 0), np.minimum(pads, 0)):
        if amounts.any():
            x = b.Pad(x, amounts.tolist(), fill)
    return x


def _windows(
    b: Context, x: Value, start: Value, combiner: tuple[str, str], *window: Sequence[int]
) -> Value:
    """A box reduces one axis at a time."""
    pairwise, along = combiner
    axes = zip(b.dims(x), *window, strict=True)
    for axis, (length, size, stride, dilation) in enumerate(axes):
        if size == stride == 1:
            continue
        if length is None:
            raise b.unsupported("along an axis of dynamic size")
        firsts = np.arange(0, length - (size - 1) * dilation, stride, dtype=np.int64)
        members = b.Gather(x, firsts[:, None] + dilation * np.arange(size), axis=axis)
        x = b.op(along, members, axes=[axis + 1], keepdims=0)
    return b.op(pairwise, x, start)
