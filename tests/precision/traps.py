"""Small float32 models that each hold one trap for a precision converter.

They come from public bug reports. Weights named ``w``, ``w2``, ... are always safe to narrow,
together with the MatMul or Conv that reads them.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]

FLOAT32_MIN = np.finfo(np.float32).min


@dataclass(frozen=True)
class Case:
    """A model and one set of inputs for it."""

    model: onnx.ModelProto
    inputs: dict[str, Array]
    external_data: bool = False


CaseBuilder = Callable[[Generator], Case]

CASES: dict[str, CaseBuilder] = {}


def case(builder: CaseBuilder) -> CaseBuilder:
    """Register a builder under its function name."""
    CASES[builder.__name__] = builder
    return builder


# Arrays


def f32(values: ArrayLike) -> Array:
    """Return the values as float32."""
    return np.asarray(values, dtype=np.float32)


def i64(values: ArrayLike) -> Array:
    """Return the values as int64."""
    return np.asarray(values, dtype=np.int64)


def normal(rng: Generator, *shape: int, std: float = 1.0) -> Array:
    """Return zero-mean activations."""
    return f32(rng.normal(0.0, std, shape))


def pixels(rng: Generator, *shape: int) -> Array:
    """Return image values between zero and one."""
    return f32(rng.random(shape))


def dense(rng: Generator, rows: int = 32, columns: int = 32, gain: float = 1.0) -> Array:
    """Return a MatMul weight that scales its input's spread by about ``gain``."""
    return normal(rng, rows, columns, std=gain / rows**0.5)


def kernel(rng: Generator, outputs: int = 8, inputs: int = 3, gain: float = 1.0) -> Array:
    """Return a 3x3 Conv weight that scales its input's spread by about ``gain``."""
    return normal(rng, outputs, inputs, 3, 3, std=gain / (9 * inputs) ** 0.5)


# Models


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those of every nested subgraph."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk(attribute.g.node)


def branch(nodes: Iterable[onnx.NodeProto], name: str) -> onnx.GraphProto:
    """Return the nested subgraph with the given name."""
    graphs: list[onnx.GraphProto] = [a.g for node in walk(nodes) for a in node.attribute]
    return next(graph for graph in graphs if graph.name == name)


def build(
    text: str,
    weights: Mapping[str, Array],
    opset: int = 17,
    domains: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """Parse a graph, attach its initializers and give every node a unique name."""
    opsets = {"": opset, **(domains or {})}
    imports = ", ".join(f'"{domain}": {version}' for domain, version in opsets.items())
    ir_version = max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    model = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]> main {text}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    for index, node in enumerate(walk(model.graph.node)):
        node.name = f"{node.op_type}_{index}"
    return model


# Resize: scales stay float32 whatever the data type, and their position moves by opset


@case
def resize_opset10(rng: Generator) -> Case:
    """Scales are input 1, not input 2, and must stay float32."""
    text = """(float[1,3,10,10] x) => (float[1,8,16,16] y) {
        h = Conv(x, w)
        y = Resize<mode="linear">(h, scales)
    }"""
    weights = {"w": kernel(rng), "scales": f32([1, 1, 2, 2])}
    return Case(build(text, weights, opset=10), {"x": pixels(rng, 1, 3, 10, 10)})


@case
def resize_opset11_empty_inputs(rng: Generator) -> Case:
    """One empty tensor stands for both roi and scales, and must still read as absent."""
    text = """(float[1,3,10,10] x) => (float[1,8,12,12] y) {
        h = Conv(x, w)
        y = Resize<mode="linear">(h, empty, empty, sizes)
    }"""
    weights = {"w": kernel(rng), "empty": f32([]), "sizes": i64([1, 8, 12, 12])}
    return Case(build(text, weights, opset=11), {"x": pixels(rng, 1, 3, 10, 10)})


@case
def resize_opset13_omitted_inputs(rng: Generator) -> Case:
    """Optional inputs are left out by empty name, and scales come from a Constant node."""
    text = """(float[1,3,10,10] x) => (float[1,8,12,12] y) {
        h = Conv(x, w)
        scales = Constant<value=float[4] {1, 1, 2, 2}>()
        up = Resize<mode="nearest">(h, "", scales)
        y = Resize<mode="linear">(up, "", "", sizes)
    }"""
    weights = {"w": kernel(rng), "sizes": i64([1, 8, 12, 12])}
    return Case(build(text, weights, opset=13), {"x": pixels(rng, 1, 3, 10, 10)})


@case
def resize_shared_scales(rng: Generator) -> Case:
    """One constant is both the scales of a Resize and an operand of narrowable arithmetic."""
    text = """(float[1,3,6,6] x) => (float[1,8,8,8] y) {
        h = Conv(x, w)
        weighted = Mul(h, scales)
        y = Resize<mode="nearest">(weighted, "", scales)
    }"""
    weights = {"w": kernel(rng), "scales": f32([1, 1, 2, 2])}
    return Case(build(text, weights), {"x": pixels(rng, 1, 3, 6, 6)})


@case
def resize_computed_scales(rng: Generator) -> Case:
    """A computed scale of 1.1 rounds down in float16, and the output loses a row."""
    text = """(float[1,3,12,12] x, float[2] target) => (float[1,8,H,W] y) {
        h = Conv(x, w)
        ratio = Div(target, extent)
        scales = Concat<axis=0>(ones, ratio)
        y = Resize<mode="linear">(h, "", scales)
    }"""
    weights = {"w": kernel(rng), "extent": f32([10, 10]), "ones": f32([1, 1])}
    inputs = {"x": pixels(rng, 1, 3, 12, 12), "target": f32([11, 11])}
    return Case(build(text, weights), inputs)


# Types that live in attributes


@case
def cast_to_float(rng: Generator) -> Case:
    """Existing casts to float32, from integers and from floats, feed narrowable nodes."""
    text = """(float[4,32] x, int64[4,1] keep) => (float[4,32] y) {
        h = MatMul(x, w)
        same = Cast<to=1>(h)
        mask = Cast<to=1>(keep)
        y = Mul(same, mask)
    }"""
    inputs = {"x": normal(rng, 4, 32), "keep": i64([[1], [1], [0], [1]])}
    return Case(build(text, {"w": dense(rng)}), inputs)


@case
def constant_value_floats(rng: Generator) -> Case:
    """The value_float and value_floats attributes have no half-precision form."""
    text = """(float[4,32] x) => (float[4,4] y) {
        h = MatMul(x, w)
        gain = Constant<value_float=0.75>()
        bias = Constant<value_floats=[0.1, -0.2, 0.3, -0.4]>()
        scaled = Mul(h, gain)
        y = Add(scaled, bias)
    }"""
    return Case(build(text, {"w": dense(rng, 32, 4)}), {"x": normal(rng, 4, 32)})


@case
def constant_of_shape(rng: Generator) -> Case:
    """ConstantOfShape is float32 through its value, or by default when it has none."""
    text = """(float[N,32] x) => (float[N,64] y) {
        h = MatMul(x, w)
        shape = Shape(h)
        halves = ConstantOfShape<value=float[1] {0.5}>(shape)
        zeros = ConstantOfShape(shape)
        shifted = Add(h, halves)
        y = Concat<axis=1>(shifted, zeros)
    }"""
    return Case(build(text, {"w": dense(rng)}), {"x": normal(rng, 4, 32)})


@case
def random_times_zero(rng: Generator) -> Case:
    """Random generators fix their type by attribute or by default; the noise is muted."""
    text = """(float[4,32] x, float[1] noise_scale) => (float[4,32] y) {
        h = MatMul(x, w)
        gaussian = RandomNormalLike<dtype=1>(h)
        uniform = RandomUniform<shape=[4, 32]>()
        noise = Add(gaussian, uniform)
        muted = Mul(noise, noise_scale)
        y = Add(h, muted)
    }"""
    inputs = {"x": normal(rng, 4, 32), "noise_scale": f32([0])}
    return Case(build(text, {"w": dense(rng)}), inputs)


# Operators with inputs or kernels that cannot be narrowed


@case
def range_float(rng: Generator) -> Case:
    """Range has no half-precision form here, and a rounded limit changes its length."""
    text = """(float[1,32] x, float limit) => (float[N,4] y) {
        h = MatMul(x, w)
        steps = Range(start, limit, delta)
        ramp = Div(steps, limit)
        column = Unsqueeze(ramp, axis)
        y = Mul(column, h)
    }"""
    weights = {"w": dense(rng, 32, 4), "start": f32(0), "delta": f32(1), "axis": i64([1])}
    return Case(build(text, weights), {"x": normal(rng, 1, 32), "limit": f32(2501)})


@case
def non_max_suppression(rng: Generator) -> Case:
    """Boxes, scores and thresholds must be float32, while the boxes are also gathered."""
    text = """(float[1,12,32] x, float[1,1,12] scores) => (float[1,K,4] y, int64[K,3] kept) {
        offsets = MatMul(x, w)
        boxes = Add(anchors, offsets)
        kept = NonMaxSuppression(boxes, scores, most, overlap, floor)
        index = Gather<axis=1>(kept, box_column)
        y = Gather<axis=1>(boxes, index)
    }"""
    corners = np.repeat(np.arange(4) * 150.0, 3)[:, None]
    weights = {
        "w": dense(rng, 32, 4),
        "anchors": f32(corners + np.array([10, 10, 110, 110])),
        "most": i64([10]),
        "overlap": f32([0.5]),
        "floor": f32([0.2]),
        "box_column": i64(2),
    }
    scores = f32(rng.permutation(np.linspace(0.05, 0.95, 12))).reshape(1, 1, 12)
    return Case(build(text, weights), {"x": normal(rng, 1, 12, 32), "scores": scores})


@case
def grid_sample(rng: Generator) -> Case:
    """Normalised coordinates on a wide image need more bits than float16 has."""
    text = """(float[1,3,4,1922] x, float[1,8,8,2] grid) => (float[1,8,8,8] y) {
        h = Conv(x, w)
        y = GridSample<align_corners=1>(h, grid)
    }"""
    inputs = {"x": pixels(rng, 1, 3, 4, 1922), "grid": f32(rng.uniform(-1, 1, (1, 8, 8, 2)))}
    return Case(build(text, {"w": kernel(rng)}), inputs)


@case
def top_k(rng: Generator) -> Case:
    """TopK has one float and one integer output, and only the first may be cast."""
    text = """(float[4,32] x) => (float[4,3] y, int64[4,3] index) {
        h = MatMul(x, w)
        logits = Add(h, prior)
        best, index = TopK(logits, k)
        y = Softmax(best)
    }"""
    prior = f32(rng.permutation(8))
    weights = {"w": dense(rng, 32, 8, gain=0.1), "prior": prior, "k": i64([3])}
    return Case(build(text, weights), {"x": normal(rng, 4, 32)})


# Subgraphs, functions and sequences


@case
def if_captures(rng: Generator) -> Case:
    """Branches read a graph input, an activation and a weight from the outer scope."""
    text = """(float[4,32] x, bool flag) => (float[4,32] y) {
        h = MatMul(x, w)
        y = If(flag) <
            then_branch = taken() => (float[4,32] a) {
                projected = MatMul(x, w2)
                a = Add(projected, h)
            },
            else_branch = skipped() => (float[4,32] b) { b = Sub(h, x) }
        >
    }"""
    inputs = {"x": normal(rng, 4, 32), "flag": np.array(True)}
    return Case(build(text, {"w": dense(rng), "w2": dense(rng)}), inputs)


@case
def if_output_kept_wide(rng: Generator) -> Case:
    """Branches end in Resize and Max; keeping those float32 needs casts inside the subgraphs."""
    text = """(float[1,3,6,6] x, bool flag) => (float[1,8,8,8] y) {
        h = Conv(x, w)
        y = If(flag) <
            then_branch = taken() => (float[1,8,8,8] a) {
                a = Resize<mode="linear">(h, "", scales)
            },
            else_branch = skipped() => (float[1,8,8,8] b) {
                tiled = Tile(h, repeats)
                b = Max(tiled, zero)
            }
        >
    }"""
    weights = {
        "w": kernel(rng),
        "scales": f32([1, 1, 2, 2]),
        "repeats": i64([1, 1, 2, 2]),
        "zero": f32(0),
    }
    return Case(build(text, weights), {"x": pixels(rng, 1, 3, 6, 6), "flag": np.array(True)})


@case
def loop_carried(rng: Generator) -> Case:
    """A carried value must have one type going in and out, beside captures and scan outputs."""
    text = """(float[4,32] x, int64 trips) => (float[4,32] y, float[T,4,32] history) {
        h = MatMul(x, w)
        y, history = Loop(trips, "", x) <
            body = step(int64 i, bool go, float[4,32] state)
                => (bool again, float[4,32] next, float[4,32] seen) {
                again = Identity(go)
                mixed = MatMul(state, w2)
                summed = Add(mixed, h)
                next = Tanh(summed)
                seen = Sub(next, state)
            }
        >
    }"""
    weights = {"w": dense(rng), "w2": dense(rng, gain=0.5)}
    return Case(build(text, weights), {"x": normal(rng, 4, 32), "trips": i64(5)})


@case
def local_function(rng: Generator) -> Case:
    """A function called twice hides float32 constants, one set by the caller's attribute."""
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, w)
        first = local.Gate<gain=1.702>(h)
        mixed = MatMul(first, w2)
        y = local.Gate<gain=1.0>(mixed)
    }
    <domain: "local", opset_import: ["": 17]>
    Gate <gain> (value) => (result) {
        slope = Constant<value_float: float = @gain>()
        half = Constant<value=float {0.5}>()
        scaled = Mul(value, slope)
        gate = Sigmoid(scaled)
        centred = Sub(gate, half)
        result = Add(value, centred)
    }"""
    model = build(text, {"w": dense(rng), "w2": dense(rng)}, domains={"local": 1})
    return Case(model, {"x": normal(rng, 4, 32)})


@case
def sequence_ops(rng: Generator) -> Case:
    """Sequences cannot be cast, and SequenceEmpty is float32 by default."""
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, w)
        parts = SplitToSequence<axis=1>(h, width)
        tail = SequenceAt(parts, second)
        active = Relu(tail)
        none = SequenceEmpty()
        one = SequenceInsert(none, active)
        two = SequenceInsert(one, tail)
        y = ConcatFromSequence<axis=1>(two)
    }"""
    weights = {"w": dense(rng), "width": i64(16), "second": i64(1)}
    return Case(build(text, weights), {"x": normal(rng, 4, 32)})


# Graph boundaries, names and storage


@case
def initializers_as_inputs(rng: Generator) -> Case:
    """Weights are also listed as graph inputs, so the two declarations must agree."""
    text = """(float[4,32] x, float[32,32] w, float[32] bias) => (float[4,32] y) {
        h = MatMul(x, w)
        y = Add(h, bias)
    }"""
    weights = {"w": dense(rng), "bias": normal(rng, 32)}
    return Case(build(text, weights), {"x": normal(rng, 4, 32)})


@case
def output_also_consumed(rng: Generator) -> Case:
    """A float32 graph output also feeds later narrowable nodes."""
    text = """(float[4,32] x) => (float[4,32] hidden, float[4,32] y) {
        hidden = MatMul(x, w)
        mixed = MatMul(hidden, w2)
        y = Add(mixed, hidden)
    }"""
    return Case(build(text, {"w": dense(rng), "w2": dense(rng)}), {"x": normal(rng, 4, 32)})


@case
def unnamed_nodes(rng: Generator) -> Case:
    """No node has a name, so casts named after their nodes collide."""
    text = """(float[1,3,6,6] x) => (float[1,8,12,12] y) {
        h = Conv(x, w)
        up = Resize<mode="nearest">(h, "", scales)
        mixed = Conv(up, w2)
        y = Resize<mode="nearest">(mixed, "", scales)
    }"""
    model = build(text, {"w": kernel(rng), "w2": kernel(rng, 8, 8), "scales": f32([1, 1, 2, 2])})
    for node in model.graph.node:
        node.ClearField("name")
    return Case(model, {"x": pixels(rng, 1, 3, 6, 6)})


@case
def duplicate_names(rng: Generator) -> Case:
    """Scopes reuse node names, and one value name is float in one branch, integer in the other."""
    text = """(float[4,32] x, bool flag) => (float[4,32] y) {
        h = MatMul(x, w)
        chosen = If(flag) <
            then_branch = taken() => (float[4,32] out) {
                t = Max(h, x)
                out = Tanh(t)
            },
            else_branch = skipped() => (float[4,32] out) {
                t = Shape(h)
                out = Reshape(x, t)
            }
        >
        y = Max(chosen, h)
    }"""
    model = build(text, {"w": dense(rng)})
    for node in walk(model.graph.node):
        node.name = node.op_type
    return Case(model, {"x": normal(rng, 4, 32), "flag": np.array(True)})


@case
def stale_value_info(rng: Generator) -> Case:
    """Type annotations repeat the input, output and weight, and describe a deleted value."""
    text = """(float[N,32] x) => (float[N,32] y) {
        h = MatMul(x, w)
        y = Tanh(h)
    }"""
    model = build(text, {"w": dense(rng)})
    shapes: dict[str, list[str | int]] = {
        "x": ["N", 32],
        "w": [32, 32],
        "h": ["old_batch", 32],
        "y": ["N", 32],
        "deleted": [1, 7],
    }
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    )
    return Case(model, {"x": normal(rng, 4, 32)})


@case
def external_data(rng: Generator) -> Case:
    """Weights live at offsets in a side file that the converted model must not overwrite."""
    text = """(float[4,64] x) => (float[4,64] y) {
        h = MatMul(x, w)
        active = Relu(h)
        y = MatMul(active, w2)
    }"""
    model = build(text, {"w": dense(rng, 64, 128), "w2": dense(rng, 128, 64)})
    return Case(model, {"x": normal(rng, 4, 64)}, external_data=True)


# Constants at the edge of the float16 range


@case
def attention_mask_min(rng: Generator) -> Case:
    """The mask is multiplied by the lowest float32; as infinity that gives zero times infinity."""
    text = """(float[2,8,32] x, float[2,1,8] mask) => (float[2,8,32] y) {
        query = MatMul(x, w)
        key = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(query, key)
        padding = Sub(one, mask)
        penalty = Mul(padding, lowest)
        masked = Add(scores, penalty)
        attention = Softmax(masked)
        y = MatMul(attention, x)
    }"""
    weights = {"w": dense(rng, gain=32**-0.5), "one": f32(1), "lowest": f32(FLOAT32_MIN)}
    mask = f32(np.arange(8) < np.array([8, 5]).reshape(2, 1, 1))
    return Case(build(text, weights), {"x": normal(rng, 2, 8, 32), "mask": mask})


@case
def attention_fully_padded(rng: Generator) -> Case:
    """Left padding masks whole rows, which are uniform only while the mask swamps the scores."""
    text = """(float[2,8,32] x, bool[2,1,8] mask) => (float[2,8,32] y) {
        query = MatMul(x, w)
        key = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(query, key)
        visible = And(mask, causal)
        penalty = Where(visible, zero, lowest)
        masked = Add(scores, penalty)
        attention = Softmax(masked)
        y = MatMul(attention, x)
    }"""
    weights = {
        "w": dense(rng, gain=32**-0.5),
        "causal": np.tri(8, dtype=bool),
        "zero": f32(0),
        "lowest": f32(FLOAT32_MIN),
    }
    mask = np.arange(8) >= np.array([0, 3]).reshape(2, 1, 1)
    return Case(build(text, weights), {"x": normal(rng, 2, 8, 32), "mask": mask})


@case
def epsilon_underflow(rng: Generator) -> Case:
    """An epsilon of 1e-12 gives NaN on a zero row if flushed, and damps a quiet row if raised."""
    text = """(float[4,32] x) => (float[4,32] y) {
        squares = Mul(x, x)
        energy = ReduceMean<axes=[1]>(squares)
        guarded = Add(energy, epsilon)
        level = Sqrt(guarded)
        unit = Div(x, level)
        y = MatMul(unit, w)
    }"""
    x = normal(rng, 4, 32) * f32([[1.0], [0.1], [1e-4], [0.0]])
    return Case(build(text, {"w": dense(rng), "epsilon": f32(1e-12)}), {"x": x})


@case
def weights_above_range(rng: Generator) -> Case:
    """Some weights exceed 65504 although the activations around them are ordinary."""
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, huge)
        scaled = Mul(h, shrink)
        y = MatMul(scaled, w)
    }"""
    weights = {"huge": normal(rng, 32, 32, std=1e5), "shrink": f32(1e-3), "w": dense(rng)}
    return Case(build(text, weights), {"x": normal(rng, 4, 32, std=2e-3)})


@case
def large_constant_in_range(rng: Generator) -> Case:
    """The 16-bit audio scale 32768 fits float16 exactly and must not be clamped."""
    text = """(float[4,32] pcm) => (float[4,32] y) {
        wave = Div(pcm, full_scale)
        y = MatMul(wave, w)
    }"""
    pcm = f32(rng.integers(-32768, 32768, (4, 32)))
    return Case(build(text, {"w": dense(rng), "full_scale": f32(32768)}), {"pcm": pcm})


@case
def batch_norm_opset9(rng: Generator) -> Case:
    """Old BatchNormalization has one type for all inputs, and its variance exceeds 65504."""
    text = """(float[2,3,10,10] x) => (float[2,8,8,8] y) {
        h = Conv(x, w)
        y = BatchNormalization(h, scale, bias, mean, variance)
    }"""
    w = kernel(rng, gain=6.0)
    weights = {
        "w": w,
        "scale": f32(rng.uniform(0.5, 1.5, 8)),
        "bias": normal(rng, 8, std=0.1),
        "mean": f32(127.5 * w.sum(axis=(1, 2, 3))),
        "variance": f32(256**2 / 12 * np.square(w).sum(axis=(1, 2, 3))),
    }
    return Case(build(text, weights, opset=9), {"x": f32(rng.integers(0, 256, (2, 3, 10, 10)))})


# Activations that overflow or need more digits


@case
def layer_norm_overflow(rng: Generator) -> Case:
    """An outlier channel squares past 65504 in a decomposed LayerNorm, which then gives zeros."""
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, w)
        stream = Add(h, outlier)
        mean = ReduceMean<axes=[-1]>(stream)
        centred = Sub(stream, mean)
        squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squares)
        guarded = Add(variance, epsilon)
        deviation = Sqrt(guarded)
        unit = Div(centred, deviation)
        scaled = Mul(unit, gain)
        y = Add(scaled, bias)
    }"""
    weights = {
        "w": dense(rng, gain=20.0),
        "outlier": f32(800 * (np.arange(32) == 5)),
        "two": f32(2),
        "epsilon": f32(1e-5),
        "gain": f32(rng.uniform(0.5, 1.5, 32)),
        "bias": normal(rng, 32, std=0.1),
    }
    return Case(build(text, weights, opset=14), {"x": normal(rng, 4, 32)})


@case
def residual_overflow(rng: Generator) -> Case:
    """Every weight fits float16, but a projection and the residual after it do not."""
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, w)
        active = Relu(h)
        projected = MatMul(active, down)
        stream = Add(projected, h)
        unit = LayerNormalization(stream, gain)
        y = MatMul(unit, w2)
    }"""
    weights = {
        "w": dense(rng, gain=500.0),
        "down": dense(rng, gain=300.0),
        "gain": f32(rng.uniform(0.5, 1.5, 32)),
        "w2": dense(rng),
    }
    return Case(build(text, weights), {"x": normal(rng, 4, 32)})


@case
def long_reduce_sum(rng: Generator) -> Case:
    """Pooling thousands of ordinary values passes 65504 before the division."""
    text = """(float[4096,4] x) => (float[1,32] y) {
        h = MatMul(x, w)
        active = Abs(h)
        total = ReduceSum(active, first_axis)
        y = Div(total, count)
    }"""
    weights = {"w": dense(rng, 4, 32, gain=40.0), "first_axis": i64([0]), "count": f32(4096)}
    return Case(build(text, weights), {"x": normal(rng, 4096, 4)})


@case
def rotary_positions(rng: Generator) -> Case:
    """Positions above 2048 pass through a MatMul into Sin and Cos, and need every digit."""
    text = """(float[8,32] x, int64[8,1] position) => (float[8,32] y) {
        h = MatMul(x, w)
        real = Cast<to=1>(position)
        angle = MatMul(real, frequency)
        sine = Sin(angle)
        cosine = Cos(angle)
        table = Concat<axis=1>(sine, cosine)
        y = Mul(h, table)
    }"""
    weights = {"w": dense(rng), "frequency": f32(10000.0 ** (-np.arange(16) / 16))[None]}
    inputs = {"x": normal(rng, 8, 32), "position": i64(np.arange(6001, 6009))[:, None]}
    return Case(build(text, weights), inputs)


@case
def stft_log_power(rng: Generator) -> Case:
    """A spectrum's power spans more decades than float16 before the logarithm."""
    text = """(float[1,2048,1] wave) => (float[1,4,32] y) {
        spectrum = STFT(wave, hop, window)
        power = ReduceSumSquare<axes=[-1], keepdims=0>(spectrum)
        guarded = Add(power, floor)
        level = Log(guarded)
        y = MatMul(level, w)
    }"""
    weights = {
        "hop": i64(512),
        "window": f32(np.hanning(512)),
        "floor": f32(1e-10),
        "w": dense(rng, 257, 32),
    }
    wave = 0.5 * np.sin(2 * np.pi * 440 / 16000 * np.arange(2048)) + rng.normal(0, 0.01, 2048)
    wave[1536:] = 0
    return Case(build(text, weights), {"wave": f32(wave).reshape(1, 2048, 1)})


# Quantized, mixed-type and less common operator families


@case
def qdq_opset13(rng: Generator) -> Case:
    """Before opset 19, quantization scales and dequantized values are float32 only."""
    text = """(float[4,32] x) => (float[4,32] y) {
        codes = QuantizeLinear(x, step, zero)
        restored = DequantizeLinear(codes, step, zero)
        weight = DequantizeLinear<axis=1>(weight_codes, weight_step, weight_zero)
        h = MatMul(restored, weight)
        active = Relu(h)
        y = MatMul(active, w)
    }"""
    weights = {
        "step": f32(1 / 255),
        "zero": np.array(0, dtype=np.uint8),
        "weight_codes": rng.integers(-63, 64, (32, 32), dtype=np.int8),
        "weight_step": f32(rng.uniform(2e-3, 6e-3, 32)),
        "weight_zero": np.zeros(32, dtype=np.int8),
        "w": dense(rng),
    }
    return Case(build(text, weights, opset=13), {"x": f32(rng.integers(0, 256, (4, 32)) / 255)})


@case
def contrib_ops(rng: Generator) -> Case:
    """Standard type inference stops at vendor operators, and a Resize comes after them."""
    text = """(float[1,8,32] x) => (float[1,16,32] y) {
        h = MatMul(x, w)
        active = com.microsoft.BiasGelu(h, bias)
        unit = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(active, x, gain, bias)
        up = Resize<mode="nearest">(unit, "", scales)
        y = MatMul(up, w2)
    }"""
    weights = {
        "w": dense(rng),
        "w2": dense(rng),
        "bias": normal(rng, 32, std=0.1),
        "gain": f32(rng.uniform(0.5, 1.5, 32)),
        "scales": f32([1, 2, 1]),
    }
    model = build(text, weights, domains={"com.microsoft": 1})
    return Case(model, {"x": normal(rng, 1, 8, 32)})


@case
def classical_ml_ops(rng: Generator) -> Case:
    """Classical operators are float32 only, and a raw feature exceeds 65504 before scaling."""
    text = """(float[8,3] x) => (float[8,32] y) {
        scaled = ai.onnx.ml.Scaler<offset=[40.0, 90000.0, 0.5], scale=[0.1, 0.00003, 4.0]>(x)
        h = MatMul(scaled, w)
        y = ai.onnx.ml.Normalizer<norm="L2">(h)
    }"""
    x = f32(rng.normal([40, 90000, 0.5], [10, 30000, 0.25], (8, 3)))
    return Case(build(text, {"w": dense(rng, 3, 32)}, domains={"ai.onnx.ml": 2}), {"x": x})


@case
def lstm_gru(rng: Generator) -> Case:
    """Recurrent operators skip optional inputs and outputs, and mix in integer lengths."""
    text = """(float[6,2,32] x, int32[2] lengths, float[1,2,16] start)
        => (float[1,2,16] y, float[1,2,16] cell) {
        h = MatMul(x, w)
        states, "", cell = LSTM<hidden_size=16>(h, lstm_in, lstm_back, "", lengths, start)
        steps = Squeeze(states, direction_axis)
        "", y = GRU<hidden_size=16>(steps, gru_in, gru_back, "", lengths)
    }"""
    weights = {
        "w": dense(rng),
        "lstm_in": normal(rng, 1, 64, 32, std=0.2),
        "lstm_back": normal(rng, 1, 64, 16, std=0.2),
        "gru_in": normal(rng, 1, 48, 16, std=0.2),
        "gru_back": normal(rng, 1, 48, 16, std=0.2),
        "direction_axis": i64([1]),
    }
    inputs = {
        "x": normal(rng, 6, 2, 32),
        "lengths": np.array([6, 4], dtype=np.int32),
        "start": normal(rng, 1, 2, 16, std=0.5),
    }
    return Case(build(text, weights), inputs)


@case
def float64_part(rng: Generator) -> Case:
    """Timestamps are handled in float64, which must be neither narrowed nor cast to float32."""
    text = """(float[4,32] x, double[4,1] time) => (float[4,32] y, double[4,1] age) {
        h = MatMul(x, w)
        clipped = Min(time, now)
        age = Sub(now, clipped)
        seconds = Cast<to=1>(age)
        y = Mul(h, seconds)
    }"""
    inputs = {"x": normal(rng, 4, 32), "time": 1.7e9 - rng.uniform(0, 10, (4, 1))}
    return Case(build(text, {"w": dense(rng), "now": np.array(1.7e9)}), inputs)


@case
def partly_float16(rng: Generator) -> Case:
    """One weight is already stored as float16 behind a Cast, beside a float32 one."""
    text = """(float[4,32] x) => (float[4,32] y) {
        widened = Cast<to=1>(stored)
        h = MatMul(x, widened)
        active = Relu(h)
        y = MatMul(active, w)
    }"""
    weights = {"stored": dense(rng).astype(np.float16), "w": dense(rng)}
    return Case(build(text, weights), {"x": normal(rng, 4, 32)})


def save(name, folder):
    """Write a case from a seed fixed by its name, and return its path and its inputs."""
    built = CASES[name](np.random.default_rng(zlib.crc32(name.encode())))
    path = folder / f"{name}.onnx"
    location = f"{name}.onnx.data"
    onnx.save(built.model, path, save_as_external_data=built.external_data, location=location)
    return path, built.inputs
