import numpy as np
import pytest

from tests.passes.simplify.checks import left, simplified
from tests.support import normal

WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "line": normal(4, 4, 1, 3),
    "matrix": normal(4, 4),
    "gain": normal(4, seed=1),
    "bias": normal(4, seed=2),
    "mean": normal(4, seed=3),
    "variance": np.abs(normal(4)) / 1000,
    "channels": normal(4, 1, 1),
    "last": [-1],
    "second": [1],
    "third": [2],
    **{
        name: np.float32(number)
        for name, number in {
            "zero": 0,
            "half": 0.5,
            "one": 1,
            "two": 2,
            "three": 3,
            "six": 6,
            "epsilon": 0.01,
            "root": 2**0.5,
            "rough": 1.4142,
            "cubic": 0.044715,
            "slope": (2 / np.pi) ** 0.5,
            "infinite": np.inf,
        }.items()
    },
}
IMAGE, ROWS, TOKENS = "float[n, 4, 6, 4]", "float[n, 4]", "float[n, t, 4]"
BATCH_NORM = "BatchNormalization<epsilon=0.01>(a, gain, bias, mean, variance)"


def graph(x, nodes):
    return f"({x} x) => (y) {{ {nodes} }}"


@pytest.mark.parametrize(
    ("x", "linear", "result"),
    [
        (IMAGE, "Conv(x, w)", "Conv"),
        (IMAGE, "Conv<group=2>(x, grouped, bias)", "Conv"),
        (IMAGE, "ConvTranspose<group=2>(x, grouped)", "ConvTranspose"),
        (ROWS, "Gemm<alpha=2.0, beta=0.5>(x, matrix, bias)", "Gemm"),
        (ROWS, "Gemm<transB=1>(x, matrix, half)", "Gemm"),
        (ROWS, "MatMul(x, matrix)", "Gemm"),
    ],
)
def test_scales_and_shifts_fold_into_the_product_before_them(x, linear, result):
    each = "channels" if x == IMAGE else "gain"
    nodes = f"a = {linear}  b = {BATCH_NORM}  c = Mul({each}, b)  d = Sub(c, two)  y = Div(d, six)"
    assert left(graph(x, nodes), WEIGHTS) == {result: 1}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Mul(a, gain)",  # Along the width, not the channels.
        "y = Div(channels, a)",
        "y = Mul(a, infinite)",
        "b = Mul(a, two)  y = Add(a, b)",
    ],
)
def test_other_arithmetic_stays(nodes):
    counts = left(graph(IMAGE, f"a = Conv<pads=[1, 1, 1, 1]>(x, w)  {nodes}"), WEIGHTS)
    assert sum(counts.values()) == 1 + nodes.count(" = ")


def test_a_large_shared_weight_is_not_scaled_for_one_reader():
    text = graph("float[n, 64]", "a = MatMul(x, big)  b = Mul(a, two)  y = MatMul(b, big)")
    assert left(text, {**WEIGHTS, "big": normal(64, 64)}) == {"MatMul": 2, "Mul": 1}


def test_a_fused_value_takes_the_name_of_the_one_that_it_equals():
    model = simplified(graph(IMAGE, f"a = Conv(x, w)  b = {BATCH_NORM}  y = Relu(b)"), WEIGHTS)
    assert [node.outputs[0].name for node in model.graph] == ["b", "y"]


@pytest.mark.parametrize(
    ("pad", "pads", "absorbed"),
    [
        ("Pad(x, pads)", [0, 0, 1, 0, 0, 0, 2, 3], True),
        ("Pad(x, pads, zero, last)", [1, 2], True),
        ("Pad(x, pads, one)", [0, 0, 1, 0, 0, 0, 2, 3], False),
        ('Pad<mode="edge">(x, pads)', [0, 0, 1, 0, 0, 0, 2, 3], False),
        ("Pad(x, pads)", [0, 0, -1, 0, 0, 0, 2, 3], False),
        ("Pad(x, pads)", [1, 0, 1, 0, 0, 0, 2, 3], False),
    ],
)
def test_a_conv_takes_over_only_zeros_around_its_image(pad, pads, absorbed):
    text = graph(IMAGE, f"p = {pad}  y = Conv<pads=[1, 0, 0, 1], strides=[2, 1]>(p, w)")
    assert ("Pad" not in left(text, {**WEIGHTS, "pads": pads})) == absorbed


@pytest.mark.parametrize("view", ["Unsqueeze(p, third)", "Reshape(p, target)"])
def test_padding_reaches_a_conv_past_an_added_axis(view):
    weights = {**WEIGHTS, "pads": [0, 0, 2, 0, 0, 1], "target": [0, 4, 1, 9]}
    text = graph("float[n, 4, 6]", f"p = Pad(x, pads)  u = {view}  y = Conv(u, line)")
    assert "Pad" not in left(text, weights)


CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, last)"
ROOT = "e = Add(v, epsilon)  r = Sqrt(e)"
TORCH_NORM = f"{CENTRED}  {ROOT}  a = Div(d, r)  b = Mul(a, gain)  y = Add(b, bias)"
GELU = "a = Div(x, root)  e = Erf(a)  g = Add(e, one)  p = Mul(x, g)  y = Mul(p, half)"
SPELT_OUT = [
    ("LayerNormalization", 17, TORCH_NORM),
    ("LayerNormalization", 17, f"{CENTRED}  {ROOT}  y = Div(d, r)"),
    (
        "LayerNormalization",
        17,
        f"""{CENTRED}  {ROOT}  i = Reciprocal(r)  f = Mul(i, gain)
            a = Mul(x, f)  b = Mul(m, f)  c = Sub(bias, b)  y = Add(a, c)""",
    ),
    (
        "LayerNormalization",
        17,
        f"""{CENTRED.replace("v =", "u =")}  z = ReduceMean(d, last)  q = Mul(z, z)
            c = Sub(u, q)  v = Relu(c)  {ROOT}  i = Reciprocal(r)  f = Mul(i, gain)
            a = Mul(d, f)  y = Add(a, bias)""",
    ),
    (
        "RMSNormalization",
        23,
        f"s = Pow(x, two)  v = ReduceMean(s, last)  {ROOT}  a = Div(x, r)  y = Mul(gain, a)",
    ),
    ("Gelu", 20, GELU),
    (
        "Gelu",
        20,
        """c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  a = Mul(s, slope)  t = Tanh(a)
           g = Add(t, one)  h = Mul(x, half)  y = Mul(h, g)""",
    ),
    ("HardSwish", 14, "a = Add(x, three)  c = Clip(a, zero, six)  p = Mul(x, c)  y = Div(p, six)"),
    ("HardSwish", 14, "g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(g, x)"),
]


def at_opset(nodes, opset):
    """Before opset 18 a mean's axes are an attribute."""
    for value in "xsd" if opset < 18 else "":
        nodes = nodes.replace(f"ReduceMean({value}, last)", f"ReduceMean<axes=[-1]>({value})")
    return graph(TOKENS, nodes)


@pytest.mark.parametrize(("op_type", "since", "nodes"), SPELT_OUT)
def test_an_operator_is_fused_where_it_exists_and_is_wanted(op_type, since, nodes):
    assert left(at_opset(nodes, since), WEIGHTS, since) == {op_type: 1}
    assert op_type not in left(at_opset(nodes, since - 1), WEIGHTS, since - 1)
    assert op_type not in left(at_opset(nodes, since), WEIGHTS, since, fuse=False)


@pytest.mark.parametrize(
    "nodes",
    [
        GELU.replace("root", "rough"),
        "g = HardSigmoid(x)  y = Mul(g, x)",
        TORCH_NORM.replace("last", "second"),
        TORCH_NORM.replace(ROOT, "e = Sqrt(v)  r = Add(e, epsilon)"),
        TORCH_NORM.replace("y = Add(b, bias)", "y = Add(b, v)"),
    ],
)
def test_what_is_nearly_an_operator_is_left(nodes):
    assert sum(left(graph(TOKENS, nodes), WEIGHTS, 23).values()) == nodes.count(" = ")


def test_a_norm_that_cannot_be_fused_stays_on_the_last_axis():
    nodes = f"x = Transpose<perm=[0, 2, 1]>(image)  {TORCH_NORM}  z = Transpose<perm=[0, 2, 1]>(y)"
    text = at_opset(nodes, 13).replace(f"({TOKENS} x) => (y)", "(float[n, 4, t] image) => (z)")
    assert left(text, WEIGHTS, 13)["Transpose"] == 2


def test_a_flattened_dense_layer_is_one_matmul():
    nodes = """shape = Shape<end=2>(x)  target = Concat<axis=0>(shape, last)
        rows = Flatten<axis=2>(x)  p = Gemm<transB=1>(rows, matrix)  y = Reshape(p, target)"""
    assert left(graph(TOKENS, nodes), WEIGHTS) == {"MatMul": 1}


@pytest.mark.parametrize(("target", "is_fused"), [([1, 4, 1], True), ([1, 1, 4], False)])
def test_a_norm_with_flat_statistics_is_fused_if_they_return_to_their_rows(target, is_fused):
    text = """(float[1, 4, 4] x) => (float[1, 4, 4] y) {
        average = ReduceMean<keepdims=0>(x, outer)  column = Reshape(average, target)
        centred = Sub(x, column)  square = Mul(centred, centred)
        spread = ReduceMean<keepdims=0>(square, outer)  padded = Add(spread, epsilon)
        deviation = Sqrt(padded)  inverse = Reciprocal(deviation)
        product = Mul(inverse, average)  shift = Sub(zero, product)
        factors = Reshape(inverse, target)  shifts = Reshape(shift, target)
        scaled = Mul(x, factors)  y = Add(scaled, shifts) }"""
    counts = left(text, {**WEIGHTS, "outer": [0, 2], "target": target})
    assert (counts == {"LayerNormalization": 1}) == is_fused
