import numpy as np
import onnx
import pytest

import onnxfit
from tests.precision import traps
from tests.support import assert_valid, relative_error, run, run_in_numpy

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


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(got, wanted) < 1e-2
        else:
            np.testing.assert_array_equal(got, wanted)


def ports(path):
    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [(p.name, p.type) for p in (*graph.input, *graph.output) if p.name not in weights]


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
    if name not in NOT_IN_NUMPY:
        assert_close(run_in_numpy(result.path, feed), expected)


@pytest.mark.parametrize("name", traps.CASES)
def test_trap_converts_to_bfloat16(name, tmp_path):
    source, feed = traps.save(name, tmp_path)
    result = onnxfit.convert(source, precision="bf16", data=feed)
    assert_valid(result.path)
    assert ports(result.path) == ports(source)
    assert result.narrow_share > 0.2
    assert max(output.error for output in result.outputs) < 5e-2
