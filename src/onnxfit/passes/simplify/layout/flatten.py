"""Drop the Transpose before a flattening, by reordering the dense weights that follow instead.

Gemm(Flatten(Transpose(x)), w)  ->  Gemm(Flatten(x), w with its rows reordered)
"""

import math

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.kinds import QUANTIZERS
from onnxfit.graph.shapes import dims, rank
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.passes.rewrite import first, is_private, is_sound, kind, made_by, rename, set_input
from onnxfit.passes.simplify.layout.handlers import UNARY
from onnxfit.passes.simplify.layout.transposes import inverse, permutation
from onnxfit.passes.simplify.qdq.groups import is_per_tensor
from onnxfit.passes.weights import expander, replaceable


def reorder_dense_weights(model: ir.Model, product: ir.Node) -> ir.Value | None:
    """Edit a Gemm or MatMul in place. A sweep then folds the Gather that reorders its weights."""
    axis = 1 if attribute(product, "transB") else 0
    weights = product.inputs[1]
    if attribute(product, "transA") or rank(weights) != 2 or not _can_reorder(weights, axis):
        return None
    after = _elementwise_before(product)
    flatten = made_by(after[-1].inputs[0], "Reshape", "Flatten")
    if flatten is None or not is_sound(flatten) or not is_private(flatten.outputs[0]):
        return None
    before = _elementwise_before(flatten)
    transpose = made_by(before[-1].inputs[0], "Transpose")
    perm, shape = permutation(transpose), dims(flatten.inputs[0])
    if not transpose or not perm or perm[0] != 0 or not shape:
        return None
    features = [size for size in shape[1:] if size]
    flat = sizes(flatten.outputs[0]) or ()
    if len(features) != len(perm) - 1 or flat[1:] != (math.prod(features),):
        return None
    order = np.arange(math.prod(features)).reshape(1, *features).transpose(inverse(perm)).ravel()
    builder = Builder(model, before=product)
    set_input(product, 1, builder.Gather(weights, order, axis=axis))
    set_input(before[-1], 0, first(transpose))
    if flatten.op_type == "Reshape":  # Its target may have copied a size from an axis that moved.
        set_input(flatten, 1, Builder(model, before=flatten).const([-1, order.size]))
    for node in (*after[1:], *before):
        rename(model, node.outputs[0], "reordered")
    return product.outputs[0]


def _can_reorder(weights: ir.Value | None, axis: int) -> bool:
    widen = expander(weights)
    if widen is None:
        return replaceable(weights) is not None
    if widen.op_type == "Cast" or is_per_tensor(widen):
        return True
    return not attribute(widen, "block_size") and attribute(widen, "axis", 1) % 2 != axis


def _elementwise_before(node: ir.Node) -> list[ir.Node]:
    """Return a node, and backwards from it those that treat all elements alike for it alone."""
    chain = [node]
    while (source := first(chain[-1]).producer()) and is_private(first(chain[-1])):
        alike = kind(source) in UNARY or (kind(source) in QUANTIZERS and is_per_tensor(source))
        if not alike or not is_sound(source):
            break
        chain.append(source)
    return chain
