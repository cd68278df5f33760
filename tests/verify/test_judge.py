import numpy as np
import pytest

import onnxfit
from tests.support import node_types, normal, proto, run, run_in_numpy

CHOICE = """(float[64,32] x) => (int64[64,1] best, float[64,1] picked) {
    [scores] h = MatMul(x, w)
    best = ArgMax<axis=1>(h)
    picked = GatherElements<axis=1>(table, best)
}"""


def twin_columns():
    """Each column has a twin that differs by less than float16 can tell."""
    w = np.repeat(normal(32, 16), 2, axis=1) + normal(32, 32, std=1e-5, seed=1)
    return {"w": w, "table": normal(64, 32, seed=2)}


def test_a_near_tie_may_fall_either_way():
    model, feed = proto(CHOICE, twin_columns()), {"x": normal(64, 32)}
    result = onnxfit.convert(model, precision="fp16", data=feed)
    assert node_types(result)["scores"] == "float16"
    assert (run_in_numpy(result.model, feed)[0] != run(model, feed)[0]).any()
    assert {output.judged_by for output in result.outputs} == {"what enters its selection"}


@pytest.mark.parametrize("broken", ["w", "table"])
def test_a_fault_before_or_after_a_selection_is_caught(broken):
    weights, feed = twin_columns(), {"x": normal(64, 32)}
    wrong = proto(CHOICE, weights | {broken: weights[broken] * np.float32(1.1)})
    half = onnxfit.convert(wrong, precision="fp16", data=feed).model
    assert not onnxfit.check(half, proto(CHOICE, weights), data=feed).ok


SATURATED = """(float[8,32] x) => (float[8,32] y) {
    h = MatMul(x, w)
    low = Add(h, offset)
    [last] y = Sigmoid(low)
}"""


def test_a_saturated_output_is_judged_before_its_activation():
    weights, feed = {"w": normal(32, 32, std=0.3), "offset": np.float32(30)}, {"x": normal(8, 32)}
    source = proto(SATURATED, weights)
    right = onnxfit.convert(source, precision="fp16", data=feed, io="narrow")
    assert right.outputs[0].judged_by == "what enters its activation"
    wrong = proto(SATURATED, weights | {"offset": np.float32(40)})
    half = onnxfit.convert(wrong, precision="fp16", data=feed).model
    assert not onnxfit.check(half, source, data=feed).ok


def test_an_output_that_never_moves_is_only_partial_evidence():
    text = "(float[4,32] x) => (float[4,32] y) { h = MatMul(x, w) t = Tanh(h) y = Max(t, top) }"
    model = proto(text, {"w": normal(32, 32), "top": np.float32(2)})
    assert onnxfit.convert(model, precision="fp16").evidence == "partial"
    with pytest.raises(onnxfit.VerificationError, match="never moved"):
        onnxfit.convert(model, precision="fp16", require="simulated")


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


def test_a_model_that_amplifies_the_last_bit_is_converted_without_simplification():
    text = """(float[4,8] x) => (float[4,8] y) {
        h = MatMul(x, w)
        phase = Mul(h, huge)
        y = Sin(phase)
    }"""
    model = proto(text, {"w": normal(8, 8), "huge": normal(8, std=3e5)})
    result = onnxfit.convert(model, data={"x": normal(4, 8)})
    assert any("not simplified" in note for note in result.notes)
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "Mul", "Sin"]


def test_a_threshold_among_values_that_underflow_is_not_a_near_tie():
    text = """(float[4,64] x) => (bool[4,64] y) {
        h = MatMul(x, w)
        small = MatMul(h, faint)
        y = Greater(small, zero)
    }"""
    scales = np.float32([1] * 8 + [1e-10] * 56)
    model = proto(
        text, {"w": normal(64, 64), "faint": normal(64, 64, seed=1) * scales, "zero": np.float32(0)}
    )
    feed = {"x": normal(4, 64)}
    half = onnxfit.convert(model, precision="fp16", data=feed).model
    assert np.mean(run_in_numpy(half, feed)[0] == run(model, feed)[0]) > 0.98
