"""One node for each Resize: constants in the place of a computed size, and no unused inputs.

Resize(x, sizes=Concat(Shape(x)[:2], [h, w]))  ->  Resize(x, sizes=[h, w], axes=[2, 3])
Resize(x, sizes=Shape(x) * [1, 1, 2, 2])       ->  Resize(x, scales=[1, 1, 2, 2])
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.shapes import static_shape
from onnxfit.graph.sizes import Dim, Element, elements, is_size, quotient, sizes
from onnxfit.simplify.rewrite import set_input, set_setting

ROI, SCALES, SIZES = 1, 2, 3
_OPTIONAL_SINCE, _AXES_SINCE = 13, 18
_EXACT_BELOW = 2**24
_CLOSE_UP_TO = 512  # Here a scale's last bit moves a sample by less than 1e-4 pixels.


def is_cropping(node: ir.Node) -> bool:
    return bool(attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def simplify_resize(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Edit a Resize in place."""
    changed = _fix_size(model, node)
    if model.opset_imports[""] >= _OPTIONAL_SINCE:
        for index in (ROI, SCALES, SIZES):
            given = operand(node, index)
            ignored = static_shape(given) == (0,) or (index == ROI and not is_cropping(node))
            if given is not None and ignored:
                set_input(node, index, None)
                changed = True
    return node.outputs[0] if changed else None


def _fix_size(model: ir.Model, node: ir.Node) -> bool:
    target, given = operand(node, SIZES), sizes(node.inputs[0])
    wanted = elements(target)
    if not wanted or not given or constant_tensor(target) is not None or is_cropping(node):
        return False
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    axes = [axis % len(given) for axis in attribute(node, "axes", range(len(given)))]
    if len(axes) != len(wanted):
        return False
    builder = Builder(model, before=node)
    scales = [_exact_scale(given[axis], size) for axis, size in zip(axes, wanted, strict=True)]
    if builder.opset < _AXES_SINCE:
        scales = [
            scale or _close_scale(node, given[axis], size)
            for scale, axis, size in zip(scales, axes, wanted, strict=True)
        ]
    if None not in scales:
        set_input(node, SCALES, builder.const(np.array(scales, np.float32)))
        set_input(node, SIZES, None)
        return True
    resized = {axis: size for axis, size in zip(axes, wanted, strict=True) if size != given[axis]}
    if builder.opset < _AXES_SINCE or not all(isinstance(n, int) for n in resized.values()):
        return False
    # ONNX Runtime moves a quantised Resize to channels-last, and then cannot load one with axes.
    if (source := node.inputs[0]) and (
        source.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
        or any(before.op_type == "DequantizeLinear" for before in node.predecessors())
    ):
        return False
    set_setting(model, node, "axes", list(resized))
    set_input(node, SIZES, builder.const(np.array(list(resized.values()), np.int64)))
    return True


def _exact_scale(given: Dim, wanted: Element) -> float | None:
    """Return the ratio of two sizes if float32 holds it exactly."""
    if isinstance(given, int) and isinstance(wanted, int):
        if not 0 < given < _EXACT_BELOW or not 0 < wanted < _EXACT_BELOW:
            return None
        scale = float(np.float32(wanted / given))
        return scale if scale * given == wanted else None
    factor = quotient(wanted, given) if is_size(wanted) else None
    return factor if isinstance(factor, int) and factor > 0 else None


def _close_scale(node: ir.Node, given: Dim, wanted: Element) -> float | None:
    """Return the float32 just above the ratio of two sizes, if that resizes as the ratio does.

    One just below would round the size down.
    """
    if not isinstance(given, int) or not isinstance(wanted, int):
        return None
    if not (1 < given <= _CLOSE_UP_TO and 1 < wanted <= _CLOSE_UP_TO):
        return None
    if attribute(node, "mode", "nearest") == "nearest" and _has_tie(node, given, wanted):
        return None
    scale = np.float32(wanted / given)
    return float(
        scale if float(scale) * given > wanted else np.nextafter(scale, np.float32(np.inf))
    )


def _has_tie(node: ir.Node, given: int, wanted: int) -> bool:
    """Say whether a sample may fall just where the slightest shift picks another pixel."""
    index = np.arange(wanted)
    match attribute(node, "coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            halves = 2 * index[1:] * given
        case "half_pixel" | "pytorch_half_pixel":
            halves = (2 * index + 1) * given - wanted
        case _:
            return True
    # Each sample is at ``halves / wanted`` half pixels. Rounding turns at the odd ones.
    turns_at = wanted if attribute(node, "nearest_mode", "round").startswith("round") else 0
    return bool((halves % (2 * wanted) == turns_at).any())
