"""Reorder the channels between quantised convolutions, so that int8 weights cannot saturate.

Each channel gets a neighbour that is safe in every filter that reads them, or else one whose
weights are zero. A channel whose weights need nine bits is made twice, and read with half of them
each time. The sums stay the same integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.tensors import Array
from onnxfit.legalize.tuning.channels import Bundle, bundles, channel_count, set_channels
from onnxfit.legalize.tuning.integer_convs import IntegerConv, integer_conv
from onnxfit.legalize.tuning.operands import change_outputs, has_channel_bias
from onnxfit.legalize.tuning.saturation import ALONE, fits_int8, safe_order
from onnxfit.simplify.rewrite import first
from onnxfit.simplify.weights import derive, replaceable

_DEPTHWISE_STEP, _DENSE_STEP, _FEWEST = 16, 8, 16
"""The int8 kernels take channels in these steps, and no fewer outputs than this."""

_GROWTH = 1.25
_SPARE = 32
"""Where no depthwise layer pays for them, this many more channels cost less than they gain."""


@dataclass(frozen=True)
class _Plan:
    bundle: Bundle
    readers: list[IntegerConv]
    halved: Array
    """The channels that are made twice. Their second copies are numbered after all the others."""
    order: list[int]
    is_safe: bool


def spread_channels(model: ir.Model) -> bool:
    if not any(node.op_type == "QuantizeLinear" for node in model.graph.all_nodes()):
        return False
    plans = list(filter(None, map(_plan, bundles(model))))
    # A convolution reads one bundle and makes the next, and only this step needs constant weights.
    for plan in plans:
        for reader in plan.readers:
            _reorder_inputs(model, reader, plan)
    for plan in plans:
        _reorder_outputs(model, plan)
    return bool(plans)


def _plan(bundle: Bundle) -> _Plan | None:
    readers, depthwise = _plain(bundle.readers), _plain(bundle.of_kind("Conv"))
    if readers is None or depthwise is None or _plain(bundle.makers) is None:
        return None
    if bundle.of_kind("Pad", "PRelu"):
        return None
    count = channel_count(bundle.values[0])
    step = _DEPTHWISE_STEP if any(conv.is_signed for conv in depthwise) else _DENSE_STEP

    def filled(length: int) -> int:
        return max(_FEWEST, length + -length % step)

    if count == filled(count) and all(reader.is_signed for reader in readers):
        return None
    channels = np.concatenate([reader.by_input_channel() for reader in readers], axis=1)
    halved = np.flatnonzero((channels.min(axis=1) < -128) | (channels.max(axis=1) > 127))
    channels = _with_halves(channels, halved)
    longest = filled(int(count * _GROWTH) + (0 if depthwise else min(count, _SPARE)))
    found = safe_order(channels, longest) if fits_int8(channels) else None
    if found is None and count == filled(count):
        return None
    order = list(range(count)) if found is None else found
    order += [ALONE] * (filled(len(order)) - len(order))
    return _Plan(bundle, readers, halved if found else halved[:0], order, found is not None)


def _plain(nodes: Sequence[ir.Node]) -> list[IntegerConv] | None:
    """Return some convolutions if each has integer weights of its own that can be rearranged."""
    found = [
        conv
        for conv in filter(None, map(integer_conv, nodes))
        if conv.is_plain and has_channel_bias(conv.node) and replaceable(first(conv.dequantize))
    ]
    return found if len(found) == len(nodes) else None


def _with_halves(channels: Array, halved: Array) -> Array:
    result = np.concatenate([channels, channels[halved] // 2])
    result[halved] -= result[len(channels) :]
    return result


def _reorder_inputs(model: ir.Model, conv: IntegerConv, plan: _Plan) -> None:
    """Store each channel's weights once, and one set of zeros, for a Gather to put in order."""
    dtype = ir.DataType.INT8 if plan.is_safe else conv.stored.dtype
    zeros = np.zeros_like(conv.zeros) if plan.is_safe else conv.zeros

    def compute() -> Array:
        channels = _with_halves(conv.centred().swapaxes(0, 1), plan.halved)
        channels = np.concatenate([channels, np.zeros_like(channels[:1])]) + zeros.flat[0]
        return np.asarray(channels.swapaxes(0, 1), dtype.numpy(), order="C")

    outputs, inputs, *kernel = conv.stored.shape.numpy()
    last = inputs + len(plan.halved)
    b = Builder(model, before=conv.node)
    stored = b.const(derive(compute, dtype, [outputs, last + 1, *kernel], [conv.stored]))
    order = np.array([last if channel == ALONE else channel for channel in plan.order], np.int32)
    conv.store(model, b.Gather(stored, order, axis=1), zeros)


def _reorder_outputs(model: ir.Model, plan: _Plan) -> None:
    bundle = plan.bundle
    # ALONE picks the last of these. Any channel will do, since its readers ignore it.
    sources = np.concatenate([np.arange(channel_count(bundle.values[0])), plan.halved])
    gather = partial(_gather, sources[plan.order].astype(np.int32))
    for conv in (*bundle.makers, *bundle.of_kind("Conv")):
        for index in (1, 2):
            change_outputs(model, conv, index, gather)
    set_channels(model, bundle, [len(plan.order)] * len(bundle.values))


def _gather(order: Array, builder: Builder, value: ir.Value) -> ir.Value:
    return builder.Gather(value, order)
