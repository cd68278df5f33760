"""Following an input to the operators that give it a meaning."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand, scalar, setting
from onnxfit.graph.kinds import COMPARISONS
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.shapes import rank

_MOST_VALUES = 64  # An input shows its meaning early, and a bound keeps the whole reading linear.
_MOST_CHANNELS = 4  # A constant this small is a normalisation, not a weight.
_CASTS = frozenset(["Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"])
_KEEP_AXES = _CASTS | {"Identity", "Clip", "OptionalGetElement"}
_RESHAPES = frozenset(["Reshape", "Flatten", "Squeeze", "Expand", "Tile"])
_MOVE_DATA = _RESHAPES | {"Slice", "Split", "Gather", "Pad", "ReverseSequence"}
_MIX_DATA = frozenset(["Concat", "Where", "And", "Or", "Xor"])


@dataclass(frozen=True)
class Trail:
    """What has become of an input on its way to a value: ``gain * input + offset``."""

    axes: tuple[int | None, ...] = ()
    """The input's axis behind each of the value's last axes, as far as that is known."""
    gain: float = 1.0
    offset: float = 0.0
    threshold: float | None = None
    """Once the value is the result of a comparison, what the input was compared with."""

    def undo(self, first: float, second: float) -> tuple[float, float]:
        """Return the range of the input that leads to the range between two values."""
        low, high = sorted((end - self.offset) / self.gain for end in (first, second))
        return low, high

    def origin(self, axis: int) -> int | None:
        """Return the input's axis behind an axis of the value, counted from the end."""
        return self.axes[axis] if -len(self.axes) <= axis < 0 else None


@dataclass(frozen=True)
class Use:
    """One operand of one node."""

    node: ir.Node
    index: int
    slot: str
    """The operand's name in the schema."""
    trail: Trail
    final: bool
    """Whether the trail ends here."""

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def other(self) -> ir.Value | None:
        """The other operand of a binary operator."""
        return operand(self.node, 1 - self.index) if self.index < 2 else None

    @property
    def quantization(self) -> tuple[float, float] | None:
        """The one scale and zero point of a node that quantises the operand, or undoes that."""
        if self.index or self.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        scale, zero_point = (scalar(operand(self.node, index)) for index in (1, 2))
        return (scale, zero_point or 0.0) if scale else None

    def from_end(self, axis: int) -> int:
        """Count one of the operand's axes from the end. Zero stands for one that is unknown."""
        known = rank(self.node.inputs[self.index]) or len(self.trail.axes)
        return axis if axis < 0 else min(axis - known, 0)


def find_uses(model: ir.Model, value: ir.Value, axes: int) -> list[Use]:
    """Return the uses of an input, nearest first, through what only moves, casts or rescales it."""
    found: list[Use] = []
    seen = {value}
    waiting = deque([(value, Trail(tuple(range(axes))))])
    while waiting:
        current, trail = waiting.popleft()
        for node, index in current.uses():
            if node.op_type in ("Shape", "Size"):
                continue
            schema = schema_of(model, node)
            slot = schema.input(index).name if schema and schema.inputs else ""
            use = Use(node, index, slot, trail, final=False)
            if (onward := _through(model, use)) is None:
                use = replace(use, final=True)
            else:
                for result in node.outputs:
                    if result not in seen and len(seen) < _MOST_VALUES:
                        seen.add(result)
                        waiting.append((result, onward))
            found.append(use)
    return found


def _through(model: ir.Model, use: Use) -> Trail | None:
    """Return the trail of a node's results, or None if they are no longer the input."""
    trail, op_type = use.trail, use.op_type
    if op_type in ("Add", "Sub", "Mul", "Div"):
        return _rescaled(use)
    if op_type in COMPARISONS:
        if (limit := scalar(use.other)) is None or trail.threshold is not None:
            return None
        return replace(trail, threshold=(limit - trail.offset) / trail.gain)
    if op_type in _MIX_DATA:
        return None if use.slot == "condition" else replace(trail, axes=())
    if use.index:
        return None
    if op_type == "Not":
        return replace(trail, gain=-trail.gain, offset=1 - trail.offset)
    if op_type in _KEEP_AXES:
        return trail
    if op_type in _MOVE_DATA:
        return replace(trail, axes=())
    if op_type == "Transpose":
        order = attribute(use.node, "perm") or range(len(trail.axes))[::-1]
        return replace(trail, axes=tuple(trail.origin(axis - len(order)) for axis in order))
    if op_type == "Unsqueeze":
        added = setting(model, use.node, "axes")
        if not (trail.axes and isinstance(added, list)):
            return replace(trail, axes=())
        axes = list(trail.axes)
        for axis in sorted(axis % (len(trail.axes) + len(added)) for axis in added):
            axes.insert(axis, None)
        return replace(trail, axes=tuple(axes))
    return None


def _rescaled(use: Use) -> Trail | None:
    tensor, trail = constant_tensor(use.other), use.trail
    if tensor is None or not 0 < tensor.size <= _MOST_CHANNELS:
        return None
    number = float(np.mean(tensor.numpy().astype(np.float64)))
    match use.op_type, use.index:
        case "Add", _:
            gain, offset = 1.0, number
        case "Sub", 0:
            gain, offset = 1.0, -number
        case "Sub", 1:
            gain, offset = -1.0, number
        case "Mul", _:
            gain, offset = number, 0.0
        case "Div", 0 if number:
            gain, offset = 1 / number, 0.0
        case _:
            return None
    gain, offset = trail.gain * gain, trail.offset * gain + offset
    usable = gain and np.isfinite([gain, offset]).all()
    return replace(trail, gain=gain, offset=offset) if usable else None
