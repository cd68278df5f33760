import numpy as np
import pytest

import onnxfit
from onnxfit.precision import search
from tests.support import dense_model, node_types, normal, proto, relative_error, run, run_in_numpy


def cancelling_model():
    """Two nearly equal products are subtracted, amid harmless layers."""
    text = """(float[4,64] x) => (float[4,64] y) {
        [plus] a = MatMul(x, w)
        [minus] b = MatMul(x, near)
        d = Sub(a, b)
        [harmless] h = MatMul(d, w2)
        t = Tanh(h)
        [last] y = MatMul(t, w3)
    }"""
    w = normal(64, 64, std=10)
    weights = {f"w{n}": normal(64, 64, std=0.125, seed=n) for n in (2, 3)}
    return proto(text, weights | {"w": w, "near": w + normal(64, 64, std=0.1, seed=1)})


def test_the_search_widens_only_what_costs_the_error():
    model, feed = cancelling_model(), {"x": normal(4, 64)}
    result = onnxfit.convert(model, precision="fp16", data=feed)
    types = node_types(result)
    assert [types[name] for name in ("plus", "minus")] == ["float32"] * 2
    assert [types[name] for name in ("harmless", "last")] == ["float16"] * 2
    unseen = {"x": normal(4, 64, seed=7)}
    assert relative_error(run_in_numpy(result.model, unseen)[0], run(model, unseen)[0]) < 5e-3


def test_a_tolerance_that_only_float32_meets_writes_nothing(tmp_path):
    with pytest.raises(
        onnxfit.VerificationError, match=r"first value that diverges is 'h'"
    ) as caught:
        onnxfit.convert(dense_model(tmp_path), precision="fp16", tolerance=1e-6)
    assert "--tolerance" in str(caught.value)
    assert not caught.value.result.ok
    assert {each.run for each in caught.value.result.outputs} == {"the simulation", "ONNX Runtime"}
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_model_that_is_all_overflow_is_refused_with_the_type_that_helps():
    model = proto("(float[64] x) => (float[64] y) { square = Mul(x, x) y = Div(square, x) }")
    with pytest.raises(onnxfit.VerificationError, match=r"(?s)'square'.*bf16"):
        onnxfit.convert(model, precision="fp16", data={"x": np.full(64, 1000, np.float32)})


def test_a_search_is_judged_on_samples_that_it_did_not_steer_by():
    result = onnxfit.convert(cancelling_model(), precision="fp16", data={"x": normal(4, 64)})
    assert result.inputs.held_out
    assert max(output.error for output in result.outputs) < 5e-3


def test_an_output_of_few_elements_gets_more_samples():
    def held_out(width):
        text = f"(float[1,64] x) => (float[1,{width}] y) {{ y = MatMul(x, w) }}"
        model = proto(text, {"w": np.abs(normal(64, width))})
        data = {"x": np.abs(normal(1, 64))}
        return len(onnxfit.convert(model, precision="fp16", data=data).inputs.held_out)

    assert (held_out(2), held_out(64)) == (4, 0)


def test_a_confident_sample_does_not_hide_what_a_close_call_would_show():
    text = """(float[N,64] x) => (float[N,2] y) {
        h = MatMul(x, w) t = Tanh(h) [head] s = Gemm(t, w2, level) y = Softmax(s)
    }"""
    weights = {"w": normal(64, 64, std=0.02), "w2": normal(64, 2), "level": np.float32([150, 150])}
    model, rows = proto(text, weights), normal(4000, 64, std=3)
    (scores,) = run(model, {"x": rows})
    confident, close = (
        rows[np.abs(scores[:, 0] - p) < gap] for p, gap in ((1e-3, 8e-4), (0.5, 0.1))
    )
    result = onnxfit.convert(model, precision="fp16", data={"x": confident})
    assert result.narrow_share > 0.9
    assert relative_error(run_in_numpy(result.model, {"x": close}), run(model, {"x": close})) < 5e-3


def test_a_dear_batch_is_blamed_on_the_rows_that_are_most_off(monkeypatch):
    blamed, blame = [], search.blame_roundings

    def watch(harness, sample, *others, **settings):
        blamed.append(sample.steps()[0]["x"])
        return blame(harness, sample, *others, **settings)

    monkeypatch.setattr(search, "blame_roundings", watch)
    monkeypatch.setattr(search, "WORK_BUDGET", 1)
    model, x = cancelling_model(), normal(8, 64, std=0.01)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    x[5] *= 100
    result = onnxfit.convert(model, precision="fp16", data={"x": x})
    np.testing.assert_array_equal(blamed[0], x[5:6])
    assert [node_types(result)[name] for name in ("plus", "last")] == ["float32", "float16"]


def test_the_written_file_is_judged_on_every_sample_whatever_the_trials_ran():
    data = [{"x": normal(4, 64, seed=seed)} for seed in range(12)]
    result = onnxfit.convert(model := cancelling_model(), precision="fp16", data=data)
    errors = [relative_error(run(result.model, f, True)[0], run(model, f)[0]) for f in data]
    reported = {output.run: output.error for output in result.outputs}
    assert reported.keys() == {"the simulation", "ONNX Runtime"}
    assert 0.999 * max(errors) <= reported["ONNX Runtime"] < 5e-3
