"""Let a Conv do the padding with zeros that comes before it."""

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand, scalar
from onnxfit.graph.shapes import infer_outputs, rank
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.graph.shapes.symbolic import integers
from onnxfit.passes.rewrite import (
    first,
    is_private,
    is_sound,
    made_by,
    rename,
    set_input,
    set_setting,
)
from onnxfit.passes.simplify.qdq.groups import is_per_tensor, zero_point

_Pads = dict[int, tuple[int, int]]
"""How much is added before and after each axis that is padded."""


def absorb_pad(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    """Edit a Conv in place. In between may be quantisation, or an added axis of size 1."""
    if attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    between, zero = _quantization_before(conv)
    view = made_by([*between, conv][0].inputs[0], "Unsqueeze", "Reshape")
    if view is not None and is_sound(view) and is_private(view.outputs[0]):
        between.insert(0, view)
    reader = [*between, conv][0]
    pad = made_by(reader.inputs[0], "Pad")
    pads = zero_pads(model, pad, zero) if pad and is_sound(pad) else None
    if pads and reader is view:
        pads = _after_view(view, pads)
    count = rank(conv.inputs[0]) or 0
    own = attribute(conv, "pads", [0] * 2 * (count - 2))
    if pad is None or not pads or min(pads) < 2 or len(own) != 2 * (count - 2):
        return None
    if reader is view and view.op_type == "Reshape" and not _shrink_target(model, view, pads):
        return None
    added = [pads.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(2, count)]
    conv.attributes.pop("auto_pad", None)
    set_setting(model, conv, "pads", [a + b for a, b in zip(own, added, strict=True)])
    set_input(reader, 0, first(pad))
    for node in between:
        infer_outputs(model, node)
        rename(model, node.outputs[0], "unpadded")
    return conv.outputs[0]


def _quantization_before(conv: ir.Node) -> tuple[list[ir.Node], float | None]:
    """Return the nodes that quantise for a Conv alone, and what is zero before them."""
    dequantize = made_by(conv.inputs[0], "DequantizeLinear")
    if dequantize is None or not is_private(first(conv)) or not is_per_tensor(dequantize):
        return [], 0
    quantize, zero = made_by(dequantize.inputs[0], "QuantizeLinear"), zero_point(dequantize)
    if quantize is None or not is_private(first(dequantize)) or not is_per_tensor(quantize):
        return [dequantize], zero
    return [quantize, dequantize], 0 if zero is not None and zero_point(quantize) == zero else None


def zero_pads(model: ir.Model, pad: ir.Node, zero: float | None) -> _Pads | None:
    """Return what a Pad adds, if that is constant and equal to ``zero``."""
    pads, count = integers(model, pad, "pads"), rank(pad.inputs[0])
    filler = attribute(pad, "value", 0) if operand(pad, 2) is None else scalar(operand(pad, 2))
    if attribute(pad, "mode", "constant") != "constant" or zero is None or filler != zero:
        return None
    axes = integers(model, pad, "axes")
    if not pads or axes is None or not count or min(pads) < 0:
        return None
    axes = axes or list(range(count))
    sides = zip(axes, pads, pads[len(axes) :], strict=False)
    return {axis % count: (begin, end) for axis, begin, end in sides if begin or end}


def _after_view(view: ir.Node, pads: _Pads) -> _Pads | None:
    """Say where padded axes are after a node, if it only adds or removes axes of size 1."""
    before, after = sizes(first(view)) or (), sizes(view.outputs[0]) or ()
    old, new = ([axis for axis, size in enumerate(each) if size != 1] for each in (before, after))
    if [before[axis] for axis in old] != [after[axis] for axis in new] or not {*pads} <= {*old}:
        return None
    return {new[old.index(axis)]: sides for axis, sides in pads.items()}


def _shrink_target(model: ir.Model, reshape: ir.Node, pads: _Pads) -> bool:
    """Fit a Reshape to its input without the padding, and say whether that could be done."""
    target = integers(model, reshape, "shape")
    if not target or 0 in target[1:]:
        return False
    for axis, sides in pads.items():
        if target[axis] != -1:
            target[axis] -= sum(sides)
    set_setting(model, reshape, "shape", target)
    return True
