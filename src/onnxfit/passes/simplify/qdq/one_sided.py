"""Move a Reshape or its kin to the integers, if only one side of it is quantised as int8.

    Reshape(DequantizeLinear(q))  ->  DequantizeLinear(Reshape(q))
    QuantizeLinear(Reshape(x))    ->  Reshape(QuantizeLinear(x))

ONNX Runtime would complete the group itself. From opset 21 on it does so with a QuantizeLinear that
names its ``output_dtype``, then changes that type to uint8, and refuses its own work.
"""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import scalar
from onnxfit.graph.kinds import QUANTIZERS
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.rewrite import (
    apply_rules,
    copy_node,
    first,
    is_private,
    is_sound,
    kind,
    made_by,
    take_name,
)
from onnxfit.passes.simplify.qdq.groups import is_per_tensor

_PICKERS = ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "MaxPool")
"""The operators that ONNX Runtime copies a QuantizeLinear or a DequantizeLinear across."""
_OUTPUT_DTYPE_OPSET = 21


def move_out_of_one_sided_groups(model: ir.Model) -> bool:
    return model.opset_imports.get("", 0) >= _OUTPUT_DTYPE_OPSET and (
        apply_rules(model, {"Add": _flatten_product})
        | apply_rules(model, dict.fromkeys(_PICKERS, _dequantize_after))
        | apply_rules(model, {"QuantizeLinear": _quantize_before})
    )


def _flatten_product(model: ir.Model, add: ir.Node) -> ir.Value | None:
    """The runtime makes a Gemm of a MatMul and its bias, between two Reshapes of its own."""
    for product, bias in (add.inputs, add.inputs[::-1]):
        if not product or not is_private(product) or not (matmul := made_by(product, "MatMul")):
            continue
        x, weights, sizes = first(matmul), static_shape(matmul.inputs[1]), dims(product)
        if not weights or len(weights) != 2 or static_shape(bias) != weights[1:]:
            continue
        if not sizes or len(sizes) < 3 or sizes.count(None) > 1 or 0 in (*sizes, *weights):
            continue
        if any(map(_is_plain_int8, [x.producer(), *add.outputs[0].consumers()])):
            b = Builder(model, before=add)
            rows = b.Gemm(b.Reshape(x, [-1, weights[0]]), matmul.inputs[1], bias)
            return take_name(model, b.Reshape(rows, [n or -1 for n in sizes]), add.outputs[0])
    return None


def _dequantize_after(model: ir.Model, node: ir.Node) -> ir.Value | None:
    dequantize = made_by(node.inputs[0], "DequantizeLinear")
    if not dequantize or len(node.outputs) > 1 or not _is_plain_int8(dequantize):
        return None
    if any(kind(user) == "QuantizeLinear" for user in node.outputs[0].consumers()):
        return None
    moved = copy_node(model, node, node, first(dequantize))
    return take_name(model, copy_node(model, dequantize, node, moved), node.outputs[0])


def _quantize_before(model: ir.Model, node: ir.Node) -> ir.Value | None:
    pickers, source = [], first(node)
    while (picker := made_by(source, *_PICKERS)) and is_private(source) and is_sound(picker):
        if len(picker.outputs) > 1 or made_by(picker.inputs[0], "DequantizeLinear"):
            break
        pickers.append(picker)
        source = first(picker)
    if not pickers or not _is_plain_int8(node):
        return None
    result = copy_node(model, node, node, source)
    for picker in reversed(pickers):
        result = copy_node(model, picker, node, result)
    return take_name(model, result, node.outputs[0])


def _is_plain_int8(node: ir.Node | None) -> bool:
    """The scale has to be positive, for the largest integer to stand for the largest number."""
    if node is None or kind(node) not in QUANTIZERS:
        return False
    is_int8 = ir.DataType.INT8 in (first(node).dtype, node.outputs[0].dtype)
    return is_int8 and is_per_tensor(node) and (scalar(node.inputs[1]) or 0) > 0
