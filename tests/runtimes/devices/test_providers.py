import ml_dtypes
import numpy as np
import pytest

import onnxfit
from onnxfit.errors import RunnerError, UsageError
from tests.support import normal

RUNNER = "cpu"


def test_the_cpu_provider_runs_and_nothing_counts_as_falling_back(device, saved):
    x = normal(2, 3)

    with device.load(saved("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")) as loaded:
        np.testing.assert_equal(loaded.run({"x": x}), {"y": -x})

    assert (loaded.runs, list(loaded.fallback_nodes)) == (True, [])
    assert loaded.output_shapes == {"y": (None, 3)}
    assert list(device.versions()) == ["onnxruntime"]


def test_bfloat16_ports(device, saved):
    path = saved("(bfloat16[1, 2] x) => (bfloat16[2, 1] y) { y = Transpose(x) }")
    x = np.array([[1.5, 3e38]], ml_dtypes.bfloat16)

    y = device.load(path).run({"x": x})["y"]

    np.testing.assert_array_equal(y, x.T.astype(np.float32), strict=True)


def test_a_missing_kernel_is_a_refusal(device, saved):
    path = saved("(bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = MatMul(x, x) }")

    with pytest.raises(RunnerError, match=r"compiling the model.*MatMul"):
        device.load(path)


def test_only_openvino_writes_ir(saved, tmp_path):
    source = saved("(float[2] x) => (float[2] y) { y = Neg(x) }")

    with pytest.raises(UsageError, match="--target openvino"):
        onnxfit.convert(source, tmp_path / "m.xml", target="cpu")
