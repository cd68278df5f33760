"""Whole conversions for each real runtime. The test itself then loads what was written."""

import sys

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.errors import OnnxfitError, RunnerError, VerificationError
from onnxfit.runtimes.devices import Device
from tests.runtimes import installed
from tests.support import normal, relative_error, run

LAYERS = "(float[4, 32] x) => (float[4, 8] y) { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"
WEIGHTS = {"a": normal(32, 64), "b": normal(64, 8)}
FEED = {"x": normal(4, 32)}
GREATER = "(int32[4] a, int32[4] b) => (bool[4] y) { y = Greater(a, b) }"


def error_on(runner, converted, source, feed):
    with installed.device(runner) as device:
        return relative_error(device.load(converted).run(feed)["y"], run(source, feed)[0])


@pytest.mark.parametrize("target", ["webgpu", "openvino"])
def test_the_written_file_ran_on_its_target(target, saved, tmp_path):
    installed.require(target)
    source, output = saved(LAYERS, WEIGHTS), tmp_path / "out.onnx"

    result = onnxfit.convert(source, output, target=target, precision="fp16", data=FEED)

    assert result.evidence == "ran"
    assert 1e-5 < error_on(target, output, source, FEED) < 1e-2


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[1, 8192] x) => (float[1, 1] y) { y = ReduceMean<axes = [1]>(x) }", {}),
        (
            "(float[1, 8192] x) => (float[1, 1] y) { y = MatMul(x, w) }",
            {"w": np.full((8192, 1), 0.01, np.float32)},
        ),
    ],
    ids=["a sum that overflows", "a sum that stalls"],
)
def test_webgpu_gets_long_sums_right(text, weights, saved, tmp_path):
    installed.require("webgpu")
    source, output = saved(text, weights), tmp_path / "out.onnx"
    feed = {"x": 100 + normal(1, 8192)}

    result = onnxfit.convert(source, output, target="webgpu", precision="fp16", data=feed)

    assert result.evidence == "ran"
    assert error_on("webgpu", output, source, feed) < 1e-2


@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's drivers can be hidden")
def test_webgpu_with_no_adapter_simulates_and_says_so(saved, tmp_path, monkeypatch):
    installed.require("webgpu")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    source, options = saved(LAYERS, WEIGHTS), {"target": "webgpu", "precision": "fp16"}

    result = onnxfit.convert(source, tmp_path / "out.onnx", **options)

    assert result.evidence == "simulated"
    assert any("no adapter" in note for note in result.notes)
    with pytest.raises(VerificationError, match="--require"):
        onnxfit.convert(source, tmp_path / "strict.onnx", require="ran", **options)
    assert not (tmp_path / "strict.onnx").exists()


def test_openvino_writes_ir_and_gives_the_hint(saved, tmp_path):
    installed.require("openvino")
    source, folder = saved(LAYERS, WEIGHTS), tmp_path / "ir"
    folder.mkdir()

    result = onnxfit.convert(source, folder / "model.xml", target="openvino", precision="fp16")

    assert result.evidence == "ran"
    assert any("INFERENCE_PRECISION_HINT=f32" in note for note in result.notes)
    assert sorted(path.name for path in folder.iterdir()) == ["model.bin", "model.xml"]
    assert (folder / "model.bin").stat().st_size == 2 * sum(w.size for w in WEIGHTS.values())
    assert error_on("openvino", folder / "model.xml", source, FEED) < 1e-2


def test_openvino_takes_bfloat16_ports(saved, tmp_path):
    installed.require("openvino")
    options = {"target": "openvino", "precision": "bf16", "io": "narrow"}

    result = onnxfit.convert(saved(LAYERS, WEIGHTS), tmp_path / "out.onnx", **options)

    assert result.evidence == "ran"
    (port,) = onnx.load(tmp_path / "out.onnx").graph.input
    assert port.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def test_an_integer_comparison_compiles_for_myriad_only_after_conversion(saved, tmp_path):
    source, output = saved(GREATER), tmp_path / "out.onnx"
    feed = {"a": np.int32([2049, 2048, 2048, -7]), "b": np.int32([2048, 2049, 2048, -8])}

    result = onnxfit.convert(
        source, output, target="myriad", target_python=installed.myriad_python(), data=feed
    )

    assert result.evidence == "compiled"
    assert run(output, feed)[0].tolist() == [True, False, False, True]
    with installed.device("myriad") as device:
        assert device.load(output).output_shapes == {"y": (4,)}
        with pytest.raises(RunnerError, match="has type S32"):
            device.load(source)


def test_myriad_gets_ir_that_the_old_release_reads(saved, tmp_path):
    source = saved(
        "(float[n, 3, 8, 8] x) => (float[n, 4, 6, 1] y)"
        " { c = Conv(x, w)  h = HardSwish(c)  y = ReduceMean(h, axes) }",
        {"w": normal(4, 3, 3, 3), "axes": np.array([3])},
        opset=18,
    )
    options = {"target": "myriad", "target_python": installed.myriad_python(), "shape": {"n": 1}}

    result = onnxfit.convert(source, tmp_path / "model.xml", **options)

    assert result.evidence == "compiled"
    with installed.device("myriad") as device:
        assert device.load(tmp_path / "model.xml").output_shapes == {"y": (1, 4, 6, 1)}


def test_myriad_without_its_python_simulates_and_refuses_ir(saved, tmp_path):
    source = saved(LAYERS, WEIGHTS)

    with pytest.raises(OnnxfitError, match="--target-python"):
        onnxfit.convert(source, tmp_path / "model.xml", target="myriad")
    assert list(tmp_path.iterdir()) == [source]

    result = onnxfit.convert(source, tmp_path / "model.onnx", target="myriad")
    assert result.evidence == "simulated"
    assert any("--target-python" in note for note in result.notes)


def test_ran_is_claimed_only_for_what_the_provider_ran(saved):
    installed.require("webgpu")
    text = "(float[2, 2] x) => (float y) { y = Det(x) }"
    result = onnxfit.convert(source := saved(text), target="webgpu")
    assert (result.evidence, result.device_share) == ("simulated", 0)
    with pytest.raises(VerificationError, match="left the model's work to the CPU"):
        onnxfit.convert(source, target="webgpu", require="ran")
    half = saved("(float[2, 2] x) => (float y) { t = Tanh(x) y = Det(t) }")
    result = onnxfit.convert(half, target="webgpu")
    assert (result.evidence, result.device_share) == ("ran", 0.5)


def test_openvino_is_also_run_with_its_default_settings(saved):
    with installed.device("openvino") as device:
        differs = device.defaults_differ

    result = onnxfit.convert(saved(LAYERS, WEIGHTS), target="openvino", data=FEED)

    assert any("default settings the error" in n and "out of" in n for n in result.notes) == differs


@pytest.mark.parametrize(("options", "verdict"), [({}, "out of"), ({"tolerance": 0.01}, "within")])
def test_tf32_is_simulated(saved, options, verdict):
    result = onnxfit.convert(saved(LAYERS, WEIGHTS), target="cuda", data=FEED, **options)

    (note,) = (note for note in result.notes if note.startswith("With TF32"))
    rounded = {k: v.astype(np.float16).astype(np.float32) for k, v in (FEED | WEIGHTS).items()}
    hidden = (rounded["x"] @ rounded["a"]).clip(0).astype(np.float16).astype(np.float32)
    exact = (FEED["x"] @ WEIGHTS["a"]).clip(0) @ WEIGHTS["b"]
    assert f"{relative_error(hidden @ rounded['b'], exact):.1e}, which is {verdict}" in note


@pytest.mark.parametrize("target", ["webgpu", "cuda"])
def test_the_opset_is_one_that_keeps_the_nodes_on_the_device(target, saved):
    text = """(float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = ConvTranspose<strides=[2, 2]>(small, w) }"""
    source = saved(text, {"w": normal(4, 4, 2, 2)}, opset=22)
    if target == "webgpu":
        installed.require(target)

    result = onnxfit.convert(source, target=target)

    assert result.opset == 21
    assert result.device_share in (1, None)
    assert onnxfit.convert(source, target=target, opset=22, verify=False).opset == 22


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ScatterND(x, places, updates)",
        "p = Pad(x, crop)  y = Pad(p, fill)",
        "s = Sin(x)  c = Cos(x)  y = Add(s, c)",
    ],
)
def test_myriad_gets_what_it_has_no_layer_for(nodes, saved):
    weights = {"places": [[0, 2], [0, -4]], "updates": normal(2, 6, 6)}
    weights |= {"crop": [0, 0, -1, 1, 0, 0, 0, -2], "fill": [0, 0, 1, 0, 0, 0, 0, 1]}
    source = saved(f"(float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {{ {nodes} }}", weights)

    result = onnxfit.convert(source, target="myriad", target_python=installed.myriad_python())

    feed = {"x": normal(1, 4, 6, 6, std=5)}
    assert result.evidence == "compiled"
    assert relative_error(run(result.path, feed)[0], run(source, feed)[0]) < 5e-3
    assert any("approximated" in note for note in result.notes) == ("Sin" in nodes)


def test_a_large_file_is_steered_by_simulated_sums_and_confirmed_on_webgpu(
    saved, tmp_path, monkeypatch
):
    installed.require("webgpu")
    monkeypatch.setattr("onnxfit.verify.examine._DEAR_ON_A_DEVICE", 0)
    loaded, load = [], Device.load
    monkeypatch.setattr(Device, "load", lambda *a, **k: loaded.append(a) or load(*a, **k))
    text = "(float[8,4096] x) => (float[8,2048] y) { [long] h = MatMul(x, w) y = MatMul(h, v) }"
    source = saved(text, {"w": normal(4096, 16, std=0.02), "v": normal(16, 2048, seed=1)})
    output, feed = tmp_path / "out.onnx", {"x": normal(8, 4096)}

    result = onnxfit.convert(source, output, target="webgpu", precision="fp16", data=feed)

    assert (result.evidence, len(loaded)) == ("ran", 1)
    assert {node.name: node.rule for node in result.nodes}["long"] == "accuracy"
    assert error_on("webgpu", output, source, feed) < 5e-3
