"""TensorRT, QNN, OpenCV and an old ONNX Runtime, each on models that it refuses as they are."""

import sys
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.runtimes.devices import Refusal
from tests.passes.ort_cpu.networks import Network
from tests.runtimes import installed
from tests.support import as_proto, normal, op_counts, relative_error, run

TARGETS = ["tensorrt", "qnn", "opencv", "opencv@4", "cpu@1.16"]


def converted(source, target, feed, limit, **options):
    """Convert for a target, and then load and run the file there."""
    python = installed.python(target)
    result = onnxfit.convert(source, target=target, target_python=python, data=feed, **options)
    with installed.device(target) as device, device.load(result.path, feed) as loaded:
        assert result.evidence == ("ran" if loaded.runs else "compiled")
        assert not loaded.fallback_nodes
        got = list(loaded.run(feed).values()) if loaded.runs else run(result.path, feed)
    for actual, wanted in zip(got, run(source, feed), strict=True):
        assert actual.dtype == wanted.dtype
        assert relative_error(actual, wanted) <= limit
    return result


def refusal(target, path):
    with installed.device(target) as device, pytest.raises(Refusal) as caught:
        device.load(path)
    return str(caught.value)


@pytest.mark.parametrize("target", TARGETS)
def test_a_block_of_a_transformer_in_float16(target, saved):
    text = """(float[1, 8, 32] x) => (float[1, 8, 32] y) {
        n = LayerNormalization(x, gain)  h = MatMul(n, w)  g = Gelu(h)
        t = Transpose<perm=[0, 2, 1]>(g)  s = MatMul(n, t)  p = Softmax(s)  y = MatMul(p, x) }"""
    source = saved(text, {"gain": normal(32), "w": normal(32, 32, std=0.05)}, opset=21)

    converted(source, target, {"x": normal(1, 8, 32)}, 1e-2, precision="fp16")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("target", TARGETS)
def test_a_quantised_network(target, dtype, tmp_path):
    net = Network(8, dtype=dtype)
    turned = net.node("Transpose<perm=[0, 1, 3, 2]>", net.conv("x", 96, (3, 3)))
    limited = net.node("Clip", turned, net.const(dtype(np.iinfo(dtype).min + 90)))
    net.channels[limited] = 96
    onnx.save(as_proto(net.model(net.conv(limited, 96))), source := tmp_path / "model.onnx")

    result = converted(source, target, net.feed(), 0.03, shape={"n": 2})

    assert result.result_bytes < 1.7 * result.source_bytes


def test_tensorrt_keeps_symmetric_int8(saved):
    text = """(float[4, 32] x) => (float[4, 32] y) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(stored, step, zero)  y = MatMul(d, w) }"""
    stored = normal(32, 32, std=40).astype(np.int8)
    source = saved(text, {"step": np.float32(0.02), "zero": np.int8(0), "stored": stored})

    result = converted(source, "tensorrt", {"x": normal(4, 32)}, 1e-6)

    assert op_counts(result.path) == op_counts(source)


def test_tensorrt_gets_one_type_in_a_grid_sample_and_says_what_is_wrong_otherwise(saved):
    text = (
        "({0}[1, 2, 4, 4] x, float[1, 3, 3, 2] g) => ({0}[1, 2, 3, 3] y) {{ y = GridSample(x, g) }}"
    )
    feed = {"x": normal(1, 2, 4, 4), "g": normal(1, 3, 3, 2, std=0.5)}

    assert "driver" not in refusal("tensorrt", saved(text.format("float16"), opset=16))
    converted(saved(text.format("float"), opset=16), "tensorrt", feed, 1e-2, precision="fp16")


def test_qnn_gets_at_most_five_axes_and_says_that_it_was_emulated(saved):
    text = """(float[1, 12, 12, 4] x) => (float[9, 16, 4] y) {
        six = Reshape(x, windows)  s = Sigmoid(six)
        t = Transpose<perm=[0, 1, 3, 2, 4, 5]>(s)  y = Reshape(t, rows) }"""
    source = saved(text, {"windows": [1, 3, 4, 3, 4, 4], "rows": [9, 16, 4]})

    assert "CPU EP" in refusal("qnn", source)
    result = converted(source, "qnn", {"x": normal(1, 12, 12, 4)}, 1e-2)
    assert any("emulator" in note for note in result.notes)


def test_opencv_4_pads_a_signal(saved):
    text = '(float[1, 2, 9] x) => (float[1, 2, 14] y) { y = Pad<mode="reflect">(x, pads) }'
    source = saved(text, {"pads": [0, 0, 2, 0, 0, 3]})

    assert refusal("opencv@4", source)
    converted(source, "opencv@4", {"x": normal(1, 2, 9)}, 0)


def test_another_release_is_not_the_target_s_runtime(saved):
    source = saved("(float[2] x) => (float[2] y) { y = Neg(x) }")

    with pytest.raises(onnxfit.MissingRuntimeError, match=r"at 4\.\d+.* opencv is for 5"):
        onnxfit.convert(source, target="opencv", target_python=installed.python("opencv@4"))
    with pytest.raises(onnxfit.MissingRuntimeError, match=r"is for 1\.16"):
        onnxfit.convert(source, target="cpu@1.16", target_python=sys.executable)
    result = onnxfit.convert(source, target="cpu@1.16")
    assert (result.evidence, result.path.stem[-9:]) == ("simulated", "_cpu@1.16")


def test_a_plain_result_for_the_cpu_loads_on_the_oldest_release(tmp_path):
    net = Network(3, (64, 64), np.int8)
    labels = net.node("ArgMax<axis=1>", net.conv(net.conv("x", 16, (3, 3)), 21))
    model = as_proto(net.model(labels))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 5))
    feed = net.feed()

    result = onnxfit.convert(model, tmp_path / "out.onnx", target="cpu", data=feed)

    assert "ArgMax" not in op_counts(result.path)
    assert onnx.load(result.path).ir_version == 8
    with installed.device("cpu@1.16") as device:
        np.testing.assert_array_equal(
            device.load(result.path).run(feed)[labels], run(model, feed)[0]
        )


def test_the_installation_decides_the_opset_the_ir_version_and_the_kernels(saved):
    source = saved("(uint8[2] x) => (uint8[2] y) { y = Add(x, x) }", opset=21)
    python = installed.python("cpu@1.16")

    found = onnxfit.check(source, target="cpu", target_python=python)
    result = onnxfit.convert(source, target="cpu", target_python=python)

    causes = " ".join(problem.cause for problem in found.problems)
    assert all(words in causes for words in ("opset 21", "IR version 10", "lacks Add on uint8"))
    assert result.path.name.endswith("_cpu.onnx")
    assert (result.evidence, result.opset, result.versions["onnxruntime"]) == ("ran", 19, "1.16.0")


def test_qnn_takes_activations_of_16_bits(saved):
    text = """(float[4, 32] x) => (float[32, 4] y) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(stored, step)  h = MatMul(d, w)  r = QuantizeLinear(h, step, zero)
        t = Transpose(r)  y = DequantizeLinear(t, step, zero) }"""
    stored = normal(32, 32, std=30).astype(np.int8)
    source = saved(text, {"step": np.float32(2e-3), "zero": np.uint16(30000), "stored": stored}, 21)

    converted(source, "qnn", {"x": normal(4, 32)}, 1e-2)


def test_qnn_gets_the_gates_of_a_clipped_sum_right(saved):
    text = """(float[1, 512] x) => (float[1, 128] y) {
        g = Add(x, x)  r = Clip(g, low, high)  a, b, c, d = Split<axis=1, num_outputs=4>(r)
        s = Sigmoid(a)  t = Tanh(b)  u = Mul(s, t)  v = Add(c, d)  y = Add(u, v) }"""
    source = saved(text, {"low": np.float32(-8), "high": np.float32(8)}, opset=20)

    converted(source, "qnn", {"x": normal(1, 512)}, 2e-3)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Mul(x, x)  c = Mul(s, x)  m = Mul(c, k)  n = Add(x, m)  o = Mul(n, k)  t = Tanh(o)"
        " u = Add(t, k)  v = Mul(u, k)  y = Mul(x, v)",
        "v = ReduceSum<keepdims=0>(x, one)  m = Mul(v, k)  y = Mul(x, m)",
        "c = Cast<to=1>(square)  w = Mul(c, scales)  h = MatMul(x, out)  m = MatMul(h, w)"
        " y = MatMul(m, back)",
        "y = Slice(x, last, before, one, last)",
        "c = Cast<to=1>(stored)  g = Gather(c, zero)  w = Transpose(g)"
        " h = MatMul(x, w)  y = MatMul(h, g)",
    ],
    ids=["cubes", "vectors", "scales", "backwards", "moved-weights"],
)
def test_what_opencv_4_gets_wrong_is_avoided(nodes, saved):
    weights = {"k": np.float32(0.7), "one": [1], "last": [-1], "before": [-99], "zero": np.int64(0)}
    weights["stored"] = normal(1, 2048, 8, std=30).astype(np.int8)
    weights |= {"square": normal(128, 128, std=30).astype(np.int8), "scales": normal(128)}
    weights |= {"out": normal(8, 128), "back": normal(128, 8)}
    source = saved(f"(float[8, 8] x) => (float[8, 8] y) {{ {nodes} }}", weights, opset=17)
    feed = {"x": normal(8, 8)}

    with suppress(Refusal), installed.device("opencv@4") as device:
        as_it_is = device.load(source, feed).run(feed)["y"]
        assert as_it_is.shape != (8, 8) or relative_error(as_it_is, run(source, feed)[0]) > 0.1
    converted(source, "opencv@4", feed, 1e-5)


def test_a_runtime_s_mistake_does_not_hide_in_the_noise_of_lowered_quantisers(saved, tmp_path):
    text = """(float[1, 32] x) => (float[32] y) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        v = ReduceSum<keepdims=0>(d, axes)  m = Mul(v, k)  y = Add(v, m) }"""
    weights = {"step": np.float32(1), "zero": np.uint8(0), "axes": [0], "k": np.float32(0.05)}
    source, python = saved(text, weights, opset=17), installed.python("opencv@4")
    careless = tmp_path / "careless.toml"
    careless.write_text('format = 2\nname = "careless"\nextends = "opencv@4"\nworkarounds = []')
    feed = {"x": np.abs(normal(1, 32, std=3))}

    with pytest.raises(onnxfit.VerificationError, match="OpenCV, without the rounding"):
        onnxfit.convert(source, target=careless, target_python=python, data=feed)


@pytest.mark.parametrize("target", ["qnn", "opencv", "opencv@4", "cpu@1.16"])
def test_weights_in_blocks_of_4_bits_beside_float_activations(target, saved):
    text = """(float[4, 128] x) => (float[4, 64] y) {
        w = DequantizeLinear<axis=0, block_size=32>(stored, scales)  y = MatMul(x, w) }"""
    stored = np.clip(normal(128, 64, std=3), -8, 7).astype(ml_dtypes.int4)
    source = saved(text, {"stored": stored, "scales": np.abs(normal(4, 64))}, opset=21)

    converted(source, target, {"x": normal(4, 128)}, 2e-2)
