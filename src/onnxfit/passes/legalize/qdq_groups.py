"""For runtimes that know quantised values only by the quantisers on both sides of an operator."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand, scalar
from onnxfit.graph.edit import following, interpose
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.groups import is_grouped
from onnxfit.graph.kinds import QUANTIZERS
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.legalize.integer_ranges import SELECTING
from onnxfit.passes.rewrite import copy_node, first, is_private, kind, set_input, substitute
from onnxfit.passes.simplify.qdq.groups import is_per_tensor, zero_point

_BYTES, _WORDS = (ir.DataType.INT8, ir.DataType.UINT8), (ir.DataType.INT16, ir.DataType.UINT16)
_WIDE_QUANTIZERS_OPSET = 21
_BY_ORDER = SELECTING | {"Clip", "Pad", "ArgMax", "ArgMin"}
"""They give the same on steps as on the numbers that those stand for."""


def ungrouped(model: ir.Model) -> list[ir.Node]:
    has_wide = model.opset_imports.get("", 0) >= _WIDE_QUANTIZERS_OPSET
    types = (*_BYTES, *(_WORDS if has_wide else ()))

    def is_hit(node: ir.Node) -> bool:
        if kind(node) in QUANTIZERS:
            return operand(node, 2) is None and static_shape(node.inputs[1]) is not None
        if kind(node) == "Clip" and is_private(node.outputs[0]) and is_grouped(node):
            return is_per_tensor(node.outputs[0].consumers()[0])
        return kind(node) in _BY_ORDER and node.op_type != "Where" and first(node).dtype in types

    return list(filter(is_hit, all_nodes(model.graph)))


def group(model: ir.Model, node: ir.Node) -> None:
    b, dtype = Builder(model, before=node), first(node).dtype
    if node.op_type in QUANTIZERS:
        dtype = node.outputs[0].dtype if node.op_type == "QuantizeLinear" else dtype
        set_input(node, 2, b.const(np.zeros(static_shape(node.inputs[1]) or ()), dtype))
        return
    if dtype is not None and dtype.is_integer():
        _put_between_quantizers(b, node, dtype)
    if node.op_type == "Clip":
        _split_clip(b, node)


def _split_clip(b: Builder, node: ir.Node) -> None:
    """Such a runtime drops a Clip, taking it for one that its quantiser's range implies."""
    x, (quantize,) = first(node), node.outputs[0].consumers()
    for op_type, name in (("Max", "min"), ("Min", "max")):
        if (limit := attribute(node, name, operand(node, 1 + (name == "max")))) is not None:
            if x is not first(node):
                x = b.DequantizeLinear(copy_node(b.model, quantize, node, x), *quantize.inputs[1:])
            x = b.op(op_type, x, limit)
    substitute(b.model, node, x)


def _put_between_quantizers(b: Builder, node: ir.Node, dtype: ir.DataType) -> None:
    model, (step, origin) = b.model, _grid(node)
    scale, zero = b.const(np.float32(step)), b.const(origin, dtype)
    if (
        node.op_type == "Pad"
        and not operand(node, 2)
        and attribute(node, "mode") in (None, "constant")
    ):
        set_input(node, 2, b.const(0, dtype))
    for index, value in enumerate(node.inputs):
        if value is None or value.dtype != dtype:
            continue
        if node.op_type in ("Clip", "Pad") and index and (limit := constant(value)) is not None:
            real = b.const((limit.astype(np.float32) - origin) * np.float32(step), FLOAT)
        else:
            real = b.DequantizeLinear(value, scale, zero)
        node.replace_input_with(index, real)
    for output in [value for value in node.outputs if value.dtype == dtype]:
        output.type, after = ir.TensorType(FLOAT), following(model, output)
        interpose(output, lambda real: after.QuantizeLinear(real, scale, zero))  # noqa: B023


def _grid(node: ir.Node) -> tuple[float, int]:
    """Return the scale and the zero point that a node's values have before it, or after it."""
    maker, reader = first(node).producer(), node
    while kind(reader) in _BY_ORDER and (readers := reader.outputs[0].consumers()):
        reader = readers[0]
    for each, op_type in ((maker, "QuantizeLinear"), (reader, "DequantizeLinear")):
        if each is not None and kind(each) == op_type and is_per_tensor(each):
            scale, zero = scalar(each.inputs[1]) or 0, zero_point(each)
            if 1e-30 < scale < 1e30 and zero is not None:
                return scale, int(zero)
    return 1.0, 0
