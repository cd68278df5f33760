import numpy as np
import pytest

import onnxfit
from onnxfit.samples.edges import Edges
from onnxfit.samples.inputs import read_inputs
from tests.samples.trial import i64, trial
from tests.support import normal, proto

TEXT = """(int64[B,L] ids, int64[B,L] mask) => (float[B,L,4] y) {
    words = Gather(table, ids)
    length = Shape<start=1>(ids)
    places = Slice(positions, zero, length)
    y = Add(words, places)
}"""
WEIGHTS = {"table": normal(500, 4), "positions": normal(80, 4), "zero": i64(0)}
DATA = {"ids": [[1, 2, 3], [4, 5, 0]], "mask": [[1, 1, 0], [1, 1, 0]]}


def edges(**options):
    made = trial(TEXT, WEIGHTS, **options)
    found = Edges(made.model, read_inputs(made.model, made.checked, {}), made.samples[0])
    return {first.label: first.steps()[0] for first, *_ in (*found.of_size(), *found.of_value())}


def test_a_longer_text_repeats_the_users_and_stays_within_the_table_of_positions():
    feed = edges(data=DATA)["a size of 80"]
    assert feed["ids"].tolist() == [([1, 2, 3] * 27)[:80]]
    assert feed["mask"].tolist() == [[1] * 80]


def test_a_batch_is_emptied_and_rows_are_padded():
    found = edges(data=DATA)
    assert found["an empty batch"]["ids"].shape == (0, 3)
    assert found["left padding beside a row of padding"]["mask"].tolist() == [[0, 1, 1], [0, 0, 0]]


def test_a_fixed_length_stays():
    assert {feed["ids"].shape[1] for feed in edges(sample_shape={"L": 9}).values()} == {9}


def guarded(epsilon):
    text = """(float[N,8] x) => (float[N,8] y) {
        h = Cast<to=10>(x) p = Mul(h, h) e = Add(p, epsilon) r = Div(h, e) y = Cast<to=1>(r)
    }"""
    return proto(text, {"epsilon": np.float16(epsilon)})


def test_check_fails_a_model_that_is_wrong_only_on_zeros():
    text = "(float[N,8] x) => (float[N,8] y) { p = Mul(x, x) e = Add(p, epsilon) y = Div(x, e) }"
    source, data = proto(text, {"epsilon": np.float32(1e-9)}), {"x": 1 + np.abs(normal(4, 8))}
    assert onnxfit.check(guarded(1e-4), source, data=data).ok
    found = onnxfit.check(guarded(0), source, data=data)
    assert (found.ok, found.outputs[0].sample) == (False, "zeros")


def test_an_edge_on_which_the_source_is_not_finite_is_left_out():
    text = "(float[N,8] x) => (float[N,8] y) { h = MatMul(x, w) y = Div(h, x) }"
    data = {"x": 1 + np.abs(normal(4, 8))}
    result = onnxfit.convert(proto(text, {"w": normal(8, 8)}), precision="fp16", data=data)
    assert "zeros" not in result.inputs.edges
    assert "an empty batch" in result.inputs.edges


@pytest.mark.parametrize(("shift", "is_right"), [(0.001, True), (0.2, False)])
def test_a_lone_number_near_zero_is_held_to_its_usual_size(shift, is_right):
    def model(bias):
        text = "(float[1,8] x) => (float[1,1] y) { s = Abs(x) y = Gemm(s, w, b) }"
        return proto(text, {"w": np.ones((8, 1), np.float32), "b": np.float32([bias])})

    result = onnxfit.convert(model(0.001 + shift), precision="fp16").model
    found = onnxfit.check(result, model(0.001), tolerance=0.01, data={"x": normal(1, 8)})
    assert "zeros" in found.inputs.edges
    assert found.ok == is_right


@pytest.mark.parametrize(("bias", "is_right"), [(1e-6, True), (1e-3, False)])
def test_an_output_that_is_blank_on_zeros_may_be_off_only_by_next_to_nothing(bias, is_right):
    def model(level):
        text = "(float[4,8] x) => (float[4,8] y) { y = Gemm(x, w, b) }"
        return proto(text, {"w": normal(8, 8), "b": np.full(8, level, np.float32)})

    result = onnxfit.convert(model(bias), precision="fp16").model
    assert onnxfit.check(result, model(1e-9), data={"x": normal(4, 8)}).ok == is_right


def test_a_generated_signal_is_lengthened_until_it_fills_a_frame():
    text = """(float[1,N] audio) => (float[1,M] y) {
        late = Slice(audio, frame, end, time) y = Relu(late)
    }"""
    model = proto(text, {"frame": i64(20000), "end": i64(2**40), "time": i64(1)})
    assert onnxfit.convert(model).evidence == "ran"
