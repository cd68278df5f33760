"""One-node models of every operator, from ONNX's own operator tests."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import TYPE_ATTRIBUTES
from onnxfit.graph.node_types import typed_values
from onnxfit.graph.normalize import normalize
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import subgraphs
from onnxfit.passes.legalize.opsets import move_to_opset

_MOST_ALIKE = 2
_EVERYDAY = ("float32", "int64", "int32", "bool", "uint8", "int8", "object")


@cache
def operator_tests() -> list[tuple[str, onnx.ModelProto, list[Any], list[Any]]]:
    """Return the name, model, inputs and outputs of each test of one standard node on tensors."""
    state = np.random.get_state()  # The tests reseed the global generator.
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    np.random.set_state(state)
    found = []
    for case in cases:
        if case.model is None or not case.data_sets or "expanded" in case.name:
            continue
        inputs, outputs = ([_array(each) for each in side] for side in case.data_sets[0])
        is_one_node = [node.domain for node in case.model.graph.node] == [""]
        if is_one_node and all(array is not None for array in inputs + outputs):
            found.append((case.name, case.model, inputs, outputs))
    return found


@cache
def specimens() -> dict[str, list[onnx.ModelProto]]:
    """Return each operator's models, plainest first. All inputs but the first are constants."""
    found: dict[str, list[tuple[tuple[int, ...], onnx.ModelProto]]] = {}
    alike = Counter[object]()
    for _, original, inputs, outputs in operator_tests():
        node, arrays = original.graph.node[0], inputs + outputs
        kind = (node.op_type, *(a.dtype for a in arrays), *(each.name for each in node.attribute))
        if not all(array.size for array in arrays) or alike[kind] >= _MOST_ALIKE:
            continue
        alike[kind] += 1
        model = onnx.ModelProto.FromString(original.SerializeToString())
        for value, array in list(zip(model.graph.input, inputs, strict=True))[1:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        del model.graph.input[1:]
        unusual = sum(array.dtype.name not in _EVERYDAY for array in arrays)
        plainness = (unusual, len(node.output), len(node.attribute))
        found.setdefault(node.op_type, []).append((plainness, model))
        if len(node.output) > 1 and node.op_type == "LayerNormalization":
            # Many runtimes lack the outputs that only training needs.
            short = onnx.ModelProto.FromString(model.SerializeToString())
            del short.graph.output[1:], short.graph.node[0].output[1:]
            found[node.op_type].append(((unusual, 1, len(node.attribute)), short))
    return {
        op_type: [model for _, model in sorted(models, key=lambda pair: pair[0])]
        for op_type, models in sorted(found.items())
    }


def _array(item: object) -> Any:
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.ndarray | np.generic) else None


def at_opset(specimen: onnx.ModelProto, opset: int) -> ir.Model | None:
    """Return a specimen at another opset, if it is still that one node there."""
    model = ir.from_proto(specimen)
    normalize(model)
    try:
        move_to_opset(model, opset)
    except UnsupportedError:
        return None
    same = [node.op_type for node in model.graph] == [specimen.graph.node[0].op_type]
    return model if same and not subgraphs(model.graph[0]) else None


def retyped(specimen: ir.Model, types: Mapping[str, ir.DataType]) -> ir.Model:
    """Return a copy of a specimen with other types for some of its type parameters."""
    model = ir.from_proto(ir.to_proto(specimen))
    node = model.graph[0]
    schema = schema_of(model, node)
    assert schema is not None
    for parameter, values in typed_values(node, schema).items():
        dtype = types.get(parameter)
        for value in values if dtype else ():
            assert dtype is not None
            if value.producer() is node and value.index() == 0 and values[0] is value:
                _ask_for(node, schema.attributes, dtype)
            value.type = ir.TensorType(dtype)
            if (tensor := constant_tensor(value)) is not None:
                value.const_value = _converted(tensor, dtype)
    return model


def _ask_for(node: ir.Node, attributes: Mapping[str, ir.AttributeType], dtype: ir.DataType) -> None:
    """Set the attribute that decides an output's type, when no input does."""
    for name in attributes.keys() & TYPE_ATTRIBUTES:
        node.attributes[name] = ir.AttrInt64(name, dtype)
    if node.op_type == "ConstantOfShape":
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(np.ones(1, dtype.numpy())))


def _converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    if tensor.dtype == dtype:
        return tensor
    values = np.ones(tensor.shape.numpy()) if tensor.dtype.is_string() else tensor.numpy()
    if not dtype.is_floating_point() and tensor.dtype.is_floating_point():
        values = np.ceil(np.abs(values)) + 1  # No zeros, which a divisor must not be.
    with np.errstate(all="ignore"):
        return ir.Tensor(values.astype(np.float64).astype(dtype.numpy()), dtype, name=tensor.name)
