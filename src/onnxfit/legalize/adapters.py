"""The operators whose meaning changed between opsets in ways that their schemas do not show.

An adapter edits the node and returns None, or returns the values that replace its outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import is_used
from onnxfit.graph.names import fresh_name
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.legalize.move import CannotMove, Move
from onnxfit.legalize.resize_versions import adapt_resize

Results = Sequence[ir.Value | None] | None


def _softmax(move: Move) -> Results:
    """Before opset 13 these work on all the axes from ``axis`` on, as if they were one."""
    if not (move.rises_to(13) or move.falls_below(13)):
        return None
    b, x, op_type, axis = move.b, move.data, move.node.op_type, move.setting("axis")
    sizes = dims(x)
    if axis == -1 or (sizes is not None and all(size == 1 for size in sizes[axis:][1:])):
        move.set("axis", axis)  # The default changed too.
        return None
    if move.rises_to(13):
        flat = b.op(op_type, b.Flatten(x, axis=axis), axis=1)
        shape = static_shape(x) or b.Shape(x)
        return [b.Reshape(flat, shape, allowzero=1 if b.opset >= 14 else None)]
    swap = list(range(move.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return [b.Transpose(b.op(op_type, b.Transpose(x, perm=swap), axis=move.rank - 1), perm=swap)]


_OF_ONE_ELEMENT = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _reduce(move: Move) -> Results:
    op_type = move.node.op_type
    if not move.falls_below(13 if op_type == "ReduceSum" else 18):
        return None
    if not move.constant("axes") and move.setting("noop_with_empty_axes"):
        if op_type == "ReduceSumSquare":
            return [move.b.Mul(move.data, move.data)]
        return [move.b.op(_OF_ONE_ELEMENT.get(op_type, "Identity"), move.data)]
    move.set("noop_with_empty_axes", None)
    return None


def _clip(move: Move) -> Results:
    if not move.falls_below(11):
        return None
    bounds = [move.setting(name) for name in ("min", "max") if move.input(name) is not None]
    if not any(isinstance(bound, ir.Value) for bound in bounds) and bounds == sorted(bounds):
        return None
    if move.b.opset < 8:
        raise CannotMove("these bounds need Max and Min, which broadcast only from opset 8")
    x = move.data
    for op_type, name in (("Max", "min"), ("Min", "max")):
        if (bound := move.input(name)) is not None:
            x = move.b.op(op_type, x, bound)
    return [x]


def _pad(move: Move) -> Results:
    if move.falls_below(19) and move.setting("mode") == "wrap":
        raise CannotMove("mode='wrap' needs opset 19")
    if move.falls_below(18) and move.input("axes") is not None:
        axes = [axis % move.rank for axis in move.constant("axes")]
        ends = [*axes, *(axis + move.rank for axis in axes)]
        # Each end of each axis takes its amount, or the zero that is put after them all.
        picks = [ends.index(end) if end in ends else len(ends) for end in range(2 * move.rank)]
        pads = move.setting("pads")
        if isinstance(pads, ir.Value):
            move.set("pads", move.b.Gather(move.b.Concat(pads, [0], axis=0), picks))
        else:
            move.set("pads", np.take([*pads, 0], picks))
        move.set("axes", None)
    return None


def _split(move: Move) -> Results:
    count = len(move.node.outputs)
    if move.rises_to(18) and not move.setting("split"):
        move.set("split", None)
        move.set("num_outputs", count)
    elif move.falls_below(18) and move.setting("num_outputs"):
        # From opset 18 the last part may be smaller; before it, all were equal.
        move.set("num_outputs", None)
        b, axis, sizes = move.b, move.setting("axis"), dims(move.data)
        if sizes is not None and (length := sizes[axis]) is not None:
            part = -(-length // count)
            move.set("split", [*[part] * (count - 1), length - part * (count - 1)])
        else:
            whole = b.Gather(b.Shape(move.data), [axis])
            each = b.Div(b.Add(whole, count - 1), count)
            last = b.Sub(whole, b.Mul(each, count - 1))
            move.set("split", b.Concat(*[each] * (count - 1), last, axis=0))
    return None


def _slice(move: Move) -> Results:
    if move.falls_below(10) and all(step == 1 for step in move.constant("steps") or ()):
        move.set("steps", None)
    return None


def _shape(move: Move) -> Results:
    start, end = move.setting("start"), move.setting("end")
    if not move.falls_below(15) or (not start and end is None):
        return None
    end = np.iinfo(np.int64).max if end is None else end
    return [move.b.Slice(move.b.Shape(move.data), starts=[start], ends=[end])]


def _reshape(move: Move) -> Results:
    """Without ``allowzero``, a zero in the shape copies the input's size on that axis."""
    if not (move.falls_below(14) and move.setting("allowzero")):
        return None
    b, shape = move.b, move.setting("shape")
    no_zeros = isinstance(shape, list) and 0 not in shape
    if no_zeros or all(dims(move.data) or [None]):
        move.set("allowzero", None)
        return None
    lengths = static_shape(move.input("shape"))
    if lengths is None:
        raise CannotMove("allowzero=1 needs a known rank; give --shape")
    # An empty input is first made empty along every axis, so that what is copied is a zero.
    spread = b.Reshape(move.data, [-1, *[1] * (lengths[0] - 1)])
    unless_empty = b.cast(b.cast(b.Size(move.data), ir.DataType.BOOL), ir.DataType.INT64)
    spread = b.Tile(spread, b.Mul(unless_empty, [1] * lengths[0]))
    return [b.Reshape(spread, move.input("shape"))]


def _dropout(move: Move) -> Results:
    if move.falls_below(12):
        if move.constant("training_mode"):
            raise CannotMove("training_mode needs opset 12")
        move.set("ratio", None)
        move.set("training_mode", None)
    if move.rises_to(10) or move.falls_below(10) or move.falls_below(12):
        if any(map(is_used, move.node.outputs[1:])):
            raise CannotMove("its mask changed its type at opset 10, and its meaning at 12")
        move.node.resize_outputs(1)
    return None


def _batch_normalization(move: Move) -> Results:
    if move.rises_to(14):
        if any(map(is_used, move.node.outputs[1:])):
            raise CannotMove("the outputs of its training mode change at opset 14")
        move.node.resize_outputs(1)
    return None


def _group_normalization(move: Move) -> Results:
    """Scale and bias were per group, and are per channel from opset 21."""
    if move.rises_to(21):
        b = move.b
        each = b.Div(b.Shape(move.data, start=1, end=2), move.setting("num_groups"))
        for name in ("scale", "bias"):
            column = b.Unsqueeze(move.input(name), axes=[1])
            move.set(name, b.Reshape(b.Expand(column, each), [-1]))
    return None


def _gemm(move: Move) -> Results:
    if move.falls_below(11) and move.input("C") is None:
        move.set("C", move.b.const([0], move.data.dtype))
    return None


def _variadic(move: Move) -> Results:
    if move.falls_below(8):
        shapes = [None if value is None else value.shape for value in move.node.inputs]
        if any(shape is None or shape != shapes[0] for shape in shapes[1:]):
            raise CannotMove("it broadcasts only from opset 8")
    return None


def _grid_sample(move: Move) -> Results:
    renamed = {"bilinear": "linear", "bicubic": "cubic"}
    mode = move.setting("mode")
    if move.rises_to(20):
        move.set("mode", renamed.get(mode, mode))
    elif move.falls_below(20):
        if rank(move.data) not in (None, 4):
            raise CannotMove("it takes only images below opset 20")
        move.set("mode", {new: old for old, new in renamed.items()}.get(mode, mode))
    return None


def _roi_align(move: Move) -> Results:
    name, old_way = "coordinate_transformation_mode", "output_half_pixel"
    if move.rises_to(16):
        move.set(name, old_way)
    elif move.falls_below(16):
        if move.setting(name) != old_way:
            raise CannotMove("half-pixel coordinates need opset 16")
        move.set(name, None)
    return None


def _dft(move: Move) -> Results:
    if move.rises_to(20):
        move.set("axis", move.setting("axis"))  # The default changed from 1 to -2.
    elif move.falls_below(20):
        axis = move.constant("axis")
        move.set("axis", (-2 if axis is None else axis) % move.rank)
    return None


def _hamming_window(move: Move) -> Results:
    for name, old_value in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if move.rises_to(29):
            move.set(name, old_value)
        elif move.falls_below(29):
            if not math.isclose(move.setting(name), old_value, rel_tol=1e-6):
                raise CannotMove(f"{name} is fixed at {old_value:.6f} below opset 29")
            move.set(name, None)
    return None


def _quantization(move: Move) -> Results:
    scale, result = move.node.inputs[1], move.node.outputs[0]
    assert scale is not None
    quantizes = move.node.op_type == "QuantizeLinear"
    if quantizes and move.falls_below(21) and move.setting("output_dtype"):
        if move.input("y_zero_point") is None:  # Its type is the only other way to say this.
            shape = static_shape(scale)
            if shape is None or result.dtype is None:
                raise CannotMove("output_dtype needs opset 21")
            move.set("y_zero_point", move.b.const(np.zeros(shape), result.dtype))
        move.set("output_dtype", None)
    if not quantizes and move.falls_below(23) and result.dtype == scale.dtype:
        move.set("output_dtype", None)
    if move.falls_below(13):
        move.set("axis", None)  # One with a scale per channel has been lowered by now.
    return None


def _scatter(move: Move) -> Results:
    reduction = move.setting("reduction")
    if move.falls_below(needed := {"max": 18, "min": 18, "mean": 29}.get(reduction, 0)):
        raise CannotMove(f"reduction={reduction!r} needs opset {needed}")
    return None


def _pool(move: Move) -> Results:
    """From opset 22, ``ceil_mode`` leaves out a last window that would start in the padding."""
    if move.falls_below(22) and move.setting("ceil_mode") and (sizes := dims(move.data)):
        count = len(sizes) - 2
        pads = move.setting("pads") or [0] * 2 * count
        strides, dilations = (
            move.setting(name) or [1] * count for name in ("strides", "dilations")
        )
        for axis, (size, window) in enumerate(
            zip(sizes[2:], move.setting("kernel_shape"), strict=True)
        ):
            if size is not None:
                room = size + pads[axis] + pads[axis + count] - (window - 1) * dilations[axis] - 1
                if math.ceil(room / strides[axis]) * strides[axis] >= size + pads[axis]:
                    raise CannotMove("below opset 22 its ceil_mode would add a window")
    return None


def _mod(move: Move) -> Results:
    floating = move.data.dtype is not None and move.data.dtype.is_floating_point()
    if move.falls_below(28) and floating and not move.setting("fmod"):
        raise CannotMove("fmod=0 on floats needs opset 28")
    return None


def _optional_has_element(move: Move) -> Results:
    if move.falls_below(18) and move.input("input") is None:
        return [move.b.const(np.False_)]
    return None


def _scan(move: Move) -> Results:
    """At opset 8 every input and output has a batch axis in front."""
    if move.rises_to(9):
        return _scan_each_of_batch(move)
    if not move.falls_below(9):
        return None
    b, node = move.b, move.node
    for name in ("scan_input_axes", "scan_output_axes", "scan_output_directions"):
        if any(attribute(node, name, ())):
            raise CannotMove(f"{name} needs opset 9")
    batched = [b.Unsqueeze(value, axes=[0]) for value in node.inputs]
    scan = _take_body(
        b, node, [None, *batched], directions=attribute(node, "scan_input_directions")
    )
    return [b.Squeeze(value, axes=[0]) for value in scan.outputs]


def _scan_each_of_batch(move: Move) -> Results:
    b, node = move.b, move.node
    lengths, *batched = node.inputs
    if lengths is not None:
        raise CannotMove("sequence_lens exists only at opset 8")
    rows = [
        ir.Value(name=fresh_name(b.model, f"{node.name}/row"), type=value.type if value else None)
        for value in batched
    ]
    body = ir.Graph(rows, [], nodes=[], name=fresh_name(b.model, f"{node.name}/batch"))
    inner = Builder(b.model, body, prefix=b.prefix)
    scan = _take_body(inner, node, rows, scan_input_directions=attribute(node, "directions"))
    body.outputs.extend(scan.outputs)
    count = len(node.outputs)
    return b.node("Scan", *batched, outputs=count, body=body, num_scan_inputs=len(rows)).outputs


def _take_body(
    b: Builder, node: ir.Node, inputs: Sequence[ir.Value | None], **directions: Any
) -> ir.Node:
    settings = {name: node.attributes.pop(name).value for name in ("body", "num_scan_inputs")}
    scan = b.node("Scan", *inputs, outputs=len(node.outputs), **settings, **directions)
    for old, new in zip(node.outputs, scan.outputs, strict=True):
        new.type = old.type
    return scan


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

ADAPTERS: dict[str, Callable[[Move], Results]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCTIONS), _reduce),
    **dict.fromkeys(("Max", "Min", "Mean", "Sum"), _variadic),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    **dict.fromkeys(("Resize", "Upsample"), adapt_resize),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "DFT": _dft,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_normalization,
    "HammingWindow": _hamming_window,
    "Mod": _mod,
    "OptionalHasElement": _optional_has_element,
    "Pad": _pad,
    "Reshape": _reshape,
    "RoiAlign": _roi_align,
    "Scan": _scan,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
}
