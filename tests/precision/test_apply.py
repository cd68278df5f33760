"""A result loads and runs wherever its source does, with the same interface."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfit
from tests.support import normal, proto, relative_error, run


@pytest.mark.parametrize(
    ("perm", "operands", "weights", "result"),
    [
        ("1,0,2", "t, w", (128, 4), "B,T,4"),
        ("1,0,2", "t, w", (128,), "B,T"),
        ("1,2,0", "w, t", (4, 128), "B,4,T"),
        ("1,2,0", "w, t", (128,), "B,T"),
    ],
)
def test_a_product_after_a_batch_first_transpose_loads(perm, operands, weights, result):
    text = f"""(float[T,B,128] x) => (float[{result}] y) {{
        h = MatMul(x, first) a = Tanh(h) p = Softmax(a) t = Transpose<perm=[{perm}]>(p)
        y = MatMul({operands})
    }}"""
    source = proto(text, {"first": normal(128, 128, std=0.1), "w": np.abs(normal(*weights))})
    converted, feed = onnxfit.convert(source, precision="fp16"), {"x": normal(7, 3, 128)}
    onnx.checker.check_model(converted.model, full_check=True)
    assert converted.narrow_share == 1
    assert relative_error(run(converted.model, feed, optimise=True), run(source, feed)) < 3e-3


def test_listed_weights_become_constants_and_an_optional_input_stays():
    text = """(float[N,16] x, float[16,8] w, float[8] b, float[8] boost, float heat)
        => (float[N,8] y) {
        h = MatMul(x, w) g = Add(h, b) q = Div(g, heat) r = Mul(q, boost) y = Softmax(r)
    }"""
    ones = np.ones(8, np.float32)
    source = proto(
        text, {"w": normal(16, 8, std=0.2), "b": normal(8), "boost": ones, "heat": ones[0]}
    )
    result = onnxfit.convert(source, precision="fp16").model
    assert [port.name for port in result.graph.input] == ["x", "boost", "heat"]
    feed = {"x": normal(3, 16), "heat": np.array(0.5, np.float32), "boost": normal(8)}
    assert relative_error(run(result, feed), run(source, feed)) < 3e-3


@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16"}, {"precision": "fp16", "io": "narrow"}]
)
def test_ports_keep_their_denotations(options):
    text = """(float[N,3,8,8] x) => (float[N,4,6,6] y) {
        h = Conv(x, w) g = Mul(h, two) y = Identity(g)
    }"""
    source = proto(text, {"w": normal(4, 3, 3, 3), "two": np.float32(2)})
    for port in (*source.graph.input, *source.graph.output):
        port.type.denotation, port.doc_string = "IMAGE", "a picture"
        port.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph = onnxfit.convert(source, **options).model.graph
    for port in (*graph.input, *graph.output):
        found = port.type.denotation, port.type.tensor_type.shape.dim[0].denotation, port.doc_string
        assert found == ("IMAGE", "DATA_BATCH", "a picture")


def test_branches_that_read_a_value_in_both_types_load_without_a_warning(capfd):
    text = """(float[N,64] x, bool flag) => (float[N,64] y, float[N,64] z) {
        y, z = If(flag) <
            then_branch = t() => (float[N,64] a, float[N,64] b) { a = MatMul(x, w) b = Neg(x) },
            else_branch = e() => (float[N,64] c, float[N,64] d) { c = MatMul(x, w2) d = Abs(x) }
        >
    }"""
    source = proto(text, {"w": normal(64, 64), "w2": normal(64, 64, seed=1)})
    result = onnxfit.convert(source, precision="fp16")
    ort.InferenceSession(result.model.SerializeToString())
    assert result.narrow_share == 1
    assert not capfd.readouterr().err
