"""A product that only flattens its input to suit Gemm is one MatMul, with no shapes to compute.

Reshape(Gemm(Reshape(x, [-1, k]), w), Concat(Shape(x)[:-1], n))  ->  MatMul(x, w)
"""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.passes.rewrite import first, is_private, is_sound, made_by, take_name
from onnxfit.passes.weights import expander, replaceable


def unflatten_product(model: ir.Model, reshape: ir.Node) -> ir.Value | None:
    """Replace the Reshape after a Gemm. One with a bias is left, since it adds that for free."""
    gemm = made_by(reshape.inputs[0], "Gemm")
    if gemm is None or not is_sound(gemm) or not is_private(first(reshape)):
        return None
    if (
        operand(gemm, 2) is not None
        or attribute(gemm, "transA")
        or attribute(gemm, "alpha", 1) != 1
    ):
        return None
    flatten, weights = made_by(gemm.inputs[0], "Reshape", "Flatten"), gemm.inputs[1]
    if flatten is None or not is_sound(flatten) or not (replaceable(weights) or expander(weights)):
        return None
    x, rows = first(flatten), gemm.outputs[0]
    given, flat, product, wanted = (
        sizes(value) for value in (x, first(gemm), rows, reshape.outputs[0])
    )
    if not (given and flat and product) or given[-1] != flat[-1]:
        return None
    if wanted != (*given[:-1], product[-1]):
        return None
    builder = Builder(model, before=reshape, prefix=gemm.name or "")
    if attribute(gemm, "transB"):
        weights = builder.Transpose(weights, perm=[1, 0])
    return take_name(model, builder.MatMul(x, weights), reshape.outputs[0])
