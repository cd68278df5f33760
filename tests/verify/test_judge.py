import numpy as np
import pytest

import onnxfit
from tests.support import normal, proto, run_in_numpy

DENSE = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w) y = MatMul(h, w) }"


@pytest.mark.parametrize(
    "sample",
    [np.where(np.arange(32) == 3, np.nan, normal(1, 32)), normal(0, 32), 0 * normal(1, 32)],
)
def test_a_sample_that_shows_nothing_is_joined_by_others(sample):
    source, unrelated = (proto(DENSE, {"w": normal(32, 32, seed=seed)}) for seed in (0, 1))
    feed = {"x": sample.astype(np.float32)}
    assert not onnxfit.check(unrelated, source, data=feed).ok
    assert onnxfit.check(source, source, data=feed).evidence == "ran"


STUCK = """(float[4,32] x) => (float[4,32] y) {
    h = MatMul(x, w)
    t = Tanh(h)
    y = MatMul(t, nothing)
}"""


def test_the_values_before_an_output_that_never_moves_are_compared():
    weights = {"w": normal(32, 32), "nothing": np.zeros((32, 32), np.float32)}
    source, wrong = proto(STUCK, weights), proto(STUCK, weights | {"w": normal(32, 32, seed=1)})
    assert "error of 't' before it" in onnxfit.check(wrong, source).outputs[0].measure
    assert onnxfit.convert(source, precision="fp16").evidence == "partial"
    with pytest.raises(onnxfit.VerificationError, match="never moved"):
        onnxfit.convert(source, precision="fp16", require="simulated")


def test_nothing_is_written_if_nothing_was_compared():
    model = proto("(float[4] x) => (float[4] y) { y = Mul(x, nan) }", {"nan": np.float32("nan")})
    with pytest.raises(onnxfit.VerificationError, match="nothing was compared"):
        onnxfit.convert(model)
    assert not onnxfit.check(model, model).ok


def test_a_failure_names_the_measure_that_failed():
    text = "(float[64,32] x) => (float[64,32] y) { h = MatMul(x, w) y = Add(h, offset) }"
    weights = {"w": normal(32, 32, std=0.2), "offset": np.float32(50)}
    source, wrong = proto(text, weights), proto(text, weights | {"w": weights["w"] * 1.2})
    found = onnxfit.check(wrong, source, tolerance=0.01)
    assert found.outputs[0].error < 0.01
    assert "row-centred error is 2.0e-01 of 0.05 allowed" in found.problems[-1].cause


def test_random_operators_repeat_for_the_comparison_and_stay_random():
    text = """(float[4,32] x) => (float[4,32] y) {
        h = MatMul(x, w)
        noise = RandomNormalLike(h)
        y = Add(h, noise)
    }"""
    result = onnxfit.convert(proto(text, {"w": normal(32, 32, std=0.2)}), precision="fp16")
    assert max(output.error for output in result.outputs) < 2e-3
    assert all(a.name != "seed" for node in result.model.graph.node for a in node.attribute)


def test_state_is_fed_back_over_several_steps():
    """The state grows a hundredfold with each step, so only a later one overflows."""
    text = """(float[1,32] x, float[1,32] past) => (float[1,32] y, float[1,32] present) {
        kept = MatMul(past, growth)
        present = Add(kept, x)
        y = MatMul(x, w)
    }"""
    model = proto(text, {"growth": normal(32, 32, std=20), "w": normal(32, 32, seed=1)})
    result = onnxfit.convert(model, precision="fp16", state={"present": "past"})
    feed = {"x": normal(1, 32), "past": np.zeros((1, 32), np.float32)}
    for _ in range(4):
        feed["past"] = run_in_numpy(result.model, feed)[1]
    assert 65504 < np.abs(feed["past"]).max() < np.inf


def test_every_sample_counts():
    model = proto("(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", {"w": normal(32, 32)})
    quiet, loud = {"x": normal(4, 32)}, {"x": normal(4, 32, std=1e4)}
    half = onnxfit.convert(model, precision="fp16", data=quiet).model
    assert onnxfit.check(half, model, data=[quiet, quiet]).ok
    assert not onnxfit.check(half, model, data=[quiet, quiet, loud]).ok
