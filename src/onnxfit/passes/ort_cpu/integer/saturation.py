"""Keep products of 8-bit integers exact on x86 processors without VNNI.

There the kernels for int8 weights use ``pmaddubsw``, which adds two products in a saturating int16.
Depthwise kernels, and all that have uint8 weights, widen first. Adding 128 to the weights and to
their zero points changes no number, but halves the speed with VNNI. So a model that is tuned for
the CPU asks the processor, with one product that would saturate:

    weights = If(is_exact, DequantizeLinear(int8), DequantizeLinear(int8 + 128))

The runtime folds the question and the If when it loads the model, and then fuses what is left.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.edit import following, remove_node, remove_unused, replace_node
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, owner
from onnxfit.graph.shapes import static_shape
from onnxfit.graph.tensors import chunks
from onnxfit.installation import COMMON_IR_VERSION
from onnxfit.passes.legalize.retyping import copy_node, flipped
from onnxfit.passes.manager import Context, Pass
from onnxfit.passes.ort_cpu.guards import either
from onnxfit.passes.ort_cpu.integer.unsigned import SHIFT, make_unsigned
from onnxfit.passes.ort_cpu.operands import is_integer_product
from onnxfit.passes.rewrite import first, made_by, set_input
from onnxfit.passes.weights import dense, replaceable
from onnxfit.runtimes.ort import OnnxRuntime

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_FUSED = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 5),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
"""Where the operators that multiply integers by themselves have their weights and zero points."""
_LARGEST_SAFE = 64  # Two of these, times 255, fit in an int16.
_TRIAL_SIDE = 8  # A single row or column would take a kernel of its own.
_TRIAL_OPSET = 13


@dataclass(frozen=True)
class _Hazard:
    product: ir.Node
    reader: ir.Node
    """What reads the int8 weights: the product itself, or a DequantizeLinear before it."""
    places: tuple[tuple[int, int], ...]

    def unsigned(self, b: Builder, flip: Callable[[ir.Value], ir.Value]) -> ir.Node:
        """Add a copy of the reader that has uint8 weights."""
        inputs = list(self.reader.inputs)
        for weights, zeros in self.places:
            inputs += [None] * (zeros + 1 - len(inputs))
            if inputs[zeros] is None:
                shape = () if self.reader is self.product else static_shape(inputs[1])
                inputs[zeros] = b.const(np.zeros(shape or (), np.int8))
            for index in (weights, zeros):
                inputs[index] = flip(inputs[index] or first(self.reader))
        return copy_node(b, self.reader, inputs)

    def replace(self, model: ir.Model, *results: ir.Value) -> None:
        if self.reader is self.product:
            replace_node(model, self.product, *results)
        else:
            set_input(self.product, 1, *results)


def _avoid_saturation(model: ir.Model, context: Context) -> bool:
    """Give the products that could saturate uint8 on both sides."""
    if not any(_hazards(model)):
        return False
    make_unsigned(model)
    hazards = list(_hazards(model))
    readers = {hazard.reader for hazard in hazards}

    @cache
    def flip(value: ir.Value) -> ir.Value:
        # A table that others read too is stored once.
        tensor = dense(value) if readers.issuperset(value.consumers()) else replaceable(value)
        if tensor is None:
            return _flip_sign(following(model, value), value)
        return Builder(model, owner(value)).const(
            flipped(tensor, _UINT8), name=f"{value.name}/unsigned"
        )

    for hazard in hazards:
        hazard.replace(model, *hazard.unsigned(Builder(model, before=hazard.product), flip).outputs)
    remove_unused(model)
    context.notes.append(
        "Its int8 products are uint8, since x86 without VNNI gets int8 ones wrong."
    )
    return True


AVOID_SATURATION = Pass("uint8-products", _avoid_saturation, is_optional=False)


def saturates_on(runtime: OnnxRuntime, model: ir.Model) -> bool:
    """Say whether this processor could get a model's products wrong."""
    if not any(_hazards(model)):
        return False
    graph = ir.Graph([], [], nodes=[], opset_imports={"": _TRIAL_OPSET}, name="trial")
    trial = ir.Model(graph, ir_version=COMMON_IR_VERSION)
    graph.outputs.append(is_exact := _trial(Builder(trial, graph)))
    with runtime.load(trial, title="a product of integers") as session:
        return not session.run({})[name_of(is_exact)]


def unsign_weights(model: ir.Model) -> None:
    """Make a copy that is only run exact on any processor, and change nothing else in it."""
    for hazard in list(_hazards(model)):
        b = Builder(model, before=hazard.product)
        hazard.replace(model, *hazard.unsigned(b, partial(_flip_sign, b)).outputs)


def guard_saturation(model: ir.Model) -> bool:
    """Leave the choice between int8 and uint8 weights to the processor that loads the model."""
    if not (hazards := list(_hazards(model))):
        return False
    is_exact = _trial(Builder(model, before=model.graph[0], prefix="exact_int8"))
    for hazard in hazards:
        # Shifted outside the If: some releases cannot inline a branch in which they folded weights.
        b = Builder(model, before=hazard.product)
        unsigned = hazard.unsigned(b, partial(_flip_sign, b))
        branches = (partial(_branch, model, reader) for reader in (hazard.reader, unsigned))
        hazard.replace(model, *either(b, is_exact, *branches))
        remove_node(unsigned)
    return True


def _branch(model: ir.Model, reader: ir.Node, end: ir.Node) -> list[ir.Value]:
    return list(copy_node(Builder(model, before=end), reader, reader.inputs).outputs)


def _hazards(model: ir.Model) -> Iterator[_Hazard]:
    for node in all_nodes(model.graph):
        if node.op_type in _FUSED and node.domain in ("", "com.microsoft"):
            reader, places = node, _FUSED[node.op_type]
            if first(node).dtype == _INT8:  # Those kernels widen, and take no uint8 weights.
                continue
        elif is_integer_product(node):  # The runtime turns int8 activations into uint8.
            reader, places = made_by(node.inputs[1], "DequantizeLinear") or node, ((0, 2),)
        else:
            continue
        weights = [operand(reader, index) for index, _ in places]
        if any(map(_is_large_int8, weights)) and not _is_depthwise(node, weights[0]):
            yield _Hazard(node, reader, places)


def _is_large_int8(weights: ir.Value | None) -> bool:
    if weights is None or weights.dtype != _INT8:
        return False
    tensor = constant_tensor(weights)
    return tensor is None or any(
        part.min(initial=0) < -_LARGEST_SAFE or part.max(initial=0) > _LARGEST_SAFE
        for part in chunks(tensor)
    )


def _is_depthwise(node: ir.Node, weights: ir.Value | None) -> bool:
    shape = static_shape(weights) or ()
    return node.op_type in ("Conv", "QLinearConv") and shape[:2] == (attribute(node, "group", 1), 1)


def _flip_sign(b: Builder, value: ir.Value) -> ir.Value:
    """Shift by nodes that every release of the runtime has, and folds if it can."""
    if (tensor := dense(value)) is not None and len(tensor.shape) < 2:
        return b.const(flipped(tensor, _UINT8))
    return b.cast(b.Add(b.cast(value, ir.DataType.INT32), SHIFT), _UINT8)


def _trial(b: Builder) -> ir.Value:
    shape = (_TRIAL_SIDE, _TRIAL_SIDE)
    sums = b.MatMulInteger(np.full(shape, 255, np.uint8), np.full(shape, 127, np.int8))
    return b.Equal(b.ReduceMin(sums, keepdims=0), _TRIAL_SIDE * 255 * 127)
