"""No tuned model may saturate on an x86 processor without VNNI."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.ort_cpu.networks import IS_X86, Network, answer_trial, as_run, kernels, tuned
from tests.support import as_proto, run

WEIGHT_INPUTS = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}

RUN_EACH = """
import sys, numpy, onnxruntime
for stem in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{stem}.onnx", providers=["CPUExecutionProvider"])
    numpy.save(f"{stem}.out.npy", session.run(None, {"x": numpy.load(f"{stem}.npy")})[0])
"""


def can_saturate(model):
    graph = as_run(model)
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type in WEIGHT_INPUTS):
        weights = tensors[node.input[WEIGHT_INPUTS[node.op_type]]]
        group = next((given.i for given in node.attribute if given.name == "group"), 1)
        if weights.dtype == np.int8 and weights.shape[:2] != (group, 1):
            return True
    return False


def mixed_network(dtype, seed, count, kernel):
    net = Network(3, (20, 20), dtype, seed)
    x = net.conv("x", count, (3, 3))
    x = net.layer("Add", [x, net.conv(net.conv(net.conv(x, 48), kernel=(3, 3)), count)])
    x = net.conv(net.conv(x, 32, (kernel, kernel)), 16)
    matrix = net.rng.choice(np.array([0, 127], dtype), (20, 20))
    scale = net.const(np.float32(2**-10))
    return net, net.layer("MatMul", [x], net.node("DequantizeLinear", net.const(matrix), scale))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@given(seed=st.integers(0, 99), count=st.integers(5, 33), kernel=st.sampled_from([1, 3]))
def test_a_processor_that_fails_the_trial_gets_uint8_weights(dtype, seed, count, kernel):
    net, output = mixed_network(dtype, seed, count, kernel)
    tuned(model := net.model(output), net.feed())
    expected = run(model, feed := net.feed())
    answer_trial(model, False)
    assert not can_saturate(model)
    np.testing.assert_array_equal(run(model, feed, optimise=True), expected)
    answer_trial(model, True)
    assert can_saturate(model) or dtype is np.uint8  # Those weights may need nine bits.
    assert not {"If", "Conv", "MatMul", "DequantizeLinear"} & set(kernels(model))


@pytest.mark.skipif(
    not IS_X86 or shutil.which("qemu-x86_64") is None, reason="needs qemu-user, on x86-64"
)
def test_a_processor_without_vnni_gives_the_same_integers(tmp_path):
    expected = {}
    for name, dtype in (("untuned", np.int8), ("int8", np.int8), ("uint8", np.uint8)):
        net, output = mixed_network(dtype, 0, 24, 3)
        model, feed = net.model(output), net.feed()
        expected[name] = run(model, feed)[0]
        if name != "untuned":
            tuned(model, feed)
        onnx.save(as_proto(model), tmp_path / f"{name}.onnx")
        np.save(tmp_path / f"{name}.npy", feed["x"])
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_EACH, *expected]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    matches = {n: np.array_equal(np.load(tmp_path / f"{n}.out.npy"), expected[n]) for n in expected}
    assert matches == {"untuned": False, "int8": True, "uint8": True}
