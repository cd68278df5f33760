"""Fill the channels between float convolutions up to whole blocks.

The runtime keeps images in blocks of 8 or 16 channels, and already computes the unused ones. But
it leaves that layout, and comes back, around a pool or a Pad of channels that ends in mid-block.

An added channel repeats a real one, and its readers share that one's weights between the two, so
nothing is multiplied by zero. Only where a Pad makes real channels of them do they have to be zero.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import operand, scalar
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.ort_cpu.channels import POOLS, Bundle, bundles, channel_count, set_channels
from onnxfit.passes.ort_cpu.operands import is_float_conv
from onnxfit.passes.rewrite import first, set_input, substitute

BLOCK = 16
"""Channels in a block with AVX-512. Blocks of 8, for AVX2, then come out whole too."""

_QUARTER = 4  # With any other count, a convolution does not use the blocked layout at all.

_Fill = Callable[[Builder, ir.Value, tuple[int, ...], int], ir.Value]


def whole_blocks(count: int) -> int:
    return count + -count % BLOCK


def fill_blocks(model: ir.Model) -> bool:
    chosen = [bundle for bundle in bundles(model) if _gains(bundle) and _can_fill(bundle)]
    for bundle in chosen:
        fill = _add_zeros if bundle.of_kind("Pad") else _repeat
        for conv in bundle.readers:
            _fill_input(model, conv, 1, 1, fill)
        for conv in (*bundle.makers, *bundle.of_kind("Conv")):
            _fill_input(model, conv, 1, 0, fill)
            _fill_input(model, conv, 2, 0, fill)
        for prelu in bundle.of_kind("PRelu"):
            _fill_input(model, prelu, 1, -3, fill)
        set_channels(model, bundle, [whole_blocks(channel_count(v)) for v in bundle.values])
        for pad in bundle.of_kind("Pad"):
            substitute(model, pad, _padded(Builder(model, before=pad), pad))
    return bool(chosen)


def _gains(bundle: Bundle) -> bool:
    counts = {channel_count(value) for value in bundle.values}
    if min(counts) < BLOCK // 2 or not any(count % BLOCK for count in counts):
        return False
    has_thin_depthwise = min(counts) < BLOCK and bool(bundle.of_kind("Conv"))
    is_ragged = any(count % _QUARTER for count in counts)
    return has_thin_depthwise or is_ragged or bool(bundle.of_kind("Pad", *POOLS))


def _can_fill(bundle: Bundle) -> bool:
    convs = (*bundle.makers, *bundle.readers, *bundle.of_kind("Conv"))
    if not all(map(is_float_conv, convs)) or bundle.of_kind("QuantizeLinear"):
        return False
    return not bundle.of_kind("Pad") or all(map(_keeps_zero_and_infinity, bundle.between))


def _keeps_zero_and_infinity(node: ir.Node) -> bool:
    """A filter of zeros gives NaN where the others give infinities, which must not turn finite."""
    if node.op_type in ("Add", "Sub"):
        return all(scalar(value) is None for value in node.inputs)
    return node.op_type not in ("Clip", "Tanh", "Sigmoid", "HardSigmoid")


def _fill_input(model: ir.Model, node: ir.Node, index: int, axis: int, fill: _Fill) -> None:
    value = operand(node, index)
    shape = static_shape(value)
    if value is not None and shape and shape[axis] % BLOCK:
        set_input(node, index, fill(Builder(model, before=node), value, shape, axis))


def _add_zeros(b: Builder, value: ir.Value, shape: tuple[int, ...], axis: int) -> ir.Value:
    pads = [0] * 2 * len(shape)
    pads[len(shape) + axis % len(shape)] = -shape[axis] % BLOCK
    return b.Pad(value, pads=pads)


def _repeat(b: Builder, value: ir.Value, shape: tuple[int, ...], axis: int) -> ir.Value:
    order = np.arange(whole_blocks(shape[axis])) % shape[axis]
    repeated = b.Gather(value, order, axis=axis % len(shape))
    shares = 1 / np.bincount(order)[order].astype(np.float32).reshape(-1, 1, 1)
    return b.Mul(repeated, shares) if axis == 1 else repeated


def _padded(builder: Builder, pad: ir.Node) -> ir.Value:
    extra = channel_count(pad.outputs[0]) - channel_count(first(pad))
    return builder.Pad(first(pad), pads=[0, 0, 0, 0, 0, extra, 0, 0]) if extra else first(pad)
