"""Fewer axes, for targets with a limit. Neighbours that an operator treats alike become one.

The Reshapes around each such node cancel against those of the next.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, setting
from onnxfit.graph.kinds import COMPARISONS
from onnxfit.graph.shapes import infer_outputs, static_shape
from onnxfit.passes.legalize.lowerings.registry import Lowered, given, lowers
from onnxfit.passes.legalize.retyping import copy_node
from onnxfit.passes.rewrite import set_setting

_Shape = tuple[int, ...]
_FEW = 4
"""Every target takes this many axes."""
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "And", "Or", "PRelu")
_UNARY = ("Abs", "Cast", "Clip", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu")
_UNARY_TOO = ("Log", "Neg", "Not", "Relu", "Sigmoid", "Sqrt", "Tanh", "Sin", "Cos", "Floor")
_REDUCING = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2")


def _shapes(values: Sequence[ir.Value]) -> list[_Shape] | None:
    """Return static shapes, brought to one rank, if that is a high one."""
    shapes = [shape for value in values if (shape := static_shape(value)) is not None]
    count = max(map(len, shapes), default=0)
    if len(shapes) < len(values) or count <= _FEW or any(0 in shape for shape in shapes):
        return None
    return [(1,) * (count - len(shape)) + shape for shape in shapes]


def _runs(labels: Sequence[Hashable]) -> list[list[int]]:
    """Group neighbouring axes that have one label. Those with None are dropped."""
    axes = [axis for axis, label in enumerate(labels) if label is not None]
    return [list(run) for _, run in itertools.groupby(axes, labels.__getitem__)]


def _merged(b: Builder, value: ir.Value, shape: _Shape, runs: list[list[int]]) -> ir.Value:
    if static_shape(value) == ():
        return value
    return b.Reshape(value, [math.prod(shape[axis] for axis in run) for run in runs])


def _again(
    b: Builder, node: ir.Node, inputs: Sequence[ir.Value | None], **changes: object
) -> Lowered:
    """Repeat a node on other inputs, and give its results their old shapes."""
    copy = copy_node(b, node, inputs)
    for name, value in changes.items():
        set_setting(b.model, copy, name, value)
    infer_outputs(b.model, copy)
    pairs = zip(copy.outputs, node.outputs, strict=True)
    return [b.Reshape(new, list(static_shape(old) or ())) for new, old in pairs]


@lowers(*_BROADCASTING, *sorted(COMPARISONS), *_UNARY, *_UNARY_TOO, "MatMul")
def merge_broadcast_axes(b: Builder, node: ir.Node) -> Lowered:
    if (shapes := _shapes(given(node))) is None:
        return None
    labels: list[Hashable] = [
        tuple(size == 1 for size in sizes) if max(sizes) > 1 else None
        for sizes in zip(*shapes, strict=True)
    ]
    if node.op_type == "MatMul":
        if any(len(static_shape(value) or ()) < 2 for value in node.inputs):
            return None
        labels[-2:] = ["rows", "columns"]
    runs, each = _runs(labels), iter(shapes)
    return _again(b, node, [value and _merged(b, value, next(each), runs) for value in node.inputs])


@lowers("Softmax", "LogSoftmax", "Concat", "Split", "Gather", "ArgMax", "ArgMin")
def merge_around_axis(b: Builder, node: ir.Node) -> Lowered:
    data = given(node) if node.op_type == "Concat" else given(node)[:1]
    if (shapes := _shapes(data)) is None or _shapes([*data, *node.outputs]) is None:
        return None
    if "Softmax" in node.op_type and b.opset < 13:  # It spans all the axes from this one on.
        at = attribute(node, "axis", 1)
        return _again(b, node, [b.Reshape(data[0], [-1, math.prod(shapes[0][at:])])], axis=1)
    axis = setting(b.model, node, "axis") % len(shapes[0])
    runs = [list(range(axis)), [axis], list(range(axis + 1, len(shapes[0])))]
    merged = [_merged(b, value, shape, runs) for value, shape in zip(data, shapes, strict=True)]
    return _again(b, node, [*merged, *node.inputs[len(data) :]], axis=1)


@lowers(*_REDUCING)
def merge_reduced_axes(b: Builder, node: ir.Node) -> Lowered:
    x, axes = given(node)[0], setting(b.model, node, "axes")
    if (shapes := _shapes([x])) is None or not isinstance(axes, list) or not axes:
        return None
    count = len(shapes[0])
    labels = [axis in axes or axis - count in axes for axis in range(count)]
    runs = _runs(labels)
    reduced = [index for index, run in enumerate(runs) if labels[run[0]]]
    result = b.op(node.op_type, _merged(b, x, shapes[0], runs), axes=reduced)
    return b.Reshape(result, list(static_shape(node.outputs[0]) or ()))


@lowers("Slice")
def slice_axis_by_axis(b: Builder, node: ir.Node) -> Lowered:
    x = given(node)[0]
    starts, ends, axes, steps = (
        setting(b.model, node, k) for k in ("starts", "ends", "axes", "steps")
    )
    if (shapes := _shapes([x, node.outputs[0]])) is None:
        return None
    if any(isinstance(each, ir.Value) for each in (starts, ends, axes, steps)):
        return None
    sizes = list(shapes[0])
    for index, axis in enumerate(axes or range(len(starts))):
        rows = b.Reshape(x, [math.prod(sizes[:axis]), sizes[axis], -1])
        step = steps and [steps[index]]
        x = b.Slice(rows, starts=[starts[index]], ends=[ends[index]], axes=[1], steps=step)
        sizes[axis] = shapes[1][axis]
    return b.Reshape(x, sizes)


@lowers("Transpose")
def merge_moved_axes(b: Builder, node: ir.Node) -> Lowered:
    if (found := _blocks(node)) is None:
        return None
    sizes, perm = found
    moved = b.Transpose(b.Reshape(node.inputs[0], sizes), perm=perm) if perm else node.inputs[0]
    return b.Reshape(moved, list(static_shape(node.outputs[0]) or ()))


@lowers("Transpose")
def move_one_axis_at_a_time(b: Builder, node: ir.Node) -> Lowered:
    if (found := _blocks(node)) is None:
        return None
    (sizes, perm), x = found, node.inputs[0]
    order = list(range(len(perm)))
    for place, axis in enumerate(perm):
        if (at := order.index(axis)) != place:
            parts = (order[:place], order[place:at], [axis], order[at + 1 :])
            four = [math.prod(sizes[each] for each in part) for part in parts]
            x = b.Transpose(b.Reshape(x, four), perm=[0, 2, 1, 3])
            order.insert(place, order.pop(at))
    return b.Reshape(x, list(static_shape(node.outputs[0]) or ()))


def _blocks(node: ir.Node) -> tuple[list[int], list[int]] | None:
    """Return the sizes of the runs of axes that a Transpose keeps together, and their new order."""
    if (shapes := _shapes(given(node))) is None:
        return None
    shape = shapes[0]
    perm = [axis for axis in attribute(node, "perm", range(len(shape))[::-1]) if shape[axis] > 1]
    kept = sorted(perm)
    runs = _runs([perm.index(a) - kept.index(a) if a in perm else None for a in range(len(shape))])
    sizes = [math.prod(shape[axis] for axis in run) for run in runs]
    return sizes, sorted(range(len(runs)), key=lambda index: perm.index(runs[index][0]))
