"""Rearrange the channels between quantised convolutions, so that the int8 kernels take them.

A channel whose weights need nine bits is made twice, and read with half of them each time. One that
nothing reads is dropped, and unread ones fill the last vector. The sums stay the same integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.tensors import Array
from onnxfit.passes.ort_cpu.channels import Bundle, bundles, channel_count, set_channels
from onnxfit.passes.ort_cpu.integer.repeated_rows import can_repeat_rows
from onnxfit.passes.ort_cpu.integer.signed_weights import (
    DENSE_STEP,
    DEPTHWISE_STEP,
    FEWEST_OUTPUTS,
    IntegerConv,
    integer_conv,
    make_weights_signed,
    with_halves,
)
from onnxfit.passes.ort_cpu.operands import (
    PICTURE_CHANNELS,
    change_outputs,
    fits_int8,
    has_channel_bias,
)
from onnxfit.passes.rewrite import first
from onnxfit.passes.weights import derive, replaceable

_UNREAD = -1
"""In an order of channels, a place whose weights are all zero."""

# What one output element costs, in the time of a multiply-add with int8 weights.
_DEPTHWISE_TAP = {True: 13, False: 30}
_DENSE_OUTPUT = {True: 20, False: 95}
_DENSE_TAP = {True: 1, False: 2}
_CAUTION = 0.8  # Without VNNI int8 weights gain less, so added channels must pay well.


@dataclass(frozen=True)
class _Plan:
    bundle: Bundle
    readers: list[IntegerConv]
    halved: Array
    """The channels that are made twice. Their second copies are numbered after all the others."""
    order: list[int]
    is_signed: bool


def reorder_channels(model: ir.Model) -> bool:
    if not any(map(integer_conv, all_nodes(model.graph))):
        return False
    plans = list(filter(None, map(_plan, bundles(model))))
    # A convolution reads one bundle and makes the next, and only this step needs constant weights.
    for plan in plans:
        for reader in plan.readers:
            _reorder_inputs(model, reader, plan)
    for plan in plans:
        _reorder_outputs(model, plan)
    if plans:  # Only channels that are gone now may have needed nine bits.
        make_weights_signed(model)
    return bool(plans)


def _plan(bundle: Bundle) -> _Plan | None:
    makers, depthwise, readers = map(
        _plain, (bundle.makers, bundle.of_kind("Conv"), bundle.readers)
    )
    if makers is None or depthwise is None or readers is None or bundle.of_kind("Pad", "PRelu"):
        return None
    channels = np.concatenate([reader.by_input_channel() for reader in readers], axis=1)
    count, read = len(channels), np.flatnonzero(channels.any(axis=1))
    signed = [conv for conv in depthwise if fits_int8(conv.centred()[read])]
    to_signed = [conv for conv in signed if not conv.is_signed]
    step = DEPTHWISE_STEP if signed or any(map(can_repeat_rows, depthwise)) else DENSE_STEP

    def filled(length: int) -> int:
        return max(FEWEST_OUTPUTS, length + -length % step)

    is_settled = count == filled(count) and not to_signed
    if not len(read) or (is_settled and all(reader.is_signed for reader in readers)):
        return None
    halved = np.flatnonzero((channels.min(axis=1) < -128) | (channels.max(axis=1) > 127))
    order = [*read.tolist(), *range(count, count + len(halved))]
    affordable = count + _spare_channels(makers, depthwise, readers)
    longest = max(filled(count), affordable - affordable % step)
    is_signed = len(order) <= longest and fits_int8(with_halves(channels, halved))
    if not is_signed:
        if is_settled:
            return None
        order, halved = read.tolist(), halved[:0]
    order += [_UNREAD] * (filled(len(order)) - len(order))
    return _Plan(bundle, readers, halved, order, is_signed)


def _spare_channels(
    makers: list[IntegerConv], depthwise: list[IntegerConv], readers: list[IntegerConv]
) -> int:
    """Return how many channels may be added for less than int8 weights save in the readers."""

    def pixels(conv: IntegerConv) -> int:
        return math.prod(size or 1 for size in (dims(conv.node.outputs[0]) or ())[2:])

    def taps(conv: IntegerConv) -> int:
        return math.prod(conv.stored.shape.numpy()[1:])

    def dense(conv: IntegerConv, is_signed: bool) -> int:
        return pixels(conv) * (_DENSE_OUTPUT[is_signed] + taps(conv) * _DENSE_TAP[is_signed])

    count = channel_count(first(readers[0].node))
    # A maker will most likely get int8 weights too, unless it reads the few channels of a picture.
    cost = sum(dense(conv, channel_count(first(conv.node)) >= DENSE_STEP) for conv in makers)
    cost += sum(pixels(conv) * taps(conv) * _DEPTHWISE_TAP[conv.is_signed] for conv in depthwise)
    cost += sum(pixels(conv) * conv.stored.size // count for conv in readers)
    saved = sum(
        (dense(conv, conv.is_signed) - dense(conv, True)) * channel_count(conv.node.outputs[0])
        for conv in readers
    )
    return int(_CAUTION * saved / cost)


def _plain(nodes: Sequence[ir.Node]) -> list[IntegerConv] | None:
    """Return some convolutions if each has integer weights of its own that can be rearranged."""
    found = [
        conv
        for conv in filter(None, map(integer_conv, nodes))
        if conv.is_plain and has_channel_bias(conv.node) and replaceable(first(conv.dequantize))
    ]
    return found if len(found) == len(nodes) else None


def _reorder_inputs(model: ir.Model, conv: IntegerConv, plan: _Plan) -> None:
    """Store each channel's weights once, and one set of zeros, for a Gather to put in order."""
    dtype = ir.DataType.INT8 if plan.is_signed else conv.stored.dtype
    zeros = np.zeros_like(conv.zeros) if plan.is_signed else conv.zeros

    def compute() -> Array:
        channels = with_halves(conv.centred().swapaxes(0, 1), plan.halved)
        channels = np.concatenate([channels, np.zeros_like(channels[:1])]) + zeros.flat[0]
        return np.asarray(channels.swapaxes(0, 1), dtype.numpy(), order="C")

    outputs, inputs, *kernel = conv.stored.shape.numpy()
    last = inputs + len(plan.halved)
    b = Builder(model, before=conv.node)
    stored = b.const(derive(compute, dtype, [outputs, last + 1, *kernel], [conv.stored]))
    order = np.array([last if channel == _UNREAD else channel for channel in plan.order], np.int32)
    conv.store(model, b.Gather(stored, order, axis=1), zeros)


def _reorder_outputs(model: ir.Model, plan: _Plan) -> None:
    bundle = plan.bundle
    # _UNREAD picks the last of these. Any channel that stays will do, since its readers ignore it.
    channels = np.arange(channel_count(bundle.values[0]))
    sources = np.concatenate([channels, plan.halved, plan.order[:1]])
    gather = partial(_gather, sources[plan.order].astype(np.int32))
    for conv in (*bundle.makers, *bundle.of_kind("Conv")):
        for index in (1, 2):
            change_outputs(model, conv, index, gather)
    set_channels(model, bundle, [len(plan.order)] * len(bundle.values))


def _gather(order: Array, builder: Builder, value: ir.Value) -> ir.Value:
    """Scales, zero points and thin kernels stay constants, which later rewrites can read."""
    inputs = math.prod((static_shape(value) or ())[1:2])
    numbers = constant(value) if inputs <= PICTURE_CHANNELS else None
    return builder.Gather(value, order) if numbers is None else builder.const(numbers[order])
