"""How many terms a product adds up."""

import math

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.shapes import dims

_TYPICAL_DEPTH = 64


def sum_length(node: ir.Node) -> float:
    """Return the terms in each element of a result, guessing a dynamic axis."""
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
