import numpy as np
import onnx
import pytest

import onnxfit
from tests.precision import traps
from tests.precision.rounding import run_rounded
from tests.support import assert_valid, proto, relative_error, run, run_in_numpy

FLOAT16, BFLOAT16 = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16

# ONNX's reference evaluator lacks these operators, or these forms of them.
NOT_IN_NUMPY = {
    "contrib_ops",
    "if_output_kept_wide",
    "loop_carried",
    "lstm_gru",
    "qdq_opset13",
    "resize_opset10",
    "sequence_ops",
    "stft_log_power",
}


def assert_close(actual, expected, tolerance=1e-2):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(got, wanted) < tolerance
        else:
            np.testing.assert_array_equal(got, wanted)


def weights(graph):
    bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return [*graph.initializer, *(tensor for body in bodies for tensor in weights(body))]


def ports(path):
    graph = onnx.load(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    return [(p.name, p.type) for p in (*graph.input, *graph.output) if p.name not in stored]


@pytest.mark.parametrize("name", traps.CASES)
@pytest.mark.parametrize("verify", [True, False], ids=["verified", "unverified"])
def test_trap_is_right_in_float16(name, verify, tmp_path):
    source, feed = traps.save(name, tmp_path)
    options = {"data": feed} if verify else {"verify": False}
    result = onnxfit.convert(source, precision="fp16", **options)
    assert_valid(result.path)
    assert ports(result.path) == ports(source)
    assert result.evidence == ("simulated" if verify else "none")
    assert result.narrow_share > 0.2
    assert all(
        node.reason
        for node in result.nodes
        if node.name and node.dtype == "float32" and node.op_type != "Cast"
    )
    expected = run(source, feed)
    assert_close(run(result.path, feed, optimise=True), expected)
    assert_close(run_rounded(result.path, feed), expected)
    if name not in NOT_IN_NUMPY:
        assert_close(run_in_numpy(result.path, feed), expected)


@pytest.mark.parametrize("name", traps.CASES)
def test_trap_is_right_in_bfloat16(name, tmp_path):
    source, feed = traps.save(name, tmp_path)
    result = onnxfit.convert(source, precision="bf16", data=feed)
    assert_valid(result.path)
    assert ports(result.path) == ports(source)
    assert result.narrow_share > 0.2
    assert any(tensor.data_type == BFLOAT16 for tensor in weights(onnx.load(result.path).graph))
    assert_close(run_rounded(result.path, feed), run(source, feed), 5e-2)


@pytest.mark.parametrize(
    ("dtype", "x", "expected"), [(BFLOAT16, 1 + 2**-7, 1 + 2**-6), (FLOAT16, 1000, np.inf)]
)
def test_the_judge_of_these_tests_really_rounds(dtype, x, expected):
    text = f"""(float x, bool flag) => (float y) {{
        narrow = Cast<to={dtype}>(x)
        y = If(flag) <
            then_branch = a () => (float p) {{ z = Mul(narrow, narrow) p = Cast<to=1>(z) }},
            else_branch = b () => (float q) {{ q = Identity(x) }}>
    }}"""
    assert run_rounded(proto(text), {"x": np.array(x, "f"), "flag": np.array(True)}) == [expected]
