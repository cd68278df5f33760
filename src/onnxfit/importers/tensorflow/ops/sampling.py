"""Random numbers that TFLite has no builtin for."""

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tensorflow.ops.sparse import sorting_order
from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.ops.sampling import draw

PINNABLE = frozenset({"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "FlexTruncatedNormal"})
"""If each of their ONNX draws is one small number, so is their result."""
DRAWS = PINNABLE | {"MULTINOMIAL", "FlexRandomUniformInt", "FlexRandomShuffle"}

_REDRAWS = 4  # Then two in ten million are still outside, and are clipped.


@flex("RandomUniformInt")
def integers(
    b: Context, shape: Value, low: Value, high: Value, *, seed: int = 0, seed2: int = 0
) -> Value:
    span, share = b.int64(b.Sub(high, low)), draw(b, "Uniform", shape, seed, seed2)
    steps = b.cast(b.Mul(share, b.Cast(span, to=share.dtype)), INT64)
    return b.Add(b.Min(steps, b.Sub(span, 1)), b.int64(low))


@flex("TruncatedNormal")
def truncated_normal(b: Context, shape: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    """What lies more than two deviations out is drawn again."""
    x = draw(b, "Normal", shape, seed, seed2)
    for count in range(1, 1 + _REDRAWS):
        other = draw(b, "Normal", shape, seed, seed2 + count * bool(seed or seed2))
        x = b.Where(b.Greater(b.Abs(x), 2), other, x)
    return b.Clip(x, -2, 2)


@flex("RandomShuffle")
def shuffle(b: Context, x: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return b.Gather(x, sorting_order(b, draw(b, "Uniform", b.sizes(x, 0, 1), seed, seed2)))
