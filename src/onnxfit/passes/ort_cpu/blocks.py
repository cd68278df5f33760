"""Pad the channels between float convolutions to whole blocks, with weights that are zero.

The runtime keeps images in blocks of 8 or 16 channels, and already computes the unused ones. But
it leaves that layout, and comes back, around a pool or a Pad of channels that ends in mid-block.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import operand, scalar, setting
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.ort_cpu.channels import POOLS, Bundle, bundles, channel_count, set_channels
from onnxfit.passes.ort_cpu.operands import is_float_conv
from onnxfit.passes.rewrite import first, set_input, substitute

BLOCK = 16
"""Channels in a block with AVX-512. Blocks of 8, for AVX2, then come out whole too."""

_QUARTER = 4  # With any other count, a convolution does not use the blocked layout at all.


def whole_blocks(count: int) -> int:
    return count + -count % BLOCK


def fill_blocks(model: ir.Model) -> bool:
    chosen = [bundle for bundle in bundles(model) if _gains(bundle) and _can_fill(model, bundle)]
    for bundle in chosen:
        for conv in bundle.readers:
            _pad_input(model, conv, 1, axis=1)
        for conv in (*bundle.makers, *bundle.of_kind("Conv")):
            _pad_input(model, conv, 1, axis=0)
            _pad_input(model, conv, 2, axis=0)
        for prelu in bundle.of_kind("PRelu"):
            _pad_input(model, prelu, 1, axis=-3)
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


def _can_fill(model: ir.Model, bundle: Bundle) -> bool:
    convs = (*bundle.makers, *bundle.readers, *bundle.of_kind("Conv"))
    if not all(map(is_float_conv, convs)) or bundle.of_kind("QuantizeLinear"):
        return False
    # The added channels of a Pad's input become real ones of its output, so they must be zero.
    return not bundle.of_kind("Pad") or all(_keeps_zero(model, node) for node in bundle.between)


def _keeps_zero(model: ir.Model, node: ir.Node) -> bool:
    if node.op_type == "Clip":
        low, high = (setting(model, node, name) or 0 for name in ("min", "max"))
        return isinstance(low, int | float) and isinstance(high, int | float) and low <= 0 <= high
    if node.op_type in ("Add", "Sub"):
        return all(scalar(value) is None for value in node.inputs)
    return node.op_type not in ("Sigmoid", "HardSigmoid")


def _pad_input(model: ir.Model, node: ir.Node, index: int, axis: int) -> None:
    value = operand(node, index)
    shape = static_shape(value)
    if value is not None and shape and (extra := -shape[axis] % BLOCK):
        pads = [0] * 2 * len(shape)
        pads[len(shape) + axis % len(shape)] = extra
        set_input(node, index, Builder(model, before=node).Pad(value, pads=pads))


def _padded(builder: Builder, pad: ir.Node) -> ir.Value:
    extra = channel_count(pad.outputs[0]) - channel_count(first(pad))
    return builder.Pad(first(pad), pads=[0, 0, 0, 0, 0, extra, 0, 0]) if extra else first(pad)
