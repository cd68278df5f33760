"""Replace a node by its result when that is known, and does not make the file much larger."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, constant_tensor
from onnxfit.graph.scopes import owner
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.graph.shapes.sizes import Element
from onnxfit.graph.tensors import INLINE_BYTES, Array, MappedTensor
from onnxfit.passes.simplify.fold.evaluate import (
    ARITHMETIC,
    MOVES,
    RESHAPING,
    Operator,
    understands,
)
from onnxfit.passes.weights import dense, derive

_GROWTH_BYTES = INLINE_BYTES
"""How much larger a result may be than the constants that it makes needless."""

_MAX_PIECES = 64  # Each reader of a weight looks at all the others.
_SETTING_SIZE = 8  # Up to here a 16-bit constant is a bound or a scale, not a weight.
_Type = ir.DataType
_HALVES = {_Type.FLOAT16, _Type.BFLOAT16}
_NATIVE = {
    *(_Type.FLOAT, _Type.DOUBLE, _Type.BOOL),
    *(_Type.INT8, _Type.INT16, _Type.INT32, _Type.INT64),
    *(_Type.UINT8, _Type.UINT16, _Type.UINT32, _Type.UINT64),
}


def fold_elements(model: ir.Model, node: ir.Node, numbers: Sequence[Element]) -> ir.Value | None:
    """Fold shape arithmetic whose result is the same for every size of the inputs."""
    output = node.outputs[0]
    if not all(type(number) is int for number in numbers):
        return None
    assert output.dtype is not None and output.shape is not None
    array = np.array(numbers, output.dtype.numpy()).reshape(output.shape.numpy())
    return _constant_for(model, node, output, ir.Tensor(array))


def fold_constants(model: ir.Model, node: ir.Node) -> list[ir.Value] | None:
    """Fold a node whose inputs are all constant. A large result is computed when it is written."""
    tensors = []
    for value in node.inputs:
        tensors.append(tensor := dense(value))
        if value is not None and tensor is None:
            return None
    shapes = [shape for value in node.outputs if (shape := static_shape(value)) is not None]
    dtype = node.outputs[0].dtype
    if len(shapes) < len(node.outputs) or dtype is None or dtype == _Type.STRING:
        return None
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    if size > _GROWTH_BYTES and (size > _GROWTH_BYTES + _freed_bytes(node) or _may_fail(node)):
        return None
    if node.op_type == "Split":
        return _fold_split(model, node, shapes)
    operator = _operator(node, tensors, dtype)
    if operator is None:
        return None
    try:
        result = _evaluate(node, operator, tensors, dtype, shapes[0])
    except ArithmeticError, IndexError, ValueError:
        return None  # The runtime will report it, if this node ever runs.
    return [_constant_for(model, node, node.outputs[0], result)]


def _operator(
    node: ir.Node, tensors: Sequence[ir.TensorProtocol | None], dtype: ir.DataType
) -> Operator | None:
    operator = MOVES.get(node.op_type)
    if operator is None and (source := tensors[0] if tensors else None) is not None:
        types = {dtype, *(each.dtype for each in tensors if each is not None)}
        if node.op_type == "Cast":
            weight = source.size > _SETTING_SIZE and source.dtype.bitwidth < dtype.bitwidth
            if weight and source.dtype in _HALVES:
                return None
            types -= _HALVES
        # Runtimes differ in when they round 16-bit arithmetic, so that is left to them.
        operator = ARITHMETIC.get(node.op_type) if types <= _NATIVE else None
    return operator if operator and understands(operator, list(node.attributes)) else None


def _evaluate(
    node: ir.Node,
    operator: Operator,
    tensors: Sequence[ir.TensorProtocol | None],
    dtype: ir.DataType,
    shape: tuple[int, ...],
) -> ir.TensorProtocol:
    source = tensors[0]
    if node.op_type in RESHAPING and isinstance(source, MappedTensor):
        return MappedTensor(source.path, source.offset, dtype, shape)
    settings = {name: given.value for name, given in node.attributes.items()}

    def compute() -> Array:
        arrays = [None if each is None else each.numpy() for each in tensors]
        with np.errstate(all="ignore"):
            result = np.asarray(operator(*arrays, **settings))
            return result.astype(dtype.numpy(), order="C", copy=False).reshape(shape)

    return derive(compute, dtype, shape, tensors)


def _fold_split(
    model: ir.Model, node: ir.Node, shapes: list[tuple[int, ...]]
) -> list[ir.Value] | None:
    source, axis = dense(node.inputs[0]), attribute(node, "axis", 0)
    if source is None or not all(value.name for value in node.outputs):
        return None
    results, start = [], 0
    for value, shape in zip(node.outputs, shapes, strict=True):

        def compute(indices: range = range(start, start + shape[axis])) -> Array:
            return np.take(source.numpy(), np.array(indices, np.int64), axis)

        tensor = derive(compute, source.dtype, shape, [source])
        results.append(_constant_for(model, node, value, tensor))
        start += shape[axis]
    return results


def _freed_bytes(node: ir.Node) -> float:
    """Return a node's share of the constants that go once all of their readers are folded."""
    freed = 0.0
    for value in dict.fromkeys(node.inputs):
        tensor = constant_tensor(value)
        if value is None or tensor is None or tensor.nbytes <= INLINE_BYTES:
            continue
        uses = value.uses()
        if len(uses) <= _MAX_PIECES and all(_looks_foldable(user) for user, _ in uses):
            freed += 0 if value.is_graph_output() else tensor.nbytes / len(value.consumers())
    return freed


def _looks_foldable(node: ir.Node) -> bool:
    known = node.op_type in MOVES or node.op_type in ARITHMETIC or node.op_type == "Split"
    return known and all(v is None or constant_tensor(v) is not None for v in node.inputs)


def _may_fail(node: ir.Node) -> bool:
    """Say whether a lazy result could raise an error, by when it is too late to keep the node."""
    if node.op_type == "Gather":
        indices, shape = constant(node.inputs[1]), dims(node.inputs[0])
        size = (shape[attribute(node, "axis", 0)] if shape else 0) or 0
        return indices is None or bool(((indices < -size) | (indices >= size)).any())
    if node.op_type in RESHAPING:
        before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
        return math.prod(before or ()) != math.prod(after or ())
    whole = node.outputs[0].dtype not in (_Type.FLOAT, _Type.DOUBLE)
    return node.op_type in ("Range", "Tile") or (whole and node.op_type in ("Div", "Mod", "Pow"))


def _constant_for(
    model: ir.Model, node: ir.Node, old: ir.Value, tensor: ir.TensorProtocol
) -> ir.Value:
    """Add an initializer that takes over the name of the value that it replaces."""
    if old.is_graph_output():
        return Builder(model, before=node).const(tensor)
    new = ir.Value(name=old.name, type=old.type, shape=old.shape, const_value=tensor)
    owner(node).register_initializer(new)
    return new
