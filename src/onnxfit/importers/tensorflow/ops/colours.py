"""Adjusting an image's contrast, hue and saturation. The last axis holds the three colours."""

from collections.abc import Sequence

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import Context, Value


def _hsv(b: Context, x: Value) -> list[Value]:
    """Return the hue in turns, the saturation and the value, each with a last axis of 1."""
    red, green, blue = _three(b, x)
    value = b.Max(red, green, blue)
    span = b.Sub(value, b.Min(red, green, blue))
    divisor = b.Where(b.Greater(span, 0), span, 1)

    def sixths(rising: Value, falling: Value, middle: int) -> Value:
        return b.Add(b.Div(b.Sub(rising, falling), divisor), middle)

    others = b.Where(b.Equal(green, value), sixths(blue, red, 2), sixths(red, green, 4))
    hue = b.Div(b.Where(b.Equal(red, value), sixths(green, blue, 0), others), 6)
    is_lit = b.Greater(value, 0)
    return [
        b.Sub(hue, b.Floor(hue)),
        b.Where(is_lit, b.Div(span, b.Where(is_lit, value, 1)), 0),
        value,
    ]


def _rgb(b: Context, hue: Value, value: Value, span: Value) -> Value:
    """Each colour is the value, less a share of the span that depends on its distance in hue."""
    turns = b.Add(hue, [1 / 2, 1 / 6, 5 / 6])
    distance = b.Abs(b.Sub(b.Sub(turns, b.Floor(turns)), 0.5))
    return b.Sub(value, b.Mul(span, b.Clip(b.Sub(b.Mul(distance, 6), 1), 0, 1)))


def _three(b: Context, x: Value) -> Sequence[Value]:
    return b.node("Split", x, axis=-1, num_outputs=3, outputs=3).outputs


@flex("RGBToHSV")
def to_hsv(b: Context, x: Value) -> Value:
    return b.Concat(*_hsv(b, x), axis=-1)


@flex("HSVToRGB")
def from_hsv(b: Context, x: Value) -> Value:
    hue, saturation, value = _three(b, x)
    return _rgb(b, hue, value, b.Mul(saturation, value))


@flex("AdjustHue")
def adjust_hue(b: Context, x: Value, turn: Value) -> Value:
    hue, _, value = _hsv(b, x)
    return _rgb(b, b.Add(hue, turn), value, b.Sub(value, b.ReduceMin(x, [-1])))


@flex("AdjustSaturation")
def adjust_saturation(b: Context, x: Value, factor: Value) -> Value:
    """The hue stays, so each colour's distance from the largest grows by one factor."""
    _, saturation, value = _hsv(b, x)
    growth = b.Div(
        b.Clip(b.Mul(saturation, factor), 0, 1), b.Where(b.Greater(saturation, 0), saturation, 1)
    )
    return b.Sub(value, b.Mul(b.Sub(value, x), growth))


@flex("AdjustContrastv2")
def adjust_contrast(b: Context, x: Value, factor: Value) -> Value:
    mean = b.ReduceMean(x, [-3, -2])
    return b.Add(b.Mul(b.Sub(x, mean), factor), mean)
