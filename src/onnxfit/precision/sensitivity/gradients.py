"""Each operator's backward step, as ONNX nodes. They rank roundings, so near enough will do."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone_node
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import MOVERS, VIEWS
from onnxfit.graph.names import fresh_name
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.graph.shapes.sizes import sizes
from onnxfit.graph.shapes.symbolic import integers
from onnxfit.graph.tensors import derived

GRADIENT_OPSET = 18

Value = ir.Value
Step = Callable[[Builder, ir.Node, int, Value], Value | None]
"""From the gradient of a node's first output to that of one input. None if it is not known."""

_NUDGE = 2.0**-7


def gradient(b: Builder, node: ir.Node, index: int, given: Sequence[Value | None]) -> Value:
    """Return an input's gradient from those of a node's outputs, of which some are None."""
    x, found = _input(node, index), None
    if node.op_type == "Split":
        parts = [g or b.Mul(y, 0.0) for g, y in zip(given, node.outputs, strict=True)]
        return b.Concat(*parts, axis=attribute(node, "axis", 0))
    if given[0] is not None and not node.domain and (step := _STEPS.get(node.op_type)):
        found = step(b, node, index, given[0])
    return found or guessed_gradient(b, node, x, given)


def guessed_gradient(b: Builder, node: ir.Node, x: Value, given: Sequence[Value | None]) -> Value:
    """Take an operator to pass a relative error on as it is, in a random direction."""
    pairs = [(g, y) for g, y in zip(given, node.outputs, strict=True) if g is not None]
    reach = b.Sum(*(squares(b, b.Mul(g, y)) for g, y in pairs))
    return b.Mul(noise(b, x), b.Sqrt(b.Div(reach, b.Add(squares(b, x), 1e-30))))


def noise(b: Builder, like: Value) -> Value:
    return b.RandomNormalLike(like, seed=len(b.graph))


def squares(b: Builder, value: Value) -> Value:
    return b.ReduceSumSquare(value, keepdims=0)


def again(b: Builder, node: ir.Node, *inputs: Value | None) -> Value:
    """Run a node once more, on other leading inputs."""
    copy = clone_node(node, fresh_name(b.model, f"{node.name}/again"))
    for index, value in enumerate(inputs[: len(node.inputs)]):
        copy.replace_input_with(index, value)
    b.graph.append(copy)
    return copy.outputs[0]


def summed_to(b: Builder, g: Value, x: Value, y: Value) -> Value:
    """Undo the broadcasting of ``x`` to the shape of ``y``."""
    ours, theirs = sizes(x), sizes(y)
    if ours is not None and theirs is not None:
        padded = (1,) * (len(theirs) - len(ours)) + ours
        if all(a == 1 or a == other for a, other in zip(padded, theirs, strict=True)):
            axes = [axis for axis, size in enumerate(padded) if size == 1 != theirs[axis]]
            g = b.ReduceSum(g, axes=axes) if axes else g
            return g if len(ours) == len(theirs) else b.Reshape(g, b.Shape(x))
    shape = b.Shape(x)
    ones = b.Expand([1], b.Sub(b.Shape(b.Shape(y)), b.Shape(shape)))
    places = b.NonZero(b.Equal(b.Concat(ones, shape, axis=0), [1]))
    return b.Reshape(b.ReduceSum(g, b.Reshape(places, [-1]), noop_with_empty_axes=1), shape)


def _input(node: ir.Node, index: int) -> Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _finite(b: Builder, g: Value) -> Value:
    return b.Where(b.Less(b.Abs(g), 1e30), g, np.float32(0))


def _ratio(b: Builder, y: Value, x: Value) -> Value:
    return b.Div(b.Cast(b.Size(y), to=FLOAT), b.Cast(b.Size(x), to=FLOAT))


def _passed(b: Builder, g: Value, x: Value, y: Value) -> Value:
    return b.Mul(g, b.Cast(b.Equal(x, y), to=FLOAT))


def _arithmetic(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    x, y, other = _input(node, index), node.outputs[0], node.inputs[index - 1]
    match node.op_type, index:
        case "Sub", 1:
            g = b.Neg(g)
        case "Mul", _:
            g = b.Mul(g, other)
        case "Div", 0:
            g = b.Div(g, other)
        case "Div", 1:
            g = _finite(b, b.Neg(b.Div(b.Mul(g, y), x)))
        case "Pow", 0 if other and other.dtype == FLOAT:
            g = _finite(b, b.Mul(g, b.Mul(b.Div(y, x), other)))
        case "Pow", _:
            return None
        case (("Max" | "Min"), _):
            g = _passed(b, g, x, y)
        case "Where", _:
            g = b.Where(node.inputs[0], *(g, np.float32(0))[:: 1 if index == 1 else -1])
    return summed_to(b, g, x, y)


def _unary(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    x, y = _input(node, 0), node.outputs[0]
    if index:
        return None
    match node.op_type:
        case "Identity" | "Cast" | "Dropout":
            return g
        case "Relu" | "Clip":
            return _passed(b, g, x, y)
        case "Exp":
            return b.Mul(g, y)
        case "Log":
            return _finite(b, b.Div(g, x))
        case "Sqrt" | "Reciprocal":
            return _finite(b, b.Mul(g, b.Mul(b.Div(y, x), 0.5 if node.op_type == "Sqrt" else -1.0)))
    return b.Mul(g, b.Div(b.Sub(again(b, node, b.Add(x, _NUDGE)), y), _NUDGE))


def _matrix_product(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    left, right, y = _input(node, 0), _input(node, 1), node.outputs[0]
    if index == 2:
        return summed_to(b, g, _input(node, 2), y)
    if min(rank(left) or 0, rank(right) or 0) < 2 or attribute(node, "transA"):
        return None
    is_turned, alpha = attribute(node, "transB", 0), attribute(node, "alpha", 1.0)
    if index == 0:
        operands, turns = (g, right), {"transB": int(not is_turned)}
    else:
        operands, turns = (g, left) if is_turned else (left, g), {"transA": 1}
    found = b.node("FusedMatMul", *operands, domain="com.microsoft", alpha=alpha, **turns).outputs[
        0
    ]
    shapes = [sizes(value) or () for value in (_input(node, index), y)]
    if shapes[0][:-2] == shapes[1][:-2]:
        return found
    return summed_to(b, found, _input(node, index), found)


def _convolution(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    weights, shape = constant_tensor(node.inputs[1]), static_shape(node.inputs[1])
    if index or not shape or "output_shape" in node.attributes:
        return None
    count, group = len(shape) - 2, attribute(node, "group", 1)
    strides, dilations = (list(attribute(node, k, [1] * count)) for k in ("strides", "dilations"))
    spans = [(size - 1) * gap for size, gap in zip(shape[2:], dilations, strict=True)]
    before = list(attribute(node, "pads", [0] * count))[:count]
    if attribute(node, "auto_pad", "").startswith("SAME"):
        before = [max(span + 1 - step, 0) // 2 for span, step in zip(spans, strides, strict=True)]
    settings = {"strides": strides, "dilations": dilations, "group": group}
    left = [span - pad for span, pad in zip(spans, before, strict=True)]
    if node.op_type == "ConvTranspose":
        g = b.Conv(g, node.inputs[1], pads=[*before, *spans], **settings)
    elif weights is not None and set(strides) == {1} and min(left) >= 0:
        # A convolution by the mirrored kernel runs far faster than ConvTranspose.
        turned = (group * shape[1], shape[0] // group, *shape[2:])

        def mirror() -> np.ndarray:
            kernels = weights.numpy().reshape(group, turned[1], shape[1], -1)
            return np.ascontiguousarray(kernels.swapaxes(1, 2)[..., ::-1]).reshape(turned)

        after = list(attribute(node, "pads", [0] * 2 * count))[count:]
        pads = [*left, *(max(span - pad, 0) for span, pad in zip(spans, after, strict=True))]
        g = b.Conv(g, b.const(derived(mirror, FLOAT, turned)), pads=pads, **settings)
    else:
        spare = [step - 1 for step in strides]
        g = b.ConvTranspose(
            g, node.inputs[1], pads=[*before, *[0] * count], output_padding=spare, **settings
        )
    return b.Slice(g, [0] * len(shape), b.Shape(node.inputs[0]))


def _norm(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    x, scale, count = _input(node, 0), operand(node, 1), rank(node.inputs[0])
    if index or not count or attribute(node, "training_mode"):
        return None
    epsilon, by_channel = attribute(node, "epsilon", 1e-5), [-1, *[1] * (count - 2)]
    if node.op_type == "BatchNormalization":
        gain = b.Div(scale, b.Sqrt(b.Add(node.inputs[4], epsilon)))
        return b.Mul(g, b.Reshape(gain, by_channel))
    is_instance = node.op_type == "InstanceNormalization"
    axes = list(range(2 if is_instance else attribute(node, "axis", -1) % count, count))
    g = b.Mul(g, b.Reshape(scale, by_channel) if is_instance else scale)
    if node.op_type != "RMSNormalization":
        x, g = (b.Sub(each, b.ReduceMean(each, axes=axes)) for each in (x, g))
    variance = b.Add(b.ReduceMean(b.Mul(x, x), axes=axes), epsilon)
    along = b.Div(b.ReduceMean(b.Mul(g, x), axes=axes), variance)
    return b.Div(b.Sub(g, b.Mul(x, along)), b.Sqrt(variance))


def _softmax(b: Builder, node: ir.Node, _: int, g: Value) -> Value:
    y, axes = node.outputs[0], [attribute(node, "axis", -1)]
    if node.op_type == "LogSoftmax":
        return b.Sub(g, b.Mul(b.Exp(y), b.ReduceSum(g, axes=axes)))
    # A row that is all padding may be NaN, which the graph then replaces.
    return _finite(b, b.Mul(y, b.Sub(g, b.ReduceSum(b.Mul(g, y), axes=axes))))


def _reduction(b: Builder, node: ir.Node, _: int, g: Value) -> Value | None:
    x, y = _input(node, 0), node.outputs[0]
    if not attribute(node, "keepdims", 1) and rank(y):
        if not (axes := integers(b.model, node, "axes")):
            return None
        g, y = (b.Unsqueeze(each, axes=axes) for each in (g, y))
    if "Max" in node.op_type or "Min" in node.op_type:
        return _passed(b, g, x, y)
    return b.Expand(g if node.op_type == "ReduceSum" else b.Mul(g, _ratio(b, y, x)), b.Shape(x))


def _resampling(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    x, y = _input(node, 0), node.outputs[0]
    if index:
        return None
    if node.op_type == "MaxPool":
        return _passed(b, b.Resize(g, sizes=b.Shape(x)), x, b.Resize(y, sizes=b.Shape(x)))
    smoothly = (
        {"mode": "linear", "antialias": 1} if node.op_type == "Resize" and rank(x) == 4 else {}
    )
    return b.Mul(b.Resize(g, sizes=b.Shape(x), **smoothly), _ratio(b, y, x))


def _movement(b: Builder, node: ir.Node, index: int, g: Value) -> Value | None:
    kind, x = node.op_type, _input(node, index)
    if kind == "Concat":
        axis = attribute(node, "axis")
        ends = [b.Gather(b.Shape(value), [axis]) for value in node.inputs[: index + 1]]
        start = np.zeros(1, np.int64) if not index else ends[0]
        for size in ends[1:index]:
            start = b.Add(start, size)
        return b.Slice(g, start, b.Add(start, ends[-1]), [axis])
    if index:
        return None
    if kind in VIEWS:
        return b.Reshape(g, b.Shape(x), allowzero=1)
    if kind == "Transpose":
        perm = attribute(node, "perm")
        return b.Transpose(g, perm=np.argsort(perm).tolist() if perm else None)
    if kind == "Expand":
        return summed_to(b, g, x, node.outputs[0])
    # Whatever else only copies elements is run on their numbers, from 1. Padding gets a 0.
    count = b.Add(b.Cast(b.Size(x), to=FLOAT), 1.0)
    numbers = b.Range(np.float32(0), count, np.float32(1))
    everything = [1], [2**62]
    own = b.Reshape(b.Slice(numbers, *everything), b.Shape(x), allowzero=1)
    places = again(b, node, own, *((node.inputs[1], None) if kind == "Pad" else ()))
    flat = b.Reshape(b.Cast(places, to=ir.DataType.INT64), [-1]), b.Reshape(g, [-1])
    totals = b.ScatterElements(b.Mul(numbers, 0.0), *flat, reduction="add")
    return b.Reshape(b.Slice(totals, *everything), b.Shape(x), allowzero=1)


_UNARY = """Identity Cast Dropout Relu Clip Exp Log Sqrt Reciprocal Neg Abs Sigmoid Tanh Erf Sin Cos
    LeakyRelu PRelu HardSigmoid HardSwish Gelu Elu Selu Celu Softplus Softsign Mish Swish Atan"""
_STEPS: dict[str, Step] = {
    **dict.fromkeys(MOVERS | {"Pad"}, _movement),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Where"), _arithmetic),
    **dict.fromkeys(_UNARY.split(), _unary),
    **dict.fromkeys(("MatMul", "Gemm"), _matrix_product),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **{f"{kind}Normalization": _norm for kind in ("Layer", "RMS", "Instance", "Batch")},
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **{f"Reduce{kind}": _reduction for kind in ("Sum", "Mean", "Max", "Min")},
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduction),
    **dict.fromkeys(("AveragePool", "MaxPool", "Resize"), _resampling),
}
