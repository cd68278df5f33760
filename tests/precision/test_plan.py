import numpy as np
import onnx
import pytest

import onnxfit
from tests.precision.rounding import run_rounded
from tests.support import (
    dense_model,
    node_types,
    normal,
    op_counts,
    proto,
    relative_error,
    run,
    run_in_numpy,
)

F32 = np.float32


def half(model, **options):
    return onnxfit.convert(model, precision="fp16", **options)


def reasons(result):
    return {node.name: node.reason for node in result.nodes}


def stored_types(model):
    return {tensor.name: tensor.data_type for tensor in model.graph.initializer}


def test_keep_fp32_takes_names_and_operators(tmp_path):
    source = dense_model(tmp_path)
    by_name = half(source, keep_fp32="sec*")
    assert node_types(by_name)["second"] == "float32"
    assert node_types(by_name)["first"] == "float16"
    assert stored_types(onnx.load(by_name.path)) == {"w": 10, "w2": 1}
    assert reasons(half(source, keep_fp32="Tanh"))["active"] == "--keep-fp32 names it"
    with pytest.raises(onnxfit.UsageError, match="matches nothing"):
        half(source, keep_fp32="Conv")


def test_an_island_that_saves_less_than_its_casts_stays_wide():
    result = half(proto("(float[4,64] x) => (float[4,64] y) { t = Tanh(x) [lone] y = Relu(t) }"))
    assert "casts" in reasons(result)["lone"]
    assert op_counts(result.model) == {"Tanh": 1, "Relu": 1}


def test_the_cpu_stores_narrow_and_computes_wide(tmp_path):
    result = half(dense_model(tmp_path), target="cpu")
    assert set(stored_types(onnx.load(result.path)).values()) == {10}
    assert set(node_types(result).values()) == {"float32"}
    assert result.evidence == "ran"


def test_an_overflowing_product_is_rescaled_and_stays_narrow():
    model = proto(
        "(float[4,64] x) => (float[4,64] y) { t = Softplus(x) [big] y = Gemm(t, w, bias) }",
        {"w": normal(64, 64, std=300), "bias": normal(64, std=1e5)},
    )
    feed = {"x": normal(4, 64, std=300)}
    result = half(model, data=feed)
    assert result.narrow_share == 1
    assert "scaled by 2^-" in reasons(result)["big"]
    assert relative_error(run_in_numpy(result.model, feed)[0], run(model, feed)[0]) < 2e-3


def test_generated_images_are_also_probed_at_the_scale_of_pixels():
    model = proto(
        "(float[1,3,16,16] x) => (float[1,8,14,14] y) { y = Conv(x, w) }",
        {"w": np.abs(normal(8, 3, 3, 3, std=40))},
    )
    result, feed = half(model), {"x": np.full((1, 3, 16, 16), 250, F32)}
    assert result.inputs.probes
    assert relative_error(run_in_numpy(result.model, feed)[0], run(model, feed)[0]) < 2e-3


def test_a_long_sum_of_one_sign_is_wide_only_where_sums_are_narrow():
    model = proto(
        "(float[2,8192] x) => (float[2,4] y) { [total] y = MatMul(x, w) }",
        {"w": np.ones((8192, 4), F32) * F32([1, 0.9, 0.8, 0.7])},
    )
    feed = {"x": np.ones((2, 8192), F32)}
    assert "one sign" in reasons(half(model, data=feed))["total"]
    assert node_types(half(model, data=feed, target="cuda"))["total"] == "float16"


def test_layers_that_decide_a_size_keep_all_their_digits():
    text = """(float[1,64] x) => (float[N,64] y) {
        [duration] d = MatMul(x, predictor)
        frames = Ceil(d)
        total = ReduceSum<keepdims=0>(frames)
        count = Cast<to=7>(total)
        shape = Mul(count, first)
        padded = Add(shape, second)
        [decoder] h = MatMul(x, w)
        y = Expand(h, padded)
    }"""
    weights = {
        "predictor": np.abs(normal(64, 64, std=0.1)),
        "w": normal(64, 64),
        "first": np.array([1, 0]),
        "second": np.array([0, 64]),
    }
    result = half(proto(text, weights), data={"x": np.abs(normal(1, 64))})
    assert "decides a size" in reasons(result)["duration"]
    assert stored_types(result.model)["predictor"] == 1
    assert node_types(result)["decoder"] == "float16"


def test_a_residual_stream_has_room_for_an_outlier_at_any_layer():
    lines = [f"[write{n}] u{n} = MatMul(x, w{n}) s{n + 1} = Add(s{n}, u{n})" for n in range(4)]
    text = f"(float[8,128] x, float[8,128] s0) => (float[8,128] s4) {{ {' '.join(lines)} }}"
    weights = {f"w{n}": normal(128, 128, seed=n) for n in range(4)}
    weights["w0"][5, 0] = weights["w3"][9, 0] = 2000
    x = normal(8, 128, std=0.2)
    sample, unseen = ({"x": x.copy(), "s0": x} for _ in range(2))
    sample["x"][0, 9] = unseen["x"][0, 5] = 60  # Each sets off another layer.
    model = proto(text, weights)
    result = half(model, data=sample)
    assert result.narrow_share == 1
    assert relative_error(run_in_numpy(result.model, unseen)[0], run(model, unseen)[0]) < 2e-3


def test_a_branch_that_never_ran_is_named_and_planned_with_caution():
    text = """(float[4,64] x, int64 mode) => (float[4,64] y) {
        h = MatMul(x, w)
        flag = Equal(mode, one)
        [choice] y = If(flag) <
            then_branch = t() => (float[4,64] a) { a = Tanh(h) },
            else_branch = e() => (float[4,64] b) { big = MatMul(h, loud) b = Mul(big, quiet) }
        >
    }"""
    weights = {"w": normal(64, 64), "one": np.array(1), "quiet": F32(1e-3)}
    model = proto(text, weights | {"loud": normal(64, 64, std=3000, seed=1)})
    result = half(model, data={"x": normal(4, 64), "mode": np.array(1)})
    assert result.inputs.branches_never_run == ["else_branch of choice"]
    other = {"x": normal(4, 64), "mode": np.array(0)}
    assert relative_error(run_in_numpy(result.model, other)[0], run(model, other)[0]) < 1e-2


def test_a_decomposed_norm_and_its_residual_keep_one_type():
    text = """(float[1,8,64] x) => (float[1,8,64] y) {
        h = MatMul(x, w)
        [n0] s = Add(h, x)
        [n1] m = ReduceMean<axes=[-1]>(s)
        [n2] c = Sub(s, m)
        [n3] p = Pow(c, two)
        [n4] v = ReduceMean<axes=[-1]>(p)
        [n5] e = Add(v, epsilon)
        [n6] d = Sqrt(e)
        [n7] u = Div(c, d)
        [n8] g = Mul(u, gain)
        [n9] b = Add(g, bias)
        y = MatMul(b, w)
    }"""
    weights = {"w": normal(64, 64, std=0.1), "two": F32(2), "epsilon": F32(1e-12)}
    model = proto(text, weights | {"gain": normal(64), "bias": normal(64, seed=1)}, opset=13)
    result = half(model, target="cuda", data={"x": normal(1, 8, 64)})
    assert {node_types(result)[f"n{n}"] for n in range(10)} == {"float32"}
    silent = {"x": np.zeros((1, 8, 64), F32)}
    assert np.isfinite(run_in_numpy(result.model, silent)[0]).all()
    assert result.narrow_share == 1


def test_bfloat16_raises_the_opset_only_as_far_as_it_must():
    product = proto(
        "(float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", {"w": normal(8, 8)}, 11
    )
    text = "(float[1,3,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }"
    convolution = proto(text, {"w": normal(4, 3, 3, 3)}, 11)
    results = [onnxfit.convert(model, precision="bf16") for model in (product, convolution)]
    assert [(result.opset, result.narrow_share) for result in results] == [(13, 1), (22, 1)]


def test_an_unknown_operator_stays_as_it_is_between_casts():
    text = """(float[4,64] x) => (float[4,64] y) <float[4,64] c> {
        h = MatMul(x, w)
        [mystery] c = acme.Mystery<level=3>(h)
        y = MatMul(c, w)
    }"""
    result = half(proto(text, {"w": normal(64, 64, std=0.1)}, domains={"acme": 1}))
    kinds = [node.op_type for node in result.model.graph.node]
    assert kinds == ["Cast", "MatMul", "Cast", "Mystery", "Cast", "MatMul", "Cast"]
    assert result.evidence == "partial"
    assert result.outputs[0].name == "mystery (input 0)"
    assert any("Mystery" in note for note in result.notes)


def test_layers_that_set_an_accumulated_phase_keep_all_their_digits():
    text = """(float[2048,16] x) => (float[2048,16] y) {
        [pitch] frequency = MatMul(x, predictor)
        phase = CumSum(frequency, axis)
        wave = Sin(phase)
        [decoder] y = MatMul(wave, w)
    }"""
    weights = {"predictor": normal(16, 16), "w": normal(16, 16, seed=1), "axis": np.array(0)}
    result = half(proto(text, weights), verify=False)
    assert "phase" in reasons(result)["pitch"]
    assert node_types(result)["decoder"] == "float16"


def test_without_float32_a_residual_stream_and_each_norm_are_scaled_into_range():
    def norm(x, y):
        return f"""{y}p = Pow({x}, two) {y}m = ReduceMean<axes=[-1]>({y}p) {y}e = Add({y}m, epsilon)
            {y}r = Sqrt({y}e) {y} = Div({x}, {y}r)"""

    text = f"""(float[4,64] x) => (float[4,64] y) {{
        s0 = MatMul(x, w0) {norm("s0", "a")} u = MatMul(a, w1) s1 = Add(s0, u) {norm("s1", "y")}
    }}"""
    weights = {"w0": normal(64, 64), "w1": normal(64, 64, std=8000, seed=1)}
    model = proto(text, weights | {"two": F32(2), "epsilon": F32(1e-6)}, opset=13)
    result, unseen = half(model, target="myriad", data={"x": normal(4, 64)}), normal(4, 64, seed=5)
    assert result.narrow_share == 1
    assert (
        relative_error(run_rounded(result.model, {"x": unseen}), run(model, {"x": unseen})) < 3e-3
    )
