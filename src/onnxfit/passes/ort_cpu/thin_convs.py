"""A convolution with few channels fills a small part of each vector, so do several pixels at once.

A tile of output pixels becomes channels of one convolution with a larger stride. Its kernel holds
a shifted copy of the weights for each pixel of the tile. Then the tiles are laid out again.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, scalar
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.ort_cpu.blocks import BLOCK, whole_blocks
from onnxfit.passes.ort_cpu.guards import where_finite
from onnxfit.passes.ort_cpu.integer.signed_weights import INPUT_STEP
from onnxfit.passes.ort_cpu.operands import (
    PICTURE_CHANNELS,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    byte_dequantizer,
    change_outputs,
    has_channel_bias,
    has_qdq_opset,
    is_float_conv,
    is_ordinary_conv,
    scale_axis,
    zero_points,
)
from onnxfit.passes.rewrite import (
    copy_node,
    discard,
    first,
    is_private,
    kind,
    substitute,
    take_name,
)
from onnxfit.passes.simplify.qdq.groups import is_per_tensor

_FEWEST_PIXELS = 256
_SIDES = (1, 2, 4, 8, 16, 32)
_LEAST_GAIN = 1.5
_LAYOUT_COST = 100  # Putting one element in its place takes as long as this many multiply-adds.
_PENALTIES = {BLOCK: 1.6, 2 * BLOCK: 1.15}  # With few outputs, each loaded input does little work.
_INTEGER_OUTPUTS, _INTEGER_TILE = 64, 4
"""An integer kernel copies a patch for each pixel, which dominates with few input channels."""


@dataclass(frozen=True)
class _Axis:
    """One spatial axis of a convolution, with ``tile`` outputs computed at once."""

    size: int
    outputs: int
    kernel: int
    stride: int
    begin: int
    tile: int = 1

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / self.tile)

    @property
    def span(self) -> int:
        return self.kernel + (self.tile - 1) * self.stride

    @property
    def end(self) -> int:
        reach = (self.tiles - 1) * self.tile * self.stride + self.span
        return max(0, reach - self.begin - self.size)

    def tiled(self, tile: int) -> _Axis:
        return _Axis(self.size, self.outputs, self.kernel, self.stride, self.begin, tile)


def fold_pixels(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    shape, axes = static_shape(conv.inputs[1]), _axes(conv)
    if shape is None or axes is None or not has_qdq_opset(model):
        return None
    tail = _fused_tail(conv)
    if is_float_conv(conv):
        rows, columns = _float_tile(axes, *shape[:2])
    elif _is_integer_conv(conv) and kind(tail[-1]) == "QuantizeLinear":
        rows, columns = axes[0], axes[1].tiled(_integer_tile(axes[1].stride, *shape[:2]))
    else:
        return None
    if rows.tile == columns.tile == 1:
        return None

    def by_tiles(end: ir.Node) -> ir.Value:
        tiles = _tiled_conv(model, conv, end, rows, columns)
        for node in tail[1:]:
            tiles = copy_node(model, node, end, tiles)
        return _lay_out(Builder(model, before=end), tiles, rows, columns, shape[0])

    result = where_finite(model, tail, by_tiles)
    substitute(model, tail[-1], take_name(model, result, tail[-1].outputs[0]))
    discard([conv])
    return conv.outputs[0]


def _axes(conv: ir.Node) -> tuple[_Axis, _Axis] | None:
    shapes = [dims(value) or () for value in (first(conv), conv.outputs[0], conv.inputs[1])]
    sizes = [size for shape in shapes if len(shape) == 4 for size in shape[2:] if size]
    if len(sizes) != 6 or sizes[2] * sizes[3] < _FEWEST_PIXELS or not is_ordinary_conv(conv):
        return None
    strides, pads = attribute(conv, "strides", [1, 1]), attribute(conv, "pads", [0, 0])
    rows, columns = (
        _Axis(sizes[i], sizes[2 + i], sizes[4 + i], strides[i], pads[i]) for i in (0, 1)
    )
    return rows, columns


def _fused_tail(conv: ir.Node) -> list[ir.Node]:
    """Return a Conv, and the activation and quantisation that its kernel would absorb."""
    tail = [conv]
    for op_types in (("Relu", "Clip"), ("QuantizeLinear",)):
        output = tail[-1].outputs[0]
        reader = output.consumers()[0] if is_private(output) else None
        if reader is None or kind(reader) not in op_types or reader.graph is not conv.graph:
            continue
        has_scalars = all(each is None or scalar(each) is not None for each in reader.inputs[1:])
        if has_scalars and (reader.op_type != "QuantizeLinear" or is_per_tensor(reader)):
            tail.append(reader)
    return tail


def _is_integer_conv(conv: ir.Node) -> bool:
    weights = byte_dequantizer(conv.inputs[1])
    if weights is None or not has_channel_bias(conv):
        return False
    zeros = zero_points(weights)
    return zeros is not None and not np.ptp(zeros) and scale_axis(weights) in (None, 0)


def _integer_tile(stride: int, outputs: int, inputs: int) -> int:
    if inputs > PICTURE_CHANNELS:
        return 1
    tile = max(1, min(_INTEGER_TILE, _INTEGER_OUTPUTS // outputs))
    # A tile that steps by whole groups of inputs can then be read in those groups.
    return tile + -tile % (INPUT_STEP // math.gcd(INPUT_STEP, stride * inputs))


def _float_tile(axes: tuple[_Axis, _Axis], outputs: int, inputs: int) -> tuple[_Axis, _Axis]:
    def cost(choice: tuple[_Axis, _Axis]) -> float:
        rows, columns = choice
        filters = whole_blocks(outputs * rows.tile * columns.tile)
        work = filters * inputs * rows.span * columns.span * rows.tiles * columns.tiles
        return work * _PENALTIES.get(filters, 1)

    if outputs >= BLOCK:
        return axes
    choices = [
        (axes[0].tiled(height), axes[1].tiled(width))
        for height, width in itertools.product(_SIDES, _SIDES)
        if outputs * height * width <= 4 * BLOCK
    ]
    best = min(choices, key=cost)
    layout = _LAYOUT_COST * outputs * axes[0].outputs * axes[1].outputs
    return best if (cost(best) + layout) * _LEAST_GAIN <= cost(axes) else axes


def _tiled_conv(
    model: ir.Model, conv: ir.Node, before: ir.Node, rows: _Axis, columns: _Axis
) -> ir.Value:
    tiles = copy_node(
        model,
        conv,
        before,
        kernel_shape=None,
        strides=[axis.stride * axis.tile for axis in (rows, columns)],
        pads=[rows.begin, columns.begin, rows.end, columns.end],
    )
    node = tiles.producer()
    assert node is not None
    dequantize = byte_dequantizer(conv.inputs[1])
    zeros = None if dequantize is None else zero_points(dequantize)

    def spread(b: Builder, value: ir.Value) -> ir.Value:
        if len(static_shape(value) or ()) == 1:
            # Zero points stay constants, which later rewrites can read.
            numbers, count = constant(value), rows.tile * columns.tile
            return b.Tile(value, [count]) if numbers is None else b.const(np.tile(numbers, count))
        return _shifted_kernels(b, value, rows, columns, 0 if zeros is None else int(zeros.flat[0]))

    for index in (1, 2):
        change_outputs(model, node, index, spread)
    return tiles


def _shifted_kernels(
    b: Builder, weights: ir.Value, rows: _Axis, columns: _Axis, zero: int
) -> ir.Value:
    """Return [tile rows * tile columns * outputs, inputs, spans], as nodes: it is mostly zeros."""
    kernels = b.Pad(weights, [0, 0, 1, 1, 0, 0, 1, 1], zero)
    for position, axis in ((3, columns), (2, rows)):
        starts = np.arange(axis.tile, dtype=np.int32)[:, None] * axis.stride
        taps = b.Sub(np.arange(1, axis.span + 1, dtype=np.int32), starts)
        kernels = b.Gather(kernels, b.Clip(taps, 0, axis.kernel + 1), axis=position)
    inputs = (static_shape(weights) or ())[1]
    kernels = b.Transpose(kernels, perm=[2, 4, 0, 1, 3, 5])
    return b.Reshape(kernels, [-1, inputs, rows.span, columns.span])


def _lay_out(b: Builder, tiles: ir.Value, rows: _Axis, columns: _Axis, channels: int) -> ir.Value:
    """With the channels last, a row of tiles is a row of pixels already."""
    pixels = b.Transpose(tiles, perm=TO_CHANNELS_LAST)
    if rows.tile > 1:
        pixels = b.Reshape(
            pixels, [0, rows.tiles, columns.tiles, rows.tile, columns.tile * channels]
        )
        pixels = b.Transpose(pixels, perm=[0, 1, 3, 2, 4])
    pixels = b.Reshape(pixels, [0, rows.tiles * rows.tile, columns.tiles * columns.tile, channels])
    if rows.outputs % rows.tile or columns.outputs % columns.tile:
        pixels = b.Slice(pixels, [0, 0], [rows.outputs, columns.outputs], [1, 2])
    return b.Transpose(pixels, perm=TO_CHANNELS_FIRST)
