import numpy as np
import pytest

import onnxfit
from onnxfit.passes.draws import fix_draws
from tests.runtimes import installed
from tests.support import as_proto, normal, op_counts, parse, proto, run


def drawn(text, feed, opset=18, draw=0):
    fix_draws(model := parse(text, opset=opset), draw)
    return run(as_proto(model), feed)[0]


@pytest.mark.parametrize("opset", [7, 13, 18])
@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=3.0, scale=2.0>(x)", 3, 2),
        ("RandomUniformLike<low=1.0, high=7.0>(x)", 4, 3**0.5),
        ("RandomNormal<shape=[300, 200]>()", 0, 1),
        ("RandomUniform<shape=[300, 200]>()", 0.5, 12**-0.5),
    ],
)
def test_noise_from_a_table_has_the_node_s_distribution(node, mean, deviation, opset):
    text = f"(float[n, m] x) => (float[n, m] y) {{ y = {node} }}"
    y = drawn(text, {"x": normal(300, 200)}, opset)
    assert y.shape == (300, 200)
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.04 * deviation)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (1,), (2, 5, 7)])
def test_noise_takes_any_shape(shape):
    sizes = f"[{', '.join('abc'[: len(shape)])}]" * bool(shape)
    text = f"(float{sizes} x) => (float{sizes} y) {{ y = RandomNormalLike(x) }}"
    assert drawn(text, {"x": np.zeros(shape, np.float32)}).shape == shape


def test_each_node_and_each_draw_has_numbers_of_its_own():
    text = """(float[n] x) => (float[n] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"""
    first, again, other = (drawn(text, {"x": normal(64)}, draw=draw) for draw in (0, 0, 1))
    assert first.all() and (first == again).all() and (first != other).all()


def test_a_loop_draws_anew_on_each_trip():
    text = """(int64 trips) => (float[n, 4] y) {
        y = Loop<body = trip (int64 i, bool go) => (bool on, float[4] noise) {
            on = Identity(go)  noise = RandomNormal<shape=[4]>() }>(trips, "") }"""
    assert len(np.unique(drawn(text, {"trips": np.array(3)}))) == 12


NOISY = """(float[n, 16] x) => (float[n, 16] y) {{
    h = MatMul(x, w)  [noise] z = RandomNormalLike<scale={}>(h)  y = Add(h, z) }}"""


def test_a_runtime_with_a_generator_of_its_own_is_verified():
    installed.require("openvino")
    source = proto(NOISY.format(1.0), {"w": normal(16, 16)})
    result = onnxfit.convert(source, target="openvino", precision="fp16")
    assert result.evidence == "ran"
    assert op_counts(result.model)["RandomNormalLike"] == 1


def test_noise_of_another_scale_is_a_fault():
    right, wrong = (proto(NOISY.format(scale), {"w": normal(16, 16)}) for scale in (1.0, 1.1))
    assert onnxfit.check(right, against=right).ok
    assert not onnxfit.check(wrong, against=right).ok
