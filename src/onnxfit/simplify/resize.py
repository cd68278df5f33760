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
from onnxfit.graph.sizes import Dim, Element, elements, quotient, sizes
from onnxfit.simplify.rewrite import set_input, set_setting

ROI, SCALES, SIZES = 1, 2, 3
_OPTIONAL_SINCE, _AXES_SINCE = 13, 18
_EXACT_BELOW = 2**24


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
    if None not in scales:
        set_input(node, SCALES, builder.const(np.array(scales, np.float32)))
        set_input(node, SIZES, None)
        return True
    resized = {axis: size for axis, size in zip(axes, wanted, strict=True) if size != given[axis]}
    if builder.opset < _AXES_SINCE or not all(isinstance(n, int) for n in resized.values()):
        return False
    set_setting(model, node, "axes", list(resized))
    set_input(node, SIZES, builder.const(np.array(list(resized.values()), np.int64)))
    return True


def _exact_scale(given: Dim, wanted: Element) -> float | None:
    """Return the ratio of two sizes if float32 holds it exactly.

    Any other scale may round to another size, and places the samples by itself, not by the ratio.
    """
    if isinstance(given, int) and isinstance(wanted, int):
        if not 0 < given < _EXACT_BELOW or not 0 < wanted < _EXACT_BELOW:
            return None
        scale = float(np.float32(wanted / given))
        return scale if scale * given == wanted else None
    factor = None if wanted is None else quotient(wanted, given)
    return factor if isinstance(factor, int) and factor > 0 else None
