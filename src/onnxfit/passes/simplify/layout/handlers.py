"""How each operator works on transposed inputs: the handlers that let a Transpose pass a node.

Given inputs transposed by ``perm``, what was axis ``a`` is axis ``perm.index(a)``.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand
from onnxfit.graph.kinds import QUANTIZERS
from onnxfit.graph.shapes import rank
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.graph.shapes.symbolic import BROADCASTING, integers, slices
from onnxfit.passes.rewrite import first, is_sound, kind
from onnxfit.passes.simplify.layout.transposes import Perm, permutation
from onnxfit.passes.simplify.qdq.groups import holds_plain_integers, is_per_tensor
from onnxfit.passes.simplify.resize import SCALES, SIZES, is_cropping

UNARY = frozenset(
    {
        *("Abs", "Neg", "Sign", "Not", "BitwiseNot", "Floor", "Ceil", "Round", "Clip", "Cast"),
        *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "IsNaN", "IsInf", "Identity"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
        *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
        *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Shrink"),
        *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Softplus", "Softsign"),
    }
)
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
_ANY_INPUT = BROADCASTING | {"Concat", "PRelu"}
_SOFTMAX_HAS_ONE_AXIS_SINCE = 13


@dataclass(frozen=True)
class Move:
    """The edits that fit a node to transposed inputs, and how its outputs are then transposed."""

    outputs: Perm
    settings: Mapping[str, Any] = field(default_factory=dict)
    reordered: Sequence[int] = ()
    """Inputs that hold one number for each axis."""
    op_type: str = ""
    """Another operator, to which only the first input carries over."""


_Handler = Callable[[ir.Model, ir.Node, Perm], Move | None]


def data_inputs(node: ir.Node) -> Sequence[ir.Value]:
    """Return the leading inputs that have to be transposed."""
    count = None if node.op_type in _ANY_INPUT else 1
    return [value for value in node.inputs[:count] if value is not None]


def is_data(node: ir.Node, index: int) -> bool:
    return index == 0 or node.op_type in _ANY_INPUT


def movable_rank(node: ir.Node) -> int:
    """Return the rank of the data of a node that has a handler, and 0 for any other node."""
    if kind(node) not in _HANDLERS or not is_sound(node):
        return 0
    ranks = [rank(value) for value in data_inputs(node)]
    if None in ranks or (node.op_type == "Reshape" and _unit_axes(node) is None):
        return 0
    return max(filter(None, ranks), default=0)


def plan_move(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    """Return how a movable node would take transposed inputs, or None if it cannot."""
    return _HANDLERS[node.op_type](model, node, perm)


def added_axes(model: ir.Model, node: ir.Node) -> Sequence[int]:
    """Return the axes of size 1 in a node's output that its input does not have."""
    count = rank(node.outputs[0]) or 0
    if node.op_type == "Unsqueeze":
        return _axes(model, node, "axes", count) or ()
    if node.op_type == "Reshape" and count > (rank(node.inputs[0]) or 0):
        return _unit_axes(node) or ()
    return ()


def without(perm: Perm, removed: Collection[int]) -> Perm:
    """Return what is left of a permutation once some of its input's axes are gone."""
    kept = [axis for axis in range(len(perm)) if axis not in removed]
    return tuple(kept.index(axis) for axis in perm if axis not in removed)


def _axes(model: ir.Model, node: ir.Node, name: str, count: int) -> list[int] | None:
    """Return a setting that names axes, counted from the front; None if it is not constant."""
    given = integers(model, node, name)
    if given is None or not all(-count <= axis < count for axis in given):
        return None
    axes = [axis % count for axis in given]
    return axes if len(set(axes)) == len(axes) else None


def _moved(axes: Sequence[int], perm: Perm) -> list[int]:
    return [perm.index(axis) for axis in axes]


def _elementwise(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    return Move(perm)


def _along_axis(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    axes = _axes(model, node, "axis", len(perm))
    if not axes:
        return None
    axis = perm.index(axes[0])
    return Move(perm, {"axis": np.int64(axis) if node.op_type == "CumSum" else axis})


def _softmax(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    flattens = model.opset_imports[""] < _SOFTMAX_HAS_ONE_AXIS_SINCE
    return None if flattens else _along_axis(model, node, perm)


def _quantizer(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    if not holds_plain_integers(node):
        return None
    return Move(perm) if is_per_tensor(node) else _along_axis(model, node, perm)


def _reduce(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    name = "axis" if node.op_type in ("ArgMax", "ArgMin") else "axes"
    axes = _axes(model, node, name, len(perm))
    if axes is None:
        return None
    if not axes:
        kept = attribute(node, "keepdims", 1) or attribute(node, "noop_with_empty_axes")
        return Move(perm if kept else ())
    moved = sorted(_moved(axes, perm))
    outputs = perm if attribute(node, "keepdims", 1) else without(perm, axes)
    return Move(outputs, {name: moved if name == "axes" else moved[0]})


def _gather(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    axes, indices = _axes(model, node, "axis", len(perm)), rank(node.inputs[1])
    if not axes or indices not in (0, 1):
        return None
    return Move(perm if indices else without(perm, axes), {"axis": perm.index(axes[0])})


def _slice(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    cuts = slices(model, node)
    if not cuts or any(not -len(perm) <= cut[0] < len(perm) for cut in cuts):
        return None
    return Move(perm, {"axes": _moved([cut[0] % len(perm) for cut in cuts], perm)})


def _pad(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    if operand(node, 3) is not None:
        axes = _axes(model, node, "axes", len(perm))
        return Move(perm, {"axes": _moved(axes, perm)}) if axes else None
    pads = integers(model, node, "pads")
    if pads is None:
        return Move(perm, reordered=[1])
    if len(pads) != 2 * len(perm):
        return None
    return Move(perm, {"pads": [pads[side + axis] for side in (0, len(perm)) for axis in perm]})


def _tile(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    return Move(perm, reordered=[1])


def _expand(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    return Move(perm, reordered=[1]) if sizes(node.inputs[1]) == (len(perm),) else None


def _resize(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    """Move only towards channels first: many runtimes cannot resize the first two axes."""
    before, after = sizes(node.inputs[0]), sizes(node.outputs[0])
    if not before or not after or is_cropping(node):
        return None
    if any(before[axis] != after[axis] for axis in perm[:2]):
        return None
    if "axes" in node.attributes:
        axes = _axes(model, node, "axes", len(perm))
        return Move(perm, {"axes": _moved(axes, perm)}) if axes else None
    positions = (1,) if len(node.inputs) == 2 else (SCALES, SIZES)
    given = [index for index in positions if sizes(operand(node, index)) == (len(perm),)]
    return Move(perm, reordered=given) if given else None


def _squeeze(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    axes = _axes(model, node, "axes", len(perm))
    return _removing(axes, perm) if axes else None


def _removing(axes: Sequence[int], perm: Perm) -> Move:
    return Move(without(perm, axes), {"axes": sorted(_moved(axes, perm))}, op_type="Squeeze")


def _unsqueeze(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    """The new axes may go anywhere, so put them where a Transpose that follows wants them."""
    added = added_axes(model, node)
    count = len(perm) + len(added)
    if not added or count != rank(node.outputs[0]):
        return None
    kept = [axis for axis in range(count) if axis not in added]
    order = iter(kept[axis] for axis in perm)
    outputs = tuple(axis if axis in added else next(order) for axis in range(count))
    for wanted in map(permutation, node.outputs[0].consumers()):
        if wanted and len(wanted) == count and without(wanted, added) == perm:
            outputs = wanted
    return Move(outputs, {"axes": sorted(_moved(added, outputs))}, op_type="Unsqueeze")


def _reshape(model: ir.Model, node: ir.Node, perm: Perm) -> Move | None:
    if added_axes(model, node):
        return _unsqueeze(model, node, perm)
    return _removing(_unit_axes(node) or (), perm)


def _unit_axes(node: ir.Node) -> list[int] | None:
    """Return the axes of size 1 that a Reshape adds or removes, if that is all that it does."""
    before, after = sizes(first(node)), sizes(node.outputs[0])
    if before is None or after is None or len(before) == len(after):
        return None
    shorter, longer = sorted((before, after), key=len)
    extra: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (size,):
            extra.append(axis)
    only_units = all(longer[axis] == 1 for axis in extra)
    return extra if only_units and len(longer) - len(extra) == len(shorter) else None


_HANDLERS: dict[str, _Handler] = {
    **dict.fromkeys((*UNARY, *BROADCASTING, "PRelu"), _elementwise),
    **dict.fromkeys(("Concat", "Split", "CumSum", "LpNormalization"), _along_axis),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{name}" for name in _REDUCTIONS)), _reduce),
    **dict.fromkeys(SOFTMAXES, _softmax),
    **dict.fromkeys(QUANTIZERS, _quantizer),
    "Expand": _expand,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
}
