import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.passes.simplify.checks import left, simplified
from tests.support import as_proto, normal, op_counts

WEIGHTS = {
    "w": normal(4, 4, 1, 1),
    "channels": normal(4),
    "half": normal(1, 1, 4).astype(np.float16),
    "scale": np.float32(0.05),
    "scales": np.float32([0.05, 0.1, 0.2, 0.03]),
    "zero_point": np.uint8(128),
    "zero_points": np.uint8([128, 120, 130, 100]),
    "small": normal(4, 4, 1, 1, std=30).astype(np.int8),
    "signed_zero": np.int8(0),
    "spatial": [1, 2],
    "pads": [0, 1, 2, 0, 0, 2, 1, 0],
    "repeats": [1, 2, 1, 1],
    "factors": np.float32([1, 2, 2, 1]),
    "picks": [2, 0, 1, 3],
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": np.int64(3),
    "squeezed": [-1, 1, 1, 4],
}


def conv(result, x):
    """A convolution of channels-last data, as an importer writes it."""
    return f"""
        {result}_in = Transpose<perm=[0, 3, 1, 2]>({x})
        {result}_out = Conv({result}_in, w)
        {result} = Transpose<perm=[0, 2, 3, 1]>({result}_out)
    """


def between_convolutions(nodes):
    return f"""(float[n, 4, h, v] x) => (y) {{
        first = Conv(x, w)
        a = Transpose<perm=[0, 2, 3, 1]>(first)
        {nodes}
        turned = Transpose<perm=[0, 3, 1, 2]>(b)
        y = Conv(turned, w)
    }}"""


@pytest.mark.parametrize(
    "nodes",
    [
        *("b = Relu(a)", "b = PRelu(a, channels)", "b = Max(channels, a)", "b = Softmax(a)"),
        *("b = Pad(a, pads)", "b = Tile(a, repeats)", "b = Slice(a, one, two, two)"),
        *("b = ReduceMax(a, spatial)", "b = Gather<axis=-1>(a, picks)", "b = CumSum(a, three)"),
        'b = Resize<mode="linear">(a, , factors)',
        "slope = Cast<to=1>(half)  b = PRelu(a, slope)",
        "p, q = Split<axis=3, num_outputs=2>(a)  b = Concat<axis=-1>(q, p)",
        "i = ArgMax<axis=3>(a)  f = Cast<to=1>(i)  b = Add(a, f)",
        "m = ReduceMean(a, spatial)  s = Shape(a)  b = Expand(m, s)",
        "m = ReduceMean<keepdims=0>(a, one)  r = Relu(m)  b = Unsqueeze(r, two)",
        "m = ReduceMean(a, one)  s = Squeeze(m, one)  r = Relu(s)  b = Unsqueeze(r, one)",
        """q = QuantizeLinear<axis=3>(a, scales, zero_points)
           b = DequantizeLinear<axis=3>(q, scales, zero_points)""",
        f"r = Relu(a)  {conv('c', 'r')}  sum = Add(r, c)  b = Tanh(sum)",
        f"m = ReduceMean(a, spatial)  {conv('c', 'm')}  g = Sigmoid(c)  b = Mul(a, g)",
        f"""m = ReduceMean<keepdims=0>(a, spatial)  r = Reshape(m, squeezed)
            {conv("c", "r")}  g = Sigmoid(c)  b = Mul(a, g)""",
    ],
)
def test_no_transpose_stays_between_convolutions(nodes):
    assert "Transpose" not in left(between_convolutions(nodes), WEIGHTS)


def test_the_transposes_that_must_stay_are_at_the_ends():
    text = f"""(float[n, h, v, 4] x) => (y) {{
        t = Tanh(x)  p = Pad(t, pads)  {conv("c", "p")}  m = Mul(c, channels)  y = Relu(m)
    }}"""
    order = [node.op_type for node in simplified(text, WEIGHTS).graph]
    assert order == ["Transpose", "Tanh", "Conv", "Relu", "Transpose"]


def test_only_the_part_of_a_region_that_gains_is_turned():
    text = f"""(float[n, 6, 5, 4] x) => (p, q, r, y) {{
        {conv("c", "x")}  a = Relu(c)  p, q, r = Split<axis=1, num_outputs=3>(a)  {conv("y", "a")}
    }}"""
    assert left(text, WEIGHTS)["Transpose"] == 3


def test_a_resize_stays_channels_first():
    text = """(float[n, h, v, 4] x) => (y) <float[4] twice = {1, 1, 2, 2}> {
        t = Transpose<perm=[0, 3, 1, 2]>(x)
        r = Resize<mode="cubic">(t, , twice)
        y = Transpose<perm=[0, 2, 3, 1]>(r)
    }"""
    assert left(text) == {"Transpose": 2, "Resize": 1}


def test_a_large_shared_constant_is_not_stored_in_two_layouts():
    text = """(float[40, 50] x, float[50, 40] z) => (y, other) {
        t = Transpose(x)  s = Add(t, big)  y = Transpose(s)  other = Add(z, big)
    }"""
    assert list(simplified(text, {"big": normal(50, 40)}).graph.initializers) == ["big"]


def test_a_shape_is_read_before_its_transpose():
    text = "(float[n, h, 4] x) => (y) { t = Transpose<perm=[2, 0, 1]>(x)  y = Shape<start=1>(t) }"
    assert left(text) == {"Shape": 1, "Gather": 1}


@pytest.mark.parametrize(
    "product",
    [
        "y = MatMul(f, dense)",
        "t = Transpose(dense)  r = Relu(f)  y = Gemm<transB=1>(r, t)",
        "d = DequantizeLinear<axis=1>(small_dense, scales)  y = MatMul(f, d)",
    ],
)
def test_dense_weights_are_reordered_to_suit_a_flattened_image(product):
    dense = normal(24, 4, std=30)
    weights = {**WEIGHTS, "dense": dense, "small_dense": dense.astype(np.int8)}
    text = f"""(float[n, 4, 2, 3] x) => (y) {{
        c = Conv(x, w)  a = Transpose<perm=[0, 2, 3, 1]>(c)  f = Flatten(a)  {product}
    }}"""
    assert not {"Transpose", "Gather"} & set(left(text, weights))


def test_quantised_convolutions_still_fuse(tmp_path):
    text = """(uint8[1, 5, 6, 4] x) => (uint8[1, 8, 9, 4] y) {
        real = DequantizeLinear(x, scale, zero_point)
        padded = Pad(real, pads)
        q = QuantizeLinear(padded, scale, zero_point)
        d = DequantizeLinear(q, scale, zero_point)
        t = Transpose<perm=[0, 3, 1, 2]>(d)
        weights = DequantizeLinear(small, scale, signed_zero)
        c = Conv(t, weights)
        back = Transpose<perm=[0, 2, 3, 1]>(c)
        y = QuantizeLinear(back, scale, zero_point)
    }"""
    feed = {"x": (128 + normal(1, 5, 6, 4, std=9)).astype(np.uint8)}
    model = simplified(text, WEIGHTS, feeds=[feed])
    assert op_counts(model) == {
        "Transpose": 2,
        "Conv": 1,
        "DequantizeLinear": 2,
        "QuantizeLinear": 1,
    }
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(as_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    assert op_counts(onnx.load(tmp_path / "fused.onnx")) == {"Transpose": 2, "QLinearConv": 1}
