"""What a target needs that is not a matter of operators and types. Its profile lists each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, operand
from onnxfit.graph.edit import following, interpose
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.floats import FLOATS
from onnxfit.graph.kinds import COMPARISONS
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.passes.legalize.integer_ranges import Ranges, is_whole
from onnxfit.passes.legalize.lowerings.quantization import dequantize_by_one
from onnxfit.passes.legalize.precomputed import moved_weights, precompute, weights_beside_floats
from onnxfit.passes.legalize.qdq_groups import group, ungrouped
from onnxfit.passes.legalize.retyping import INDEXING, flipped
from onnxfit.passes.patterns import Op, matches_shared
from onnxfit.passes.rewrite import copy_node, first, kind, set_input, substitute, take_name
from onnxfit.passes.weights import dense
from onnxfit.targets import Profile

_BINARY = COMPARISONS | {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Where"}
_CUBE = Op("Mul", Op("Mul", "x", "x"), "x")


@dataclass(frozen=True)
class Workaround:
    """How to find what trips a target, and how to cure it."""

    find: Callable[[ir.Model], Sequence[Any]]
    """Returns nodes or outputs."""
    cure: Callable[[ir.Model, Any], None]
    cause: str
    fix: str
    is_late: bool = True
    """It comes after the lowerings. Otherwise the nodes that it adds are lowered too."""

    def apply(self, model: ir.Model) -> bool:
        """Cure all that is found, and say whether anything was."""
        found = self.find(model)
        for each in found:
            self.cure(model, each)
        return bool(found)


def _raw_bool_outputs(model: ir.Model) -> list[ir.Value]:
    def is_raw(node: ir.Node | None) -> bool:
        if node is None or node.op_type == "Cast":
            return False
        compares = node.op_type in ("Equal", "Greater", "Less")
        return not compares or any(is_whole(value.dtype) for value in node.inputs if value)

    outputs = dict.fromkeys(model.graph.outputs)
    return [v for v in outputs if v.dtype == ir.DataType.BOOL and is_raw(v.producer())]


def _compare(model: ir.Model, output: ir.Value) -> None:
    b = following(model, output)
    interpose(output, lambda value: b.Greater(b.cast(value, ir.DataType.FLOAT), 0.5))


def _maybe_negative_indices(model: ir.Model) -> list[ir.Node]:
    ranges = Ranges()
    return [
        node
        for node in all_nodes(model.graph)
        if node.op_type in INDEXING and not node.domain and _extents(node) is not None
        if (indices := node.inputs[1]) is not None and ranges.of(indices).low < 0
    ]


def _count_from_front(model: ir.Model, node: ir.Node) -> None:
    b, indices, extents = Builder(model, before=node), node.inputs[1], _extents(node)
    if (known := constant(indices)) is not None:
        shifted = b.const((known % np.array(extents)).astype(known.dtype))
    else:
        minus_one_if_negative = b.Max(b.Min(indices, 0), -1)
        # The last Max changes no valid index, and shows to a later pass that none is negative.
        shifted = b.Max(b.Sub(indices, b.Mul(minus_one_if_negative, extents)), 0)
    node.replace_input_with(1, shifted)


def _extents(node: ir.Node) -> int | list[int] | None:
    """Return the sizes of the axes that a node indexes, if they are known."""
    sizes, index_sizes = static_shape(node.inputs[0]), dims(node.inputs[1])
    if not sizes or 0 in sizes:
        return None
    if not node.op_type.endswith("ND"):
        return sizes[int(attribute(node, "axis", 0))]
    depth = index_sizes[-1] if index_sizes else None
    return None if depth is None else list(sizes[attribute(node, "batch_dims", 0) :][:depth])


def _convs_in_threes(model: ir.Model) -> list[ir.Node]:
    """WebGPU reads channels in threes when it can, which is right only if there are just three."""

    def is_hit(node: ir.Node) -> bool:
        filters, channels, *_ = static_shape(node.inputs[1]) or (1, 1)
        in_threes = channels > 3 and channels % 3 == 0 and channels % 4 != 0
        return in_threes and filters % 4 == 0 and attribute(node, "group", 1) == 1

    return [node for node in all_nodes(model.graph) if node.op_type == "Conv" and is_hit(node)]


def _pad_channels(model: ir.Model, node: ir.Node) -> None:
    b, sizes = Builder(model, before=node), list(static_shape(node.inputs[1]) or ())
    pads = [0] * (2 * len(sizes))
    pads[len(sizes) + 1] = -sizes[1] % 4
    for index in (0, 1):  # The simplifier folds the Pad of a constant weight.
        node.replace_input_with(index, b.Pad(node.inputs[index], pads=pads))


def _reshapes_of_a_batch(model: ir.Model) -> list[ir.Node]:
    def is_hit(node: ir.Node) -> bool:
        sizes, target = static_shape(node.inputs[0]), constant(node.inputs[1])
        if not sizes or target is None or not target.size or attribute(node, "allowzero"):
            return False
        return bool(target[0] == sizes[0] > 1)

    shapes = [dims(value) or [] for value in model.graph.inputs]
    has_batch = any(len(sizes) in (4, 5) and sizes[0] != 1 for sizes in shapes)
    nodes = all_nodes(model.graph) if has_batch else []
    return [node for node in nodes if node.op_type == "Reshape" and is_hit(node)]


def _copy_batch(model: ir.Model, node: ir.Node) -> None:
    target = constant(node.inputs[1])
    assert target is not None
    node.replace_input_with(1, Builder(model, before=node).const([0, *target[1:].tolist()]))


def _casts_of_constants(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    casts = (node for node in all_nodes(model.graph) if node.op_type == "Cast")
    return [n for n in casts if dense(first(n)) and first(n).dtype == dtype]


def _store_signed(model: ir.Model, node: ir.Node) -> None:
    b, tensor, wide = Builder(model, before=node), dense(first(node)), ir.DataType.FLOAT
    assert tensor is not None
    signed = b.const(flipped(tensor, ir.DataType.INT8))
    result = b.cast(b.Add(b.cast(signed, wide), 128), node.outputs[0].dtype or wide)
    substitute(model, node, take_name(model, result, node.outputs[0]))


def _dequantize(model: ir.Model, node: ir.Node) -> None:
    if isinstance(result := dequantize_by_one(Builder(model, before=node), node), ir.Value):
        substitute(model, node, take_name(model, result, node.outputs[0]))


def _norms_without_bias(model: ir.Model) -> list[ir.Node]:
    norms = (node for node in all_nodes(model.graph) if kind(node) == "LayerNormalization")
    return [node for node in norms if not operand(node, 2) and static_shape(node.inputs[1])]


def _add_bias(model: ir.Model, node: ir.Node) -> None:
    zeros = np.zeros(static_shape(node.inputs[1]) or ())
    set_input(node, 2, Builder(model, before=node).const(zeros, first(node).dtype))


def _cubes(model: ir.Model) -> list[ir.Node]:
    products = (node for node in all_nodes(model.graph) if kind(node) == "Mul")
    floats = (node for node in products if node.outputs[0].dtype in FLOATS)
    return [node for node in floats if any(matches_shared(_CUBE, node.outputs[0]))]


def _raise_to_three(model: ir.Model, node: ir.Node) -> None:
    base = next(matches_shared(_CUBE, node.outputs[0])).values["x"]
    b = Builder(model, before=node)
    result = b.Pow(base, b.const(3, base.dtype))
    substitute(model, node, take_name(model, result, node.outputs[0]))


def _vectors(node: ir.Node) -> list[ir.Value | None]:
    """A constant vector is read rightly beside a computed value, and beside other vectors."""
    among_weights = all(map(is_fixed, node.inputs)) and rank(node.outputs[0]) != 1
    return [v for v in node.inputs if rank(v) == 1 and (among_weights or not is_fixed(v))]


def _on_vectors(model: ir.Model) -> list[ir.Node]:
    binary = (node for node in all_nodes(model.graph) if kind(node) in _BINARY)
    return [node for node in binary if rank(node.outputs[0]) and _vectors(node)]


def _compute_on_rows(model: ir.Model, node: ir.Node) -> None:
    b, count = Builder(model, before=node), rank(node.outputs[0]) or 0
    row = [1] * max(count - 1, 1) + [-1]
    inputs = [b.Reshape(value, row) if value in _vectors(node) else value for value in node.inputs]
    result = copy_node(model, node, node, *inputs)
    result = b.Reshape(result, [-1]) if count == 1 else result
    substitute(model, node, take_name(model, result, node.outputs[0]))


WORKAROUNDS = {
    "negative-indices": Workaround(
        _maybe_negative_indices,
        _count_from_front,
        "reads negative indices wrongly",
        "counts them from the front",
        is_late=False,
    ),
    "bool-outputs": Workaround(
        _raw_bool_outputs, _compare, "gives boolean outputs only from float comparisons", "adds one"
    ),
    "conv-channels": Workaround(
        _convs_in_threes,
        _pad_channels,
        "miscomputes a Conv whose channels are a multiple of 3 and not of 4",
        "pads them with zeros",
    ),
    "spelled-batch": Workaround(
        _reshapes_of_a_batch,
        _copy_batch,
        "splits the batch, which breaks a Reshape to a constant batch",
        "takes that size from the input",
    ),
    "qdq-groups": Workaround(
        ungrouped,
        group,
        "takes quantised values only between quantisers that name their zero points",
        "has those around each such node",
    ),
    "uint8-constants": Workaround(
        partial(_casts_of_constants, dtype=ir.DataType.UINT8),
        _store_signed,
        "misreads constants of uint8",
        "stores them as int8",
    ),
    "int8-constants": Workaround(
        partial(_casts_of_constants, dtype=ir.DataType.INT8),
        _dequantize,
        "reads constants of int8 only through DequantizeLinear",
        "has that in place of a Cast",
    ),
    "norm-bias": Workaround(
        _norms_without_bias,
        _add_bias,
        "can crash on a LayerNormalization with no bias",
        "adds zeros",
    ),
    "cubes": Workaround(
        _cubes, _raise_to_three, "can crash on the x * x * x of a Gelu", "has a Pow there"
    ),
    "vectors": Workaround(
        _on_vectors,
        _compute_on_rows,
        "miscomputes arithmetic on a vector",
        "reshapes it to a row",
    ),
    "moved-weights": Workaround(
        moved_weights,
        precompute,
        "misreads weights that the graph rearranges",
        "stores them as they are needed",
    ),
    "float-products": Workaround(
        weights_beside_floats,
        precompute,
        "takes quantised weights only beside quantised activations",
        "stores the others as floats",
        is_late=False,
    ),
}


def workarounds_of(profile: Profile) -> list[Workaround]:
    return [WORKAROUNDS[name] for name in profile.workarounds]
