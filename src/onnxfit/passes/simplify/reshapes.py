"""Give a Reshape a constant target, and merge it with others that only regroup elements.

Reshape(x, Concat(Shape(x)[0], Shape(x)[1], 12, 64))  ->  Reshape(x, [0, 0, 12, 64])
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.shapes.sizes import elements, sizes
from onnxfit.passes.rewrite import first, is_private, is_sound, kind, set_input, take_name
from onnxfit.passes.simplify.fold.evaluate import RESHAPING
from onnxfit.passes.simplify.layout.transposes import moves_data, permutation


def simplify_reshaping(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Simplify a Reshape, Flatten, Squeeze or Unsqueeze."""
    data, shape = first(node), sizes(node.outputs[0])
    if shape is None:
        return None
    if sizes(data) == shape:
        return data
    inner = data.producer()
    if inner is not None and _keeps_order(inner):
        if sizes(first(inner)) == shape:
            return first(inner)
        # Runtimes find an attention mask by its two Unsqueezes, so those are not merged.
        worthwhile = node.op_type == "Reshape" or (kind(inner) == "Reshape" and is_private(data))
        if worthwhile and (merged := _reshape_from(model, node, first(inner))):
            return merged
    if node.op_type == "Reshape" and constant_tensor(node.inputs[1]) is None:
        return _reshape_from(model, node, data)
    return None


def transpose_as_reshape(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """A Transpose that only moves axes of size 1 is a Reshape, which copies nothing."""
    return _reshape_from(model, node, first(node)) if _keeps_order(node) else None


def make_bounds_scalar(model: ir.Model, node: ir.Node) -> bool:
    """Squeeze the inputs of a Range that are vectors of one, and say whether there were any.

    Runtimes accept those only as long as they cannot infer their shape, which folding ends.
    """
    vectors = [index for index, value in enumerate(node.inputs) if sizes(value) == (1,)]
    for index in vectors:
        set_input(node, index, Builder(model, before=node).Squeeze(node.inputs[index], axes=[0]))
    return bool(vectors)


def _keeps_order(node: ir.Node) -> bool:
    if (perm := permutation(node)) is not None:
        return not moves_data(first(node), perm)
    return kind(node) in RESHAPING and is_sound(node)


def _reshape_from(model: ir.Model, node: ir.Node, source: ir.Value) -> ir.Value | None:
    """Make a node's result by one Reshape of a value to a constant target, if there is one."""
    target = _target(node, source)
    if target is None:
        return None
    builder = Builder(model, before=node)
    shape = builder.const(np.array(target, np.int64))
    if node.op_type != "Reshape":
        return take_name(model, builder.Reshape(source, shape), node.outputs[0])
    node.attributes.pop("allowzero", None)
    set_input(node, 0, source)
    set_input(node, 1, shape)
    return node.outputs[0]


def _target(node: ir.Node, source: ir.Value) -> list[int] | None:
    given, wanted = sizes(source) or (), sizes(node.outputs[0])
    if wanted is None or 0 in wanted:
        return None
    target = [
        size if isinstance(size, int) else 0 if given[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(wanted)
    ]
    if -1 in target and 0 in target:
        # A runtime cannot solve for -1 when another size is 0, as in an empty batch or cache.
        # That is acceptable only if the node asked the same of it before.
        before = elements(node.inputs[1]) if node.op_type == "Reshape" else None
        if not before or before[target.index(-1)] != -1:
            return None
    return target if target.count(-1) <= 1 else None
