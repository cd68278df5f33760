"""All that the planner knows about a model's numbers: observed, read from weights, or guessed."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import INTEGER_PRODUCTS, MULTIPLIERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import INLINE_BYTES, in_parallel
from onnxfit.precision.analysis.estimate import Estimator, typical_size
from onnxfit.precision.analysis.observe import Observations
from onnxfit.precision.analysis.outliers import allow_for_outliers
from onnxfit.precision.analysis.ranges import Range, scan

_TYPICAL_DEPTH = 64


@dataclass(frozen=True)
class Survey:
    """A float32 model, with a range for each of its float tensors."""

    model: ir.Model
    nodes: list[ir.Node]
    ranges: dict[ir.Value, Range]
    depths: dict[ir.Node, float]
    """How many terms each element of a multiplier's result sums."""
    work: dict[ir.Node, float]
    """Multiply-accumulates in a run."""


def scan_weights(model: ir.Model) -> dict[ir.Value, Range]:
    """Measure every float32 constant."""
    tensors = {
        value: tensor
        for value in all_values(model.graph)
        if (tensor := constant_tensor(value)) is not None and tensor.dtype == FLOAT
    }
    large = [value for value, tensor in tensors.items() if tensor.nbytes > 64 * INLINE_BYTES]
    found = dict(zip(large, in_parallel(scan, [tensors[value] for value in large]), strict=True))
    return {value: found.get(value) or scan(tensor) for value, tensor in tensors.items()}


def survey(model: ir.Model, weights: dict[ir.Value, Range], seen: Observations) -> Survey:
    nodes, ranges = all_nodes(model.graph), dict(weights)
    for value in all_values(model.graph):
        if value.name in seen.ranges and value not in ranges:
            ranges[value] = seen.ranges[name_of(value)]
    multipliers = [
        n for n in nodes if n.op_type in MULTIPLIERS and tensor_type(n.inputs[0]) == FLOAT
    ]
    depths = {node: seen.depths.get(name_of(node)) or _depth(node) for node in multipliers}
    allow_for_outliers(nodes, ranges)
    Estimator(model, ranges, depths).fill(model.graph)
    work = {node: _work(node, ranges, depths[node]) for node in multipliers}
    work |= {n: _work(n, ranges, _depth(n)) for n in nodes if n.op_type in INTEGER_PRODUCTS}
    if any(found.observed for value, found in ranges.items() if value not in weights):
        work |= {n: 0.0 for n in work if n.inputs[0] in ranges and _never_ran(n, ranges)}
    return Survey(model, nodes, ranges, depths, work)


def _never_ran(node: ir.Node, ranges: dict[ir.Value, Range]) -> bool:
    return not any(ranges[value].observed for value in node.outputs if value in ranges)


def _depth(node: ir.Node) -> float:
    weights = 3 if node.op_type in ("QLinearConv", "QLinearMatMul", "QGemm") else 1
    left, right = dims(node.inputs[0]) or [None], dims(operand(node, weights)) or [None]
    found: list[int | None]
    match node.op_type:
        case "Gemm" | "FusedGemm" | "QGemm":
            found = [right[-1 if attribute(node, "transB") else 0]]
        case "Conv" | "FusedConv" | "DeformConv" | "ConvInteger" | "QLinearConv":
            found = right[1:]
        case "ConvTranspose":
            found = [(right[0] or _TYPICAL_DEPTH) // attribute(node, "group", 1), *right[2:]]
        case kind if "MatMul" in kind and kind != "MatMulNBits":
            found = [left[-1] or right[-2:][0]]
        case _:
            found = left[-1:]
    return math.prod(size or _TYPICAL_DEPTH for size in found)


def _work(node: ir.Node, ranges: dict[ir.Value, Range], depth: float) -> float:
    def size(value: ir.Value | None) -> float:
        return ranges[value].size if value in ranges else typical_size(value)

    if node.op_type == "ConvTranspose":
        filters = (dims(node.inputs[1]) or [1])[0] or 1
        return size(node.inputs[0]) * size(node.inputs[1]) / filters
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return size(node.inputs[0]) / depth * (size(node.inputs[1]) + size(node.inputs[2]))
    return size(node.outputs[0]) * depth
