"""The operators whose meaning changed between opsets in ways that their schemas do not show.

An adapter edits the node and returns None, or returns the values that replace its outputs.
"""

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
from onnxfit.passes.opset.change import CannotMove, OpsetChange
from onnxfit.passes.opset.resize import adapt_resize

Results = Sequence[ir.Value | None] | None


def _softmax(change: OpsetChange) -> Results:
    """Before opset 13 these work on all the axes from ``axis`` on, as if they were one."""
    if not (change.rises_to(13) or change.falls_below(13)):
        return None
    b, x, op_type, axis = change.b, change.data, change.node.op_type, change.setting("axis")
    sizes = dims(x)
    if axis == -1 or (sizes is not None and all(size == 1 for size in sizes[axis:][1:])):
        change.set("axis", axis)  # The default changed too.
        return None
    if change.rises_to(13):
        flat = b.op(op_type, b.Flatten(x, axis=axis), axis=1)
        shape = static_shape(x) or b.Shape(x)
        return [b.Reshape(flat, shape, allowzero=1 if b.opset >= 14 else None)]
    swap = list(range(change.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return [b.Transpose(b.op(op_type, b.Transpose(x, perm=swap), axis=change.rank - 1), perm=swap)]


_OF_ONE_ELEMENT = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _reduce(change: OpsetChange) -> Results:
    op_type = change.node.op_type
    if not change.falls_below(13 if op_type == "ReduceSum" else 18):
        return None
    if not change.constant("axes") and change.setting("noop_with_empty_axes"):
        if op_type == "ReduceSumSquare":
            return [change.b.Mul(change.data, change.data)]
        return [change.b.op(_OF_ONE_ELEMENT.get(op_type, "Identity"), change.data)]
    change.set("noop_with_empty_axes", None)
    return None


def _clip(change: OpsetChange) -> Results:
    if not change.falls_below(11):
        return None
    bounds = [change.setting(name) for name in ("min", "max") if change.input(name) is not None]
    if not any(isinstance(bound, ir.Value) for bound in bounds) and bounds == sorted(bounds):
        return None
    if change.b.opset < 8:
        raise CannotMove("these bounds need Max and Min, which broadcast only from opset 8")
    x = change.data
    for op_type, name in (("Max", "min"), ("Min", "max")):
        if (bound := change.input(name)) is not None:
            x = change.b.op(op_type, x, bound)
    return [x]


def _pad(change: OpsetChange) -> Results:
    if change.falls_below(19) and change.setting("mode") == "wrap":
        raise CannotMove("mode='wrap' needs opset 19")
    if change.falls_below(18) and change.input("axes") is not None:
        axes = [axis % change.rank for axis in change.constant("axes")]
        ends = [*axes, *(axis + change.rank for axis in axes)]
        # Each end of each axis takes its amount, or the zero that is put after them all.
        picks = [ends.index(end) if end in ends else len(ends) for end in range(2 * change.rank)]
        pads = change.setting("pads")
        if isinstance(pads, ir.Value):
            change.set("pads", change.b.Gather(change.b.Concat(pads, [0], axis=0), picks))
        else:
            change.set("pads", np.take([*pads, 0], picks))
        change.set("axes", None)
    return None


def _split(change: OpsetChange) -> Results:
    count = len(change.node.outputs)
    if change.rises_to(18) and not change.setting("split"):
        change.set("split", None)
        change.set("num_outputs", count)
    elif change.falls_below(18) and change.setting("num_outputs"):
        # From opset 18 the last part may be smaller; before it, all were equal.
        change.set("num_outputs", None)
        b, axis, sizes = change.b, change.setting("axis"), dims(change.data)
        if sizes is not None and (length := sizes[axis]) is not None:
            part = -(-length // count)
            change.set("split", [*[part] * (count - 1), length - part * (count - 1)])
        else:
            whole = b.Gather(b.Shape(change.data), [axis])
            each = b.Div(b.Add(whole, count - 1), count)
            last = b.Sub(whole, b.Mul(each, count - 1))
            change.set("split", b.Concat(*[each] * (count - 1), last, axis=0))
    return None


def _slice(change: OpsetChange) -> Results:
    if change.falls_below(10) and all(step == 1 for step in change.constant("steps") or ()):
        change.set("steps", None)
    return None


def _shape(change: OpsetChange) -> Results:
    start, end = change.setting("start"), change.setting("end")
    if not change.falls_below(15) or (not start and end is None):
        return None
    end = np.iinfo(np.int64).max if end is None else end
    return [change.b.Slice(change.b.Shape(change.data), starts=[start], ends=[end])]


def _reshape(change: OpsetChange) -> Results:
    """Without ``allowzero``, a zero in the shape copies the input's size on that axis."""
    if not (change.falls_below(14) and change.setting("allowzero")):
        return None
    b, shape = change.b, change.setting("shape")
    no_zeros = isinstance(shape, list) and 0 not in shape
    if no_zeros or all(dims(change.data) or [None]):
        change.set("allowzero", None)
        return None
    lengths = static_shape(change.input("shape"))
    if lengths is None:
        raise CannotMove("allowzero=1 needs a known rank; give --shape")
    # An empty input is first made empty along every axis, so that what is copied is a zero.
    spread = b.Reshape(change.data, [-1, *[1] * (lengths[0] - 1)])
    unless_empty = b.cast(b.cast(b.Size(change.data), ir.DataType.BOOL), ir.DataType.INT64)
    spread = b.Tile(spread, b.Mul(unless_empty, [1] * lengths[0]))
    return [b.Reshape(spread, change.input("shape"))]


def _dropout(change: OpsetChange) -> Results:
    if change.falls_below(12):
        if change.constant("training_mode"):
            raise CannotMove("training_mode needs opset 12")
        change.set("ratio", None)
        change.set("training_mode", None)
    if change.rises_to(10) or change.falls_below(10) or change.falls_below(12):
        if any(map(is_used, change.node.outputs[1:])):
            raise CannotMove("its mask changed its type at opset 10, and its meaning at 12")
        change.node.resize_outputs(1)
    return None


def _batch_normalization(change: OpsetChange) -> Results:
    if change.rises_to(14):
        if any(map(is_used, change.node.outputs[1:])):
            raise CannotMove("the outputs of its training mode change at opset 14")
        change.node.resize_outputs(1)
    return None


def _group_normalization(change: OpsetChange) -> Results:
    """Scale and bias were per group, and are per channel from opset 21."""
    if change.rises_to(21):
        b = change.b
        each = b.Div(b.Shape(change.data, start=1, end=2), change.setting("num_groups"))
        for name in ("scale", "bias"):
            column = b.Unsqueeze(change.input(name), axes=[1])
            change.set(name, b.Reshape(b.Expand(column, each), [-1]))
    return None


def _gemm(change: OpsetChange) -> Results:
    if change.falls_below(11) and change.input("C") is None:
        change.set("C", change.b.const([0], change.data.dtype))
    return None


def _variadic(change: OpsetChange) -> Results:
    if change.falls_below(8):
        shapes = [None if value is None else value.shape for value in change.node.inputs]
        if any(shape is None or shape != shapes[0] for shape in shapes[1:]):
            raise CannotMove("it broadcasts only from opset 8")
    return None


def _grid_sample(change: OpsetChange) -> Results:
    renamed = {"bilinear": "linear", "bicubic": "cubic"}
    mode = change.setting("mode")
    if change.rises_to(20):
        change.set("mode", renamed.get(mode, mode))
    elif change.falls_below(20):
        if rank(change.data) not in (None, 4):
            raise CannotMove("it takes only images below opset 20")
        change.set("mode", {new: old for old, new in renamed.items()}.get(mode, mode))
    return None


def _roi_align(change: OpsetChange) -> Results:
    name, old_way = "coordinate_transformation_mode", "output_half_pixel"
    if change.rises_to(16):
        change.set(name, old_way)
    elif change.falls_below(16):
        if change.setting(name) != old_way:
            raise CannotMove("half-pixel coordinates need opset 16")
        change.set(name, None)
    return None


def _dft(change: OpsetChange) -> Results:
    if change.rises_to(20):
        change.set("axis", change.setting("axis"))  # The default changed from 1 to -2.
    elif change.falls_below(20):
        axis = change.constant("axis")
        change.set("axis", (-2 if axis is None else axis) % change.rank)
    return None


def _hamming_window(change: OpsetChange) -> Results:
    for name, old_value in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if change.rises_to(29):
            change.set(name, old_value)
        elif change.falls_below(29):
            if not math.isclose(change.setting(name), old_value, rel_tol=1e-6):
                raise CannotMove(f"{name} is fixed at {old_value:.6f} below opset 29")
            change.set(name, None)
    return None


def _quantization(change: OpsetChange) -> Results:
    scale, result = change.node.inputs[1], change.node.outputs[0]
    assert scale is not None
    quantizes = change.node.op_type == "QuantizeLinear"
    if quantizes and change.falls_below(21) and change.setting("output_dtype"):
        if change.input("y_zero_point") is None:  # Its type is the only other way to say this.
            shape = static_shape(scale)
            if shape is None or result.dtype is None:
                raise CannotMove("output_dtype needs opset 21")
            change.set("y_zero_point", change.b.const(np.zeros(shape), result.dtype))
        change.set("output_dtype", None)
    if not quantizes and change.falls_below(23) and result.dtype == scale.dtype:
        change.set("output_dtype", None)
    if change.falls_below(13):
        change.set("axis", None)  # One with a scale per channel has been lowered by now.
    return None


def _scatter(change: OpsetChange) -> Results:
    reduction = change.setting("reduction")
    if change.falls_below(needed := {"max": 18, "min": 18, "mean": 29}.get(reduction, 0)):
        raise CannotMove(f"reduction={reduction!r} needs opset {needed}")
    return None


def _pool(change: OpsetChange) -> Results:
    """From opset 22, ``ceil_mode`` leaves out a last window that would start in the padding."""
    if change.falls_below(22) and change.setting("ceil_mode") and (sizes := dims(change.data)):
        count = len(sizes) - 2
        pads = change.setting("pads") or [0] * 2 * count
        strides, dilations = (
            change.setting(name) or [1] * count for name in ("strides", "dilations")
        )
        for axis, (size, window) in enumerate(
            zip(sizes[2:], change.setting("kernel_shape"), strict=True)
        ):
            if size is not None:
                room = size + pads[axis] + pads[axis + count] - (window - 1) * dilations[axis] - 1
                if math.ceil(room / strides[axis]) * strides[axis] >= size + pads[axis]:
                    raise CannotMove("below opset 22 its ceil_mode would add a window")
    return None


def _mod(change: OpsetChange) -> Results:
    floating = change.data.dtype is not None and change.data.dtype.is_floating_point()
    if change.falls_below(28) and floating and not change.setting("fmod"):
        raise CannotMove("fmod=0 on floats needs opset 28")
    return None


def _optional_has_element(change: OpsetChange) -> Results:
    if change.falls_below(18) and change.input("input") is None:
        return [change.b.const(np.False_)]
    return None


def _scan(change: OpsetChange) -> Results:
    """At opset 8 every input and output has a batch axis in front."""
    if change.rises_to(9):
        return _scan_each_of_batch(change)
    if not change.falls_below(9):
        return None
    b, node = change.b, change.node
    for name in ("scan_input_axes", "scan_output_axes", "scan_output_directions"):
        if any(attribute(node, name, ())):
            raise CannotMove(f"{name} needs opset 9")
    batched = [b.Unsqueeze(value, axes=[0]) for value in node.inputs]
    scan = _take_body(
        b, node, [None, *batched], directions=attribute(node, "scan_input_directions")
    )
    return [b.Squeeze(value, axes=[0]) for value in scan.outputs]


def _scan_each_of_batch(change: OpsetChange) -> Results:
    b, node = change.b, change.node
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

ADAPTERS: dict[str, Callable[[OpsetChange], Results]] = {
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
