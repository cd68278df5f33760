"""Weights that a file would compute from smaller ones, for runtimes that cannot."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.groups import is_grouped
from onnxfit.graph.kinds import MOVERS, PRODUCTS
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import infer_outputs, static_shape
from onnxfit.graph.tensors import Array
from onnxfit.passes.legalize.lowerings.quantization import dequantize
from onnxfit.passes.rewrite import discard, kind, substitute, take_name
from onnxfit.passes.simplify.fold.evaluate import ARITHMETIC, MOVES, understands
from onnxfit.passes.weights import dense, derive

_OPERATORS = {**ARITHMETIC, **MOVES}


def moved_weights(model: ir.Model) -> list[ir.Node]:
    fixed: set[ir.Value | None] = {None}
    found = []
    for node in all_nodes(model.graph):
        if _is_known(node) and all(value in fixed or dense(value) for value in node.inputs):
            fixed.add(node.outputs[0])
            found += [node] * (node.op_type in MOVERS)
    return found[::-1]  # The last of a chain takes the others with it.


def weights_beside_floats(model: ir.Model) -> list[ir.Node]:
    """Return the dequantisers of weights whose products are not quantised."""
    return [
        node
        for node in all_nodes(model.graph)
        if kind(node) == "DequantizeLinear" and dense(node.inputs[0])
        if any(kind(each) in PRODUCTS and not is_grouped(each) for each in node.successors())
    ]


def precompute(model: ir.Model, node: ir.Node) -> None:
    if node.graph is None:
        return
    b, (result,) = Builder(model, before=node), node.outputs
    spelt = dequantize(b, node) if kind(node) == "DequantizeLinear" else result
    if isinstance(spelt, ir.Value):
        if (tensor := _computed(model, spelt)) is not None:
            substitute(model, node, take_name(model, b.const(tensor), result))
        discard([spelt.producer()])


def _is_known(node: ir.Node) -> bool:
    operator = _OPERATORS.get(kind(node) or "")
    return operator is not None and understands(operator, list(node.attributes))


def _computed(model: ir.Model, value: ir.Value) -> ir.TensorProtocol | None:
    if (node := value.producer()) is None or not _is_known(node):
        return dense(value)
    tensors = [None if each is None else _computed(model, each) for each in node.inputs]
    infer_outputs(model, node)
    dtype, shape = value.dtype, static_shape(value)
    if dtype is None or shape is None or tensors.count(None) > node.inputs.count(None):
        return None
    operator = _OPERATORS[node.op_type]
    settings = {name: each.value for name, each in node.attributes.items()}

    def compute() -> Array:
        arrays = [None if each is None else each.numpy() for each in tensors]
        return np.asarray(operator(*arrays, **settings), dtype.numpy(), order="C").reshape(shape)

    return derive(compute, dtype, shape, tensors)
