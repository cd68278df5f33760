"""Resize and Upsample across opsets.

Up to opset 10 coordinates are asymmetric, and the nearest pixel is found by rounding down along
an axis that grows and up along one that shrinks. From opset 11 attributes say all this.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Operand
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.opset.change import CannotMove, OpsetChange

_COORDINATES = "coordinate_transformation_mode"
_NOTHING = np.zeros(0, np.float32)


def adapt_resize(change: OpsetChange) -> Sequence[ir.Value] | None:
    """Restate a Resize or an Upsample."""
    if change.rises_to(11):
        return [_spell_out(change)]
    if change.falls_below(19) and change.setting(_COORDINATES) == "half_pixel_symmetric":
        raise CannotMove("half_pixel_symmetric needs opset 19")
    if change.falls_below(18) and change.setting("axes"):
        _cover_all_axes(change)
    if change.b.opset < 11:
        return [_old_form(change)]
    if change.rises_to(13):
        _modernize(change)
    elif change.falls_below(13):
        for name in ("roi", "scales"):
            if change.input(name) is None:
                change.set(name, _NOTHING)
    return None


def _spell_out(change: OpsetChange) -> ir.Value:
    b, mode, scales = change.b, change.setting("mode"), change.setting("scales")

    def resize(x: ir.Value, factors: Operand, rounding: str | None) -> ir.Value:
        roi = _NOTHING if b.opset < 13 else None
        settings = {_COORDINATES: "asymmetric", "nearest_mode": rounding}
        return b.Resize(x, roi, factors, mode=mode, **settings)

    if mode != "nearest":
        return resize(change.data, scales, None)
    if change.node.op_type == "Upsample" or (isinstance(scales, list) and min(scales) >= 1):
        return resize(change.data, scales, "floor")
    if isinstance(scales, ir.Value):
        return resize(resize(change.data, b.Min(scales, 1), "ceil"), b.Max(scales, 1), "floor")
    shrunk = resize(change.data, [min(scale, 1.0) for scale in scales], "ceil")
    return shrunk if max(scales) <= 1 else resize(shrunk, [max(s, 1.0) for s in scales], "floor")


def _modernize(change: OpsetChange) -> None:
    for name in ("roi", "scales"):
        if change.setting(name) == []:
            change.set(name, None)
    if change.setting(_COORDINATES) == "tf_half_pixel_for_nn":
        if (change.setting("mode"), change.setting("nearest_mode")) != ("nearest", "floor"):
            raise CannotMove("tf_half_pixel_for_nn exists only below opset 13")
        change.set(_COORDINATES, "half_pixel")
        change.set("nearest_mode", "round_prefer_ceil")


def _cover_all_axes(change: OpsetChange) -> None:
    b, count = change.b, change.rank
    axes = [axis % count for axis in change.setting("axes")]

    def spread(name: str, others: Operand, picks: list[int]) -> None:
        given = change.setting(name)
        if isinstance(given, list) and isinstance(others, list):
            change.set(name, [[*given, *others][pick] for pick in picks])
        else:
            change.set(name, b.Gather(b.Concat(change.input(name), others, axis=0), picks))

    picks = [axes.index(axis) if axis in axes else len(axes) + axis for axis in range(count)]
    if change.setting("scales"):
        spread("scales", [1.0] * count, picks)
    if change.setting("sizes"):
        shape = static_shape(change.data)
        spread("sizes", list(shape) if shape else b.Shape(change.data), picks)
    if change.setting("roi"):
        starts = [axes.index(axis) if axis in axes else -2 for axis in range(count)]
        ends = [start + len(axes) if start >= 0 else -1 for start in starts]
        spread("roi", [0.0, 1.0], starts + ends)
    change.set("axes", None)


def _old_form(change: OpsetChange) -> ir.Value:
    b, mode = change.b, change.setting("mode")
    scales = change.setting("scales") or _scales_from_sizes(change)
    if change.written_for >= 11 and not _old_form_matches(change, scales):
        raise CannotMove("it samples in a way that needs opset 11")
    if b.opset == 10:
        return b.Resize(change.data, scales, mode=mode)
    known = isinstance(scales, list)
    if change.node.op_type == "Resize" and not (known and min(scales) >= 1):
        raise CannotMove("only constant scales of 1 or more are possible below opset 10")
    if b.opset < 9 and not known:
        raise CannotMove("scales that are computed need opset 9")
    return b.Upsample(change.data, scales=scales, mode=mode)


def _scales_from_sizes(change: OpsetChange) -> list[float]:
    sizes, before = change.constant("sizes"), dims(change.data)
    if before is None or not all(before):
        raise CannotMove("sizes need opset 11, or a static shape from --shape")
    scales = np.divide(sizes, np.array(before)).astype(np.float32)
    if np.floor(scales * np.array(before, np.float32)).tolist() != sizes:
        raise CannotMove("no scales give its sizes, and sizes need opset 11")
    return [float(scale) for scale in scales]


def _old_form_matches(change: OpsetChange, scales: list[float] | ir.Value) -> bool:
    if change.setting("antialias") or change.setting("keep_aspect_ratio_policy") not in (
        None,
        "stretch",
    ):
        return False
    mode, coordinates, rounding = map(change.setting, ("mode", _COORDINATES, "nearest_mode"))
    if mode != "nearest" or isinstance(scales, ir.Value):
        return bool(mode == "linear" and coordinates == "asymmetric")
    if coordinates == "asymmetric":
        return all(scale == 1 or rounding == ("floor" if scale > 1 else "ceil") for scale in scales)
    # Growing by a whole number repeats each pixel, wherever its centre is taken to be.
    centred = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    return bool(centred and all(scale.is_integer() for scale in scales))
