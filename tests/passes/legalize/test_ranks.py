"""A target with a limit on ranks gets the same answers from fewer axes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfit
from onnxfit.graph.shapes import rank
from onnxfit.passes.manager import Context
from onnxfit.passes.prepare import prepare
from onnxfit.targets import Profile
from tests.support import as_proto, assert_valid, normal, parse, proto, run


def fits_in(limit, sizes, nodes, weights=None, opset=18):
    """The value of a high rank is made from a vector, and ends as one."""
    text = f"""(float[{np.prod(sizes)}] flat) => (float[?] y) {{
        x = Reshape(flat, sizes)  {nodes}  y = Reshape(h, vector) }}"""
    model = parse(text, {"sizes": sizes, "vector": [-1], **(weights or {})}, opset)
    feed = {"flat": normal(int(np.prod(sizes)))}
    (expected,) = run(model, feed)

    prepare(model, Context(Profile("chip", max_rank=limit, accepts_unlisted=True)))

    assert_valid(model)
    np.testing.assert_allclose(run(as_proto(model), feed)[0], expected, 1e-5, 1e-6)
    assert max(rank(v) for node in model.graph for v in (*node.inputs, *node.outputs) if v) <= limit


@given(
    sizes=st.lists(st.integers(1, 3), min_size=7, max_size=7),
    perm=st.permutations(range(7)),
    limit=st.sampled_from([4, 5]),
)
def test_any_transpose(sizes, perm, limit):
    fits_in(limit, sizes, f"h = Transpose<perm={perm}>(x)")


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Sigmoid(x)  h = Mul(s, gains)",
        "h = Clip(x, low)",
        "positive = Greater(x, low)  h = Where(positive, x, gains)",
        "h = MatMul(x, matrix)",
        "t = Transpose<perm=[0, 1, 2, 3, 5, 4]>(x)  h = MatMul(x, t)",
        "h = Softmax<axis=2>(x)",
        "r = Relu(x)  h = Concat<axis=-2>(x, r)",
        "a, b = Split<axis=2>(x, parts)  h = Concat<axis=2>(b, a)",
        "h = Gather<axis=3>(x, picks)",
        "best = ArgMax<axis=4, keepdims=0>(x)  h = Cast<to=1>(best)",
        "h = ReduceSum<keepdims=0>(x, axes)",
        "h = Slice(x, starts, ends, axes, steps)",
    ],
)
@pytest.mark.parametrize("opset", [13, 18])
def test_an_operator(nodes, opset):
    weights = {"gains": normal(2, 3, 1, 1), "low": np.float32(-0.5), "matrix": normal(3, 5)}
    weights |= {"parts": [1, 1], "picks": [[2, 0]], "axes": [1, -4]}
    weights |= {"starts": [1, -1], "ends": [3, -9], "steps": [1, -1]}
    fits_in(4, [2, 3, 2, 3, 2, 3], nodes, weights, opset)


def test_an_old_softmax_spans_all_later_axes():
    fits_in(4, [2, 3, 2, 3, 2], "h = Softmax<axis=3>(x)", opset=11)


def test_what_has_no_lowering_is_named(tmp_path):
    (profile := tmp_path / "chip.toml").write_text('format = 2\nname = "chip"\nmax_rank = 4')
    text = "(float[n, 2, 2, 2, 2] x) => (float[n, 2, 2, 2, 2] y) { [deep] y = Relu(x) }"

    with pytest.raises(onnxfit.UnsupportedError, match=r"deep: .* at this rank"):
        onnxfit.convert(proto(text), target=profile)
