import numpy as np
import pytest

from tests.passes.running import simplify
from tests.passes.simplify.checks import left, simplified
from tests.support import normal, op_counts, parse

NUMBERS = {
    "zero": np.float32(0),
    "ones": np.ones(4, np.float32),
    "tiny": np.float32(1e-12),
    "rows": np.zeros((2, 1, 4), np.float32),
    "start": [0],
    "end": [2**62],
    "last": [-1],
    "before": [-(2**62)],
    "no_pads": [0, 0, 0, 0],
    "shift": [0, 1, 0, -1],
    "once": [1, 1],
    "same": [0, 4],
    "yes": np.array(True),
}


def around(nodes):
    return f"(float[n, 4] x) => (y) {{ a = Tanh(x)  {nodes}  y = Neg(b) }}"


@pytest.mark.parametrize(
    "nodes",
    [
        *("b = Identity(a)", "b = Dropout(a)", "b = Cast<to=1>(a)", "b = CastLike(a, zero)"),
        *("b = Add(zero, a)", "b = Sub(a, zero)", "b = Mul(a, ones)", "b = Div(a, ones)"),
        *("b = Slice(a, start, end)", "b = Pad(a, no_pads)", "b = Concat<axis=0>(a)"),
        *("b = Tile(a, once)", "b = Expand(a, once)", "b = Reshape(a, same)", "b = Flatten(a)"),
        "b = Where(yes, a, zero)",
        "wide = Cast<to=11>(a)  b = Cast<to=1>(wide)",
        "u = Unsqueeze(a, start)  b = Squeeze(u, start)",
        "s = Shape(x)  b = Expand(a, s)",
        "unused = Exp(a)  b = Identity(a)",
    ],
)
def test_a_node_that_changes_nothing_goes(nodes):
    assert left(around(nodes), NUMBERS) == {"Tanh": 1, "Neg": 1}


@pytest.mark.parametrize(
    "nodes",
    [
        *("b = Add(a, tiny)", "b = Add(a, rows)", "b = Sub(zero, a)", "b = Pad(a, shift)"),
        "b = Slice(a, last, before, last, last)",
        "narrow = Cast<to=10>(a)  b = Cast<to=1>(narrow)",
    ],
)
def test_a_node_that_only_seems_to_change_nothing_stays(nodes):
    assert sum(left(around(nodes), NUMBERS).values()) == 2 + nodes.count(" = ")


def test_inputs_and_outputs_keep_their_names_when_their_nodes_go():
    model = simplified("""(float[n] x) => (float[n] same, float[n] y, float[n] twin) {
        same = Identity(x)  a = Relu(x)  y = Identity(a)  twin = Relu(x)
    }""")
    assert op_counts(model) == {"Identity": 2, "Relu": 1}


def test_repeats_merge_only_if_their_settings_agree():
    text = """(float[n] x) => (float[n] y) <float p = {2}, float q = {2}, float r = {3}> {
        a = Mul(x, p)  b = Mul(x, q)  c = Mul(x, r)
        d = Elu<alpha=1.0>(a)  e = Elu<alpha=1.0>(b)  f = Elu<alpha=2.0>(a)
        y = Sum(c, d, e, f)
    }"""
    assert left(text) == {"Mul": 2, "Elu": 2, "Sum": 1}


def test_an_if_on_a_static_size_is_inlined():
    text = """(float[n, 4] x) => (float[n, 4] y, float[n, 4] z)
    <int64 one = {1}, int64 four = {4}> {
        shape = Shape(x)  width = Gather(shape, one)  fits = Equal(width, four)
        y, z = If(fits) <
            then_branch = a () => (p, q) <float two = {2}> { p = Mul(x, two)  q = Identity(x) },
            else_branch = b () => (r, s) { r = Neg(x)  s = Abs(x) }>
    }"""
    assert left(text) == {"Mul": 1, "Identity": 1}


def test_a_loop_body_is_simplified_without_freezing_a_growing_shape():
    text = """(float[2, 3] x) => (float[?, 3] y, int64[?, 2] shapes) <int64 count = {3}> {
        y, shapes = Loop(count, , x) <body = b (int64 i, bool go, state) => (on, next, shape) {
            on = Identity(go)
            t = Transpose(x)  h = Tanh(t)  back = Transpose(h)
            next = Concat<axis=0>(state, back)
            shape = Shape(state)
        }>
    }"""
    assert left(text) == {"Loop": 1, "Identity": 1, "Tanh": 1, "Concat": 1, "Shape": 1}


RESHAPE = """(float[b, l, 8] x) => (y) {{
    shape = Shape(x)
    batch = Slice(shape, zero, one)
    length = Slice(shape, one, two)
    rows = Mul(batch, length)
    target = Concat<axis=0>({})
    y = Reshape(x, target)
}}"""
SIZES = {"zero": [0], "one": [1], "two": [2], "four": [4], "eight": [8], "rest": [-1]}


@pytest.mark.parametrize(
    ("parts", "target"),
    [
        ("batch, length, two, four", [0, 0, 2, 4]),
        ("batch, length, rest, four", [0, 0, 2, 4]),
        ("rows, eight", [-1, 8]),
        ("batch, rest, four", [0, -1, 4]),
        ("length, batch, eight", None),
        ("batch, one, length, eight", None),  # [0, 1, -1, 8] would fail on an empty batch.
    ],
)
def test_a_computed_target_becomes_constant_where_that_is_equal(parts, target):
    feeds = [{"x": normal(2, 3, 8)}, {"x": normal(1, 5, 8)}]
    if "rest" not in parts and not parts.startswith("length"):
        feeds.append({"x": normal(0, 5, 8)})
    model = simplified(RESHAPE.format(parts), SIZES, feeds=feeds)
    tensor = model.graph.outputs[0].producer().inputs[1].const_value
    assert (tensor and tensor.numpy().tolist()) == target


def test_reshapes_in_a_row_are_one():
    text = """(float[n, 4, 6] x) => (y) <int64[3] s = {0, 2, 12}, int64[1] front = {1}> {
        a = Flatten(x)  b = Reshape(a, s)  c = Unsqueeze(b, front)
        y = Transpose<perm=[0, 2, 1, 3]>(c)
    }"""
    assert left(text) == {"Reshape": 1}


def test_the_body_of_a_vendor_operator_keeps_its_declared_inputs_and_outputs():
    text = """(float[n] x) => (float[n] y) {
        y = example.Search(x) <step = s (float[beams, 12] past) => (float[all, 12] present) {
            same = Identity(past)  present = Concat<axis=0>(past, same)
        }>
    }"""
    model = parse(text, domains={"example": 1})
    simplify(model)
    body = model.graph[0].attributes["step"].value
    assert [str(port.shape) for port in (*body.inputs, *body.outputs)] == ["[beams,12]", "[all,12]"]
    assert op_counts(model) == {"Search": 1, "Concat": 1}
