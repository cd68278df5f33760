"""One node for each Resize: constants in the place of a computed size, and no unused inputs.

Resize(x, sizes=Concat(Shape(x)[:2], [h, w]))  ->  Resize(x, sizes=[h, w], axes=[2, 3])
Resize(x, sizes=Shape(x) * [1, 1, 2, 2])       ->  Resize(x, scales=[1, 1, 2, 2])
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import static_shape
from onnxfit.graph.shapes.sizes import Dim, Element, elements, is_size, quotient, sizes
from onnxfit.passes.rewrite import set_input, set_setting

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


def scales_for_sizes(node: ir.Node, *, exact: bool) -> list[float] | None:
    """Return constant scales that resize as a node's sizes do, if there are any."""
    scales = []
    for _, given, wanted in _targets(node):
        scale = _exact_scale(given, wanted) or (
            None if exact else _close_scale(node, given, wanted)
        )
        if scale is None:
            return None
        scales.append(scale)
    return scales or None


def _targets(node: ir.Node) -> list[tuple[int, Dim, Element]]:
    """Return each axis that ``sizes`` covers, with its size before and after."""
    given, wanted = sizes(node.inputs[0]), elements(operand(node, SIZES))
    stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if not wanted or not given or is_cropping(node) or not stretches:
        return []
    axes = [axis % len(given) for axis in attribute(node, "axes", range(len(given)))]
    if len(axes) != len(wanted):
        return []
    return [(axis, given[axis], size) for axis, size in zip(axes, wanted, strict=True)]


def _fix_size(model: ir.Model, node: ir.Node) -> bool:
    if constant_tensor(operand(node, SIZES)) is not None:
        return False
    builder = Builder(model, before=node)
    has_axes = builder.opset >= _AXES_SINCE
    if scales := scales_for_sizes(node, exact=has_axes):
        set_input(node, SCALES, builder.const(np.array(scales, np.float32)))
        set_input(node, SIZES, None)
        return True
    if not has_axes or not (resized := _constant_sizes(node)):
        return False
    set_setting(model, node, "axes", list(resized))
    set_input(node, SIZES, builder.const(np.array(list(resized.values()), np.int64)))
    return True


def _constant_sizes(node: ir.Node) -> dict[int, Element]:
    """Return the new size of each axis that changes, if all of those are constant."""
    resized = {axis: wanted for axis, given, wanted in _targets(node) if wanted != given}
    return resized if all(isinstance(size, int) for size in resized.values()) else {}


def opset_for_resizes(model: ir.Model) -> int:
    """Return the opset at which each Resize to a constant size is one node, once simplified."""
    opset = model.opset_imports[""]
    resizes = (n for n in all_nodes(model.graph) if n.op_type == "Resize" and opset < _AXES_SINCE)
    computed = (node for node in resizes if constant_tensor(operand(node, SIZES)) is None)
    return _AXES_SINCE if any(map(_constant_sizes, computed)) else opset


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
