"""No tuned model may saturate on an x86 processor without VNNI."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.legalize.tuning.saturation import ALONE, cannot_saturate, safe_order
from tests.legalize.tuning.networks import IS_X86, Network, as_run, tuned
from tests.support import as_proto, run

WEIGHT_INPUTS = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}

RUN_EACH = """
import sys, numpy, onnxruntime
for stem in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{stem}.onnx", providers=["CPUExecutionProvider"])
    numpy.save(f"{stem}.out.npy", session.run(None, {"x": numpy.load(f"{stem}.npy")})[0])
"""


def largest_pair_sum(rows):
    """Return the most that pmaddubsw can reach, with the summed axis last."""
    pairs = np.pad(rows.astype(int), [(0, 0), (0, rows.shape[1] % 2)]).reshape(-1, 2)
    return 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min())


def can_saturate(model):
    graph = as_run(model)
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type in WEIGHT_INPUTS):
        weights = tensors[node.input[WEIGHT_INPUTS[node.op_type]]]
        group = next((given.i for given in node.attribute if given.name == "group"), 1)
        is_depthwise = weights.shape[:2] == (group, 1)
        if weights.dtype == np.uint8 or is_depthwise:
            continue
        if node.op_type != "QLinearConv":
            return True
        if largest_pair_sum(np.moveaxis(weights, 1, -1).reshape(len(weights), -1)) >= 2**15:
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
def test_no_fused_kernel_can_saturate_on_any_input(dtype, seed, count, kernel):
    net, output = mixed_network(dtype, seed, count, kernel)
    tuned(model := net.model(output), net.feed())
    assert not can_saturate(model)


@pytest.mark.parametrize(
    ("weights", "is_safe"),
    [
        ([64, 64], True),
        ([65, 64], False),
        ([-128, 0], True),
        ([-128, -1], False),
        ([127, -128], True),
        ([0, 127, 127, 0], True),
        ([127, 0, 127], False),
    ],
)
def test_the_limit_of_a_pair(weights, is_safe):
    assert cannot_saturate(np.int16(weights)[:, None]) == is_safe


@given(st.integers(0, 99), st.integers(1, 90), st.integers(1, 200))
def test_an_order_has_each_channel_once_in_safe_pairs(seed, count, width):
    rows = (
        np.random.default_rng(seed).normal(0, 45, (count, width)).clip(-128, 127).astype(np.int16)
    )
    order = safe_order(rows, 2 * count)
    assert sorted(row for row in order if row != ALONE) == list(range(count))
    assert largest_pair_sum(np.pad(rows, [(0, 1), (0, 0)])[order].T) < 2**15
    assert safe_order(rows, len(order) - 1) is None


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
