"""On x86 the fast integer kernels take uint8 activations.

Adding 128 to an int8 tensor and to its zero point leaves the numbers that it stands for as they
are. The runtime does that by itself only where one QuantizeLinear feeds one DequantizeLinear.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand, scalar
from onnxfit.graph.edit import following, interpose, remove_unused
from onnxfit.graph.kinds import MEASURERS, QUANTIZERS, REARRANGERS
from onnxfit.graph.scopes import all_nodes, owner
from onnxfit.passes.legalize.retyping import flipped
from onnxfit.passes.ort_cpu.operands import (
    byte_dequantizer,
    has_qdq_opset,
    is_integer_product,
    zero_points,
)
from onnxfit.passes.rewrite import first, is_sound, kind, set_input
from onnxfit.passes.simplify.qdq.groups import is_per_tensor
from onnxfit.passes.weights import dense

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
SHIFT = 128
_UNIT = (1.0, 0)

_SHIFTING = REARRANGERS | {"Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad"}
_SHIFTING |= {"Clip", "Max", "Min", "MaxPool", "ReduceMax", "ReduceMin"}
"""Adding a number to all of their int8 inputs adds it to their output."""
_INDIFFERENT = MEASURERS | {"ArgMax", "ArgMin"}


def make_unsigned(model: ir.Model) -> bool:
    """Move int8 activations to uint8, if there is a product of integers to gain by it."""
    nodes = all_nodes(model.graph)
    if not has_qdq_opset(model) or not any(map(is_integer_product, nodes)):
        return False
    signed = [node for node in nodes if kind(node) in QUANTIZERS and _is_signed(node)]
    # All or none: a product with one uint8 side and one int8 side could saturate.
    if not all(is_sound(node) and zero_points(node) is not None for node in signed):
        return False
    shifter = _Shifter(model)
    for node in nodes:
        if is_sound(node):
            shifter.visit(node)
    remove_unused(model)
    return bool(shifter.unsigned)


def _is_signed(node: ir.Node) -> bool:
    side = node.outputs[0] if node.op_type == "QuantizeLinear" else first(node)
    return side.dtype == _INT8


class _Shifter:
    """Each shifted result is also shifted back. That is dead code unless it is an output."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.unsigned: dict[ir.Value, ir.Value] = {}
        self._grids: dict[ir.Value | None, tuple[float, int]] = {}
        """The scale and the int8 zero point that a value is known by."""

    def visit(self, node: ir.Node) -> None:
        op_type = kind(node)
        if op_type == "QuantizeLinear" and _is_signed(node):
            node.attributes.pop("output_dtype", None)
            self._shift_zero_point(node, node.outputs[0])
            self._shift_outputs(node)
        elif op_type == "DequantizeLinear" and _is_signed(node) and self._should_shift(node):
            self._shift_zero_point(node, first(node))
            node.replace_input_with(0, self._as_unsigned(first(node)))
        elif op_type in _INDIFFERENT and first(node) in self.unsigned:
            node.replace_input_with(0, self.unsigned[first(node)])
        elif op_type in _SHIFTING and self._reads_shifted(node):
            grid = next((self._grids[v] for v in node.inputs if v in self._grids), _UNIT)
            self._grids |= {v: self._grids.get(v, grid) for v in (*node.inputs, *node.outputs) if v}
            for index, value in enumerate(node.inputs):
                if value is not None and value.dtype == _INT8:
                    node.replace_input_with(index, self._as_unsigned(value))
            is_filled = op_type == "Pad" and attribute(node, "mode", "constant") == "constant"
            if is_filled and operand(node, 2) is None:
                set_input(node, 2, Builder(self.model, before=node).const(np.uint8(SHIFT)))
            self._shift_outputs(node)

    def _reads_shifted(self, node: ir.Node) -> bool:
        return any(value in self.unsigned and not constant_tensor(value) for value in node.inputs)

    def _should_shift(self, dequantize: ir.Node) -> bool:
        """A constant follows the activations that it meets, except as a product's weights."""
        if dense(first(dequantize)) is None:
            return True
        output = dequantize.outputs[0]
        return any(
            byte_dequantizer(other)
            for reader, index in output.uses()
            if not (index == 1 and is_integer_product(reader))
            for other in reader.inputs
            if other is not output
        )

    def _shift_zero_point(self, node: ir.Node, steps: ir.Value) -> None:
        zeros, scale = zero_points(node), scalar(node.inputs[1]) or 0
        assert zeros is not None
        if is_per_tensor(node) and 1e-30 < scale < 1e30:
            self._grids.setdefault(steps, (scale, int(zeros.flat[0])))
        set_input(node, 2, Builder(self.model, before=node).const(zeros + SHIFT, _UINT8))

    def _shift_outputs(self, node: ir.Node) -> None:
        for output in [value for value in node.outputs if value.dtype == _INT8]:
            output.type = ir.TensorType(_UINT8)
            signed = interpose(output, lambda value: self._convert(value, _INT8))
            self.unsigned[signed], self._grids[signed] = output, self._grids.get(output, _UNIT)

    def _as_unsigned(self, value: ir.Value) -> ir.Value:
        if value not in self.unsigned:
            if (tensor := dense(value)) is None:
                self.unsigned[value] = self._convert(value, _UINT8)
            else:
                builder = Builder(self.model, owner(value))
                self.unsigned[value] = builder.const(
                    flipped(tensor, _UINT8), name=f"{value.name}/unsigned"
                )
        return self.unsigned[value]

    def _convert(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Quantise again on the same grid, which is how every runtime changes such a type."""
        b, (scale, zero) = following(self.model, value), self._grids.get(value, _UNIT)
        points = np.int8(zero), np.uint8(zero + SHIFT)
        old, new = points if dtype == _UINT8 else points[::-1]
        step = b.const(np.float32(scale))
        return b.QuantizeLinear(b.DequantizeLinear(value, step, old), step, new)
