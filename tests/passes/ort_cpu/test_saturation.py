"""No result may saturate on an x86 processor without VNNI."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import quantization

import onnxfit
from tests.passes.ort_cpu.networks import IS_X86, Network, answer_trial, as_run, kernels, tuned
from tests.support import as_proto, normal, op_counts, proto, relative_error, run

WEIGHT_INPUTS = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}
WEIGHT_INPUTS["MatMulInteger"] = 1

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
    assert not {"If", "Conv", "MatMul"} & set(kernels(model))
    assert kernels(model)["DequantizeLinear"] == 2 * (dtype is np.int8)  # At the input and output.


LAYERS = """(float[n, 16, 4, 4] x) => (float[n, 16, 16] y) {
    c = Conv(x, filters)  rows = Reshape(c, shape)  h = MatMul(rows, matrix)
    t = Transpose<perm=[0, 2, 1]>(h)  y = MatMul(h, t) }"""
RECURRENT = "(float[4, n, 16] x) => (float[4, 1, n, 8] y) { y = LSTM<hidden_size=8>(x, w, r) }"


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def hazards(folder):
    """Yield models with int8 weights, in each form that ONNX Runtime's own tool writes."""
    net, output = mixed_network(np.int8, 0, 24, 3)
    yield "import", as_proto(net.model(output)), net.feed()
    net = Network(3, (40, 40), np.uint8)  # Some weights need nine bits, so rows are read twice.
    taps = net.rng.choice([-90, 120, 165], (32, 1, 3, 3))
    x = net.conv("x", 32, (3, 3), 2, integers=net.rng.choice([-90, 120, 165], (32, 3, 3, 3)))
    output = net.conv(net.conv(x, kernel=(3, 3), integers=taps), 16)
    yield "halved", as_proto(net.model(output)), net.feed()
    source, path, types = folder / "float.onnx", folder / "8.onnx", quantization.QuantType
    weights = {"w": np.sign(normal(1, 32, 16)) / 8, "r": np.sign(normal(1, 32, 8)) / 8}
    onnx.save(proto(RECURRENT, weights), source)
    quantization.quantize_dynamic(source, path, weight_type=types.QInt8)
    yield "recurrent", onnx.load(path), {"x": np.abs(normal(4, 8, 16))}
    weights = {"filters": np.sign(normal(16, 16, 1, 1)), "matrix": np.sign(normal(16, 16))}
    feed = {"x": np.abs(normal(2, 16, 4, 4))}
    for opset in (11, 18):
        onnx.save(proto(LAYERS, weights | {"shape": [0, 16, 16]}, opset), source)
        quantization.quantize_dynamic(source, path, ["MatMul"], weight_type=types.QInt8)
        yield f"dynamic{opset}", onnx.load(path), feed
        for form, kind in itertools.product(quantization.QuantFormat, (types.QInt8, types.QUInt8)):
            quantization.quantize_static(
                source, path, Calibration(feed), form, activation_type=kind
            )
            yield f"{form}{opset}{kind}", onnx.load(path), feed


@pytest.mark.skipif(
    not IS_X86 or shutil.which("qemu-x86_64") is None, reason="needs qemu-user, on x86-64"
)
def test_a_processor_without_vnni_gives_the_same_answers(tmp_path):
    expected = {}
    for name, source, feed in hazards(tmp_path):
        models = {t: onnxfit.convert(source, target=t, data=feed).model for t in ("generic", "cpu")}
        assert "If" not in op_counts(models["generic"])
        for target, model in {"source": source, **models}.items():
            expected[stem := f"{target}-{name}"] = run(models["generic"], feed)[0]
            onnx.save(model, tmp_path / f"{stem}.onnx")
            np.save(tmp_path / f"{stem}.npy", feed["x"])
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_EACH, *expected]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    errors = {n: relative_error(np.load(tmp_path / f"{n}.out.npy"), y) for n, y in expected.items()}
    wrong = [name for name, error in errors.items() if error > 0.005]
    assert all(name.startswith("source") for name in wrong), errors
    assert len(wrong) >= 10


@pytest.mark.parametrize("largest", [64, 65])
def test_weights_of_seven_bits_stay_as_they_are(largest):
    text = "(uint8[4, 4] x) => (int32[4, 4] y) { y = MatMulInteger(x, w) }"
    result = onnxfit.convert(proto(text, {"w": np.full((4, 4), largest, np.int8)}))
    (weights,) = (tensor for tensor in result.model.graph.initializer if tensor.dims)
    assert onnx.numpy_helper.to_array(weights).dtype == (np.int8 if largest == 64 else np.uint8)


def test_a_table_that_is_also_weights_is_stored_once():
    text = """(int64[4] ids) => (int32[4, 256] y) {
        rows = Gather(table, ids)  x = Cast<to=2>(rows)  y = MatMulInteger(x, table) }"""
    source = proto(text, {"table": normal(256, 256, std=40).astype(np.int8)})
    result = onnxfit.convert(source, data={"ids": np.arange(4)}).model
    assert result.ByteSize() < 1.3 * source.ByteSize()
    assert not can_saturate(result)


@pytest.mark.parametrize("target", ["generic", "cpu", "cuda"])
def test_the_verdict_does_not_depend_on_this_processor(target):
    """Without VNNI the source itself saturates here, and must not be what results are held to."""
    text = "(uint8[8, 8] x) => (int32[8, 8] y) { y = MatMulInteger(x, w) }"
    weights, x = np.full((8, 8), 127, np.int8), np.arange(192, 256, dtype=np.uint8).reshape(8, 8)
    result = onnxfit.convert(proto(text, {"w": weights}), target=target, data={"x": x})
    assert result.outputs[0].error == 0
    if target != "cuda":
        np.testing.assert_array_equal(run(result.model, {"x": x})[0], x.astype(int) @ weights)


def test_no_branch_has_weights_to_fold(tmp_path):
    """ONNX Runtime 1.24 and 1.25 then refuse the model, on the processors that take that branch."""
    for _, source, _ in itertools.islice(hazards(tmp_path), 4):
        nodes = onnxfit.convert(source, target="cpu", verify=False).model.graph.node
        branches = [each.g for node in nodes if node.op_type == "If" for each in node.attribute]
        assert {(len(branch.node), len(branch.initializer)) for branch in branches} == {(1, 0)}
