"""Allowing for the huge activations that a transformer makes on a few tokens only.

A sample may hold such a token for one layer and none for another, where a later input makes a value
a hundred times larger. The largest one seen anywhere on a residual stream shows what can happen, so
the whole stream, and each layer that writes to it, is given room for more than that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph.kinds import PRODUCTS, REARRANGERS
from onnxfit.precision.analysis.ranges import Range

_BEYOND_SEEN, _BEYOND_OWN = 4.0, 256.0
_SHORTEST_STREAM = 3
_CREST = 8.0
"""A peak this many times the root mean square marks outliers."""


def allow_for_outliers(nodes: Sequence[ir.Node], ranges: dict[ir.Value, Range]) -> None:
    for stream in _residual_streams(nodes, ranges):
        largest = max((ranges[node.outputs[0]] for node in stream), key=lambda found: found.peak)
        is_mask = largest.peak > 1e30
        if len(stream) < _SHORTEST_STREAM or is_mask or largest.peak < _CREST * largest.rms:
            continue
        writers = [_writer(value) for node in stream for value in node.inputs]
        written = [value for path in writers for value in path if value in ranges]
        layers = [node for path in writers if path and (node := path[-1].producer())]
        read = [value for node in layers if (value := node.inputs[0]) and value in ranges]
        for node in stream:
            _lift(ranges, node.outputs[0], largest.peak * _BEYOND_SEEN)
        for values, peak in ((written, largest.peak), (read, _peak(ranges, read))):
            for value in values:
                _lift(ranges, value, min(peak * _BEYOND_SEEN, ranges[value].peak * _BEYOND_OWN))


def _residual_streams(
    nodes: Sequence[ir.Node], ranges: dict[ir.Value, Range]
) -> list[list[ir.Node]]:
    """Return each chain of Adds in which a layer's result joins the sum so far."""
    streams: list[list[ir.Node]] = []
    stream_of: dict[ir.Value | None, list[ir.Node]] = {}
    for node in nodes:
        if node.op_type in REARRANGERS and node.inputs[0] in stream_of:
            stream_of[node.outputs[0]] = stream_of[node.inputs[0]]
        if node.op_type != "Add" or not any(map(_writer, node.inputs)):
            continue
        found = ranges.get(node.outputs[0])
        if found and found.observed and all(v and v.const_value is None for v in node.inputs):
            stream = next((stream_of[value] for value in node.inputs if value in stream_of), None)
            if stream is None:
                streams.append(stream := [])
            stream.append(node)
            stream_of[node.outputs[0]] = stream
    return streams


def _writer(value: ir.Value | None) -> list[ir.Value]:
    """Return the values from one back to the product that made it, past a bias or a gain."""
    path: list[ir.Value] = []
    while value is not None and (node := value.producer()) and len(path) < 4:
        path.append(value)
        if node.op_type in PRODUCTS:
            return path
        computed = [each for each in node.inputs if each and each.const_value is None]
        passes = node.op_type in REARRANGERS or (
            node.op_type in ("Add", "Mul") and len(computed) == 1
        )
        value = computed[0] if passes and computed else None
    return []


def _peak(ranges: dict[ir.Value, Range], values: Sequence[ir.Value]) -> float:
    return max((ranges[value].peak for value in values), default=0.0)


def _lift(ranges: dict[ir.Value, Range], value: ir.Value, peak: float) -> None:
    if value.const_value is None:
        ranges[value] = replace(ranges[value], outliers=max(peak, ranges[value].outliers))
