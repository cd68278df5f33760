"""The gradients that a model computes for itself, as for a saliency map or a force field."""

from onnxfit.graph.shapes.sizes import elements
from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tflite.context import Context, Value


@flex("ReluGrad", "Relu6Grad", "LeakyReluGrad")
def of_relu(b: Context, gradient: Value, x: Value, *, alpha: float = 0.0) -> Value:
    is_open = b.And(b.Greater(x, 0), b.Less(x, 6)) if op_name(b) == "Relu6Grad" else b.Greater(x, 0)
    return b.Where(is_open, gradient, b.Mul(gradient, alpha) if alpha else 0)


@flex("SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad")
def from_result(b: Context, y: Value, gradient: Value) -> Value:
    slopes = {
        "SigmoidGrad": lambda: b.Mul(y, b.Sub(1, y)),
        "TanhGrad": lambda: b.Sub(1, b.Mul(y, y)),
        "SqrtGrad": lambda: b.Div(0.5, y),
        "RsqrtGrad": lambda: b.Mul(b.Mul(b.Mul(y, y), y), -0.5),
        "ReciprocalGrad": lambda: b.Neg(b.Mul(y, y)),
    }
    return b.Mul(gradient, slopes[op_name(b)]())


@flex("EluGrad", "SeluGrad")
def of_elu(b: Context, gradient: Value, y: Value) -> Value:
    slope, floor = (
        (1.0, 1.0) if op_name(b) == "EluGrad" else (1.0507009873554805, 1.7580993408473766)
    )
    return b.Mul(gradient, b.Where(b.Less(y, 0), b.Add(y, floor), slope))


@flex("SoftplusGrad")
def of_softplus(b: Context, gradient: Value, x: Value) -> Value:
    return b.Mul(gradient, b.Sigmoid(x))


@flex("BiasAddGrad")
def of_bias(b: Context, gradient: Value, *, data_format: str = "NHWC") -> Value:
    channels = b.rank(gradient) - 1 if data_format == "NHWC" else 1
    return b.ReduceSum(gradient, [a for a in range(b.rank(gradient)) if a != channels], keepdims=0)


@flex("BroadcastGradientArgs")
def summed_axes(b: Context, *shapes: Value) -> list[Value]:
    """Unless the shapes are equal, each operand's gradient is summed over its axes of size 1."""
    counts = [b.fixed_dims(shape)[0] for shape in shapes]
    padded = [b.vector([1] * (max(counts) - n), s) for n, s in zip(counts, shapes, strict=True)]
    known = [elements(shape) or () for shape in padded]
    if counts[0] == counts[1] and known[0] == known[1] and None not in known[0]:
        return [b.vector(), b.vector()]
    if all(isinstance(size, int) for sizes in known for size in sizes):
        return [b.vector([axis for axis, n in enumerate(sizes) if n == 1]) for sizes in known]
    gaps = b.Add(b.ReduceSum(b.Abs(b.Sub(*padded))), abs(counts[0] - counts[1]))
    return [b.Reshape(b.NonZero(b.And(b.Equal(s, 1), b.Greater(gaps, 0))), [-1]) for s in padded]
