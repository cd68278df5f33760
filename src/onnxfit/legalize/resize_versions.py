"""Resize and Upsample across opsets.

Up to opset 10 coordinates are asymmetric, and the nearest pixel is found by rounding down along
an axis that grows and up along one that shrinks. From opset 11 attributes say all this.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Operand
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.legalize.move import CannotMove, Move

_COORDINATES = "coordinate_transformation_mode"
_NOTHING = np.zeros(0, np.float32)


def adapt_resize(move: Move) -> Sequence[ir.Value] | None:
    """Restate a Resize or an Upsample."""
    if move.rises_to(11):
        return [_spell_out(move)]
    if move.falls_below(19) and move.setting(_COORDINATES) == "half_pixel_symmetric":
        raise CannotMove("half_pixel_symmetric needs opset 19")
    if move.falls_below(18) and move.setting("axes"):
        _cover_all_axes(move)
    if move.b.opset < 11:
        return [_old_form(move)]
    if move.rises_to(13):
        _modernize(move)
    elif move.falls_below(13):
        for name in ("roi", "scales"):
            if move.input(name) is None:
                move.set(name, _NOTHING)
    return None


def _spell_out(move: Move) -> ir.Value:
    b, mode, scales = move.b, move.setting("mode"), move.setting("scales")

    def resize(x: ir.Value, factors: Operand, rounding: str | None) -> ir.Value:
        roi = _NOTHING if b.opset < 13 else None
        settings = {_COORDINATES: "asymmetric", "nearest_mode": rounding}
        return b.Resize(x, roi, factors, mode=mode, **settings)

    if mode != "nearest":
        return resize(move.data, scales, None)
    if move.node.op_type == "Upsample" or (isinstance(scales, list) and min(scales) >= 1):
        return resize(move.data, scales, "floor")
    if isinstance(scales, ir.Value):
        return resize(resize(move.data, b.Min(scales, 1), "ceil"), b.Max(scales, 1), "floor")
    shrunk = resize(move.data, [min(scale, 1.0) for scale in scales], "ceil")
    return shrunk if max(scales) <= 1 else resize(shrunk, [max(s, 1.0) for s in scales], "floor")


def _modernize(move: Move) -> None:
    for name in ("roi", "scales"):
        if move.setting(name) == []:
            move.set(name, None)
    if move.setting(_COORDINATES) == "tf_half_pixel_for_nn":
        if (move.setting("mode"), move.setting("nearest_mode")) != ("nearest", "floor"):
            raise CannotMove("tf_half_pixel_for_nn exists only below opset 13")
        move.set(_COORDINATES, "half_pixel")
        move.set("nearest_mode", "round_prefer_ceil")


def _cover_all_axes(move: Move) -> None:
    b, count = move.b, move.rank
    axes = [axis % count for axis in move.setting("axes")]

    def spread(name: str, others: Operand, picks: list[int]) -> None:
        given = move.setting(name)
        if isinstance(given, list) and isinstance(others, list):
            move.set(name, [[*given, *others][pick] for pick in picks])
        else:
            move.set(name, b.Gather(b.Concat(move.input(name), others, axis=0), picks))

    picks = [axes.index(axis) if axis in axes else len(axes) + axis for axis in range(count)]
    if move.setting("scales"):
        spread("scales", [1.0] * count, picks)
    if move.setting("sizes"):
        shape = static_shape(move.data)
        spread("sizes", list(shape) if shape else b.Shape(move.data), picks)
    if move.setting("roi"):
        starts = [axes.index(axis) if axis in axes else -2 for axis in range(count)]
        ends = [start + len(axes) if start >= 0 else -1 for start in starts]
        spread("roi", [0.0, 1.0], starts + ends)
    move.set("axes", None)


def _old_form(move: Move) -> ir.Value:
    b, mode = move.b, move.setting("mode")
    scales = move.setting("scales") or _scales_from_sizes(move)
    if move.written_for >= 11 and not _old_form_matches(move, scales):
        raise CannotMove("it samples in a way that needs opset 11")
    if b.opset == 10:
        return b.Resize(move.data, scales, mode=mode)
    known = isinstance(scales, list)
    if move.node.op_type == "Resize" and not (known and min(scales) >= 1):
        raise CannotMove("only constant scales of 1 or more are possible below opset 10")
    if b.opset < 9 and not known:
        raise CannotMove("scales that are computed need opset 9")
    return b.Upsample(move.data, scales=scales, mode=mode)


def _scales_from_sizes(move: Move) -> list[float]:
    sizes, before = move.constant("sizes"), dims(move.data)
    if before is None or not all(before):
        raise CannotMove("sizes need opset 11, or a static shape from --shape")
    scales = np.divide(sizes, np.array(before)).astype(np.float32)
    if np.floor(scales * np.array(before, np.float32)).tolist() != sizes:
        raise CannotMove("no scales give its sizes, and sizes need opset 11")
    return [float(scale) for scale in scales]


def _old_form_matches(move: Move, scales: list[float] | ir.Value) -> bool:
    if move.setting("antialias") or move.setting("keep_aspect_ratio_policy") not in (
        None,
        "stretch",
    ):
        return False
    mode, coordinates, rounding = map(move.setting, ("mode", _COORDINATES, "nearest_mode"))
    if mode != "nearest" or isinstance(scales, ir.Value):
        return bool(mode == "linear" and coordinates == "asymmetric")
    if coordinates == "asymmetric":
        return all(scale == 1 or rounding == ("floor" if scale > 1 else "ceil") for scale in scales)
    # Growing by a whole number repeats each pixel, wherever its centre is taken to be.
    centred = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    return bool(centred and all(scale.is_integer() for scale in scales))
