"""Let a Conv do the padding with zeros that comes before it."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand, scalar, setting
from onnxfit.graph.names import fresh_name
from onnxfit.graph.shapes import infer_outputs, rank
from onnxfit.simplify.quantized import cancel_requantization, is_per_tensor, zero_point
from onnxfit.simplify.rewrite import first, is_private, is_sound, made_by, set_input, substitute


def absorb_pad(model: ir.Model, conv: ir.Node) -> ir.Value | None:
    """Edit a Conv in place. Quantising in between changes nothing, since it keeps a zero zero."""
    if attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    readers, zero = _through_quantization(conv)
    pad = made_by(readers[0].inputs[0], "Pad")
    added = _spatial_pads(model, pad, zero) if pad and is_sound(pad) else None
    own = attribute(conv, "pads", [0] * len(added or ()))
    if pad is None or added is None or len(own) != len(added):
        return None
    conv.attributes.pop("auto_pad", None)
    conv.attributes["pads"] = ir.AttrInt64s("pads", list(map(sum, zip(own, added, strict=True))))
    set_input(readers[0], 0, first(pad))
    for reader in readers[:-1]:
        infer_outputs(model, reader)
        reader.outputs[0].name = fresh_name(model, f"{reader.outputs[0].name}/unpadded")
    if len(readers) == 3 and (same := cancel_requantization(model, readers[0])):
        substitute(model, readers[0], same)
    return conv.outputs[0]


def _through_quantization(conv: ir.Node) -> tuple[list[ir.Node], float | None]:
    """Return the nodes from which to look for a Pad down to the Conv, and what zero is there."""
    dequantize = made_by(conv.inputs[0], "DequantizeLinear")
    if dequantize is None or not is_private(first(conv)) or not is_per_tensor(dequantize):
        return [conv], 0
    quantize, zero = made_by(dequantize.inputs[0], "QuantizeLinear"), zero_point(dequantize)
    if quantize is None or not is_private(first(dequantize)) or not is_per_tensor(quantize):
        return [dequantize, conv], zero
    return [quantize, dequantize, conv], 0 if zero_point(quantize) == zero is not None else None


def _spatial_pads(model: ir.Model, pad: ir.Node, zero: float | None) -> list[int] | None:
    pads, count = setting(model, pad, "pads"), rank(pad.inputs[0])
    filler = attribute(pad, "value", 0) if operand(pad, 2) is None else scalar(operand(pad, 2))
    if attribute(pad, "mode", "constant") != "constant" or zero is None or filler != zero:
        return None
    axes = setting(model, pad, "axes")
    if not isinstance(pads, list) or isinstance(axes, ir.Value) or not count:
        return None
    axes = [axis % count for axis in axes or range(count)]
    begin, end = (dict(zip(axes, half, strict=False)) for half in (pads, pads[len(axes) :]))
    if min(pads) < 0 or any(side.get(axis) for side in (begin, end) for axis in (0, 1)):
        return None
    return [side.get(axis, 0) for side in (begin, end) for axis in range(2, count)]
