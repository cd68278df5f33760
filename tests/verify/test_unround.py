"""Quantised models: held tightly without their rounding, and loosely with it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization

import onnxfit
from onnxfit.graph.normalize import normalize
from onnxfit.verify.unround import unround
from tests.support import normal, proto, relative_error, run

NETWORK = """(float[N,4,8,8] x) => (float[N,16] y) {
    c = Conv<pads=[1,1,1,1]>(x, w1, b1)
    gate = Sigmoid(c)
    gated = Mul(c, gate)
    both = Add(gated, x)
    wider = Concat<axis=1>(both, c)
    small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(wider)
    flat = Flatten(small)
    h = MatMul(flat, w2)
    t = Tanh(h)
    y = Gemm(t, w3, b3)
}"""
WEIGHTS = {"w1": normal(4, 4, 3, 3, std=0.2), "w2": normal(128, 64, std=0.05)}
WEIGHTS |= {"w3": normal(64, 16, std=0.2), "b1": normal(4), "b3": normal(16)}
FEED = {"x": normal(8, 4, 8, 8)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": FEED["x"] * 1.05}, FEED])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(params=["dynamic", "QDQ", "QOperator"])
def quantized(request, tmp_path):
    """The network as ONNX Runtime's own tool quantises it."""
    source, path = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    onnx.save(proto(NETWORK, WEIGHTS), source)
    types = {"weight_type": quantization.QuantType.QUInt8}
    if request.param == "dynamic":
        quantization.quantize_dynamic(source, path, **types)
    else:
        form = quantization.QuantFormat[request.param]
        types["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, Calibration(), quant_format=form, **types)
    return onnx.load(path)


def test_without_its_rounding_a_model_is_smooth_and_near_itself(quantized):
    normalize(model := ir.from_proto(quantized))
    assert unround(model).is_present
    (smooth,), nudged = run(model, FEED), {"x": FEED["x"] + normal(8, 4, 8, 8, std=1e-4, seed=1)}
    assert 1e-3 < relative_error(run(quantized, FEED)[0], smooth) < 0.05
    assert relative_error(run(model, nudged)[0], smooth) < 2e-4


def test_the_reported_error_is_the_one_that_a_user_measures(quantized):
    result = onnxfit.convert(quantized, precision="fp16", data=FEED)
    (wanted,), (got,) = run(quantized, FEED), run(result.model, FEED, optimise=True)
    reported = next(record for record in result.outputs if record.run == "ONNX Runtime")
    assert reported.error <= relative_error(got, wanted) * 1.001
    assert reported.error >= relative_error(got, run(quantized, FEED, optimise=True)[0]) * 0.5
    assert result.narrow_share == 0


def test_a_fault_smaller_than_the_rounding_is_caught(quantized):
    wrong = onnx.ModelProto.FromString(quantized.SerializeToString())
    scale = next(
        t for t in wrong.graph.initializer if t.name.startswith("w2") and "scale" in t.name
    )
    changed = onnx.numpy_helper.to_array(scale) * np.float32(1.003)
    scale.CopyFrom(onnx.numpy_helper.from_array(changed, scale.name))
    assert onnxfit.check(quantized, quantized, data=FEED).ok
    direct, tight = onnxfit.check(wrong, quantized, data=FEED).outputs
    assert (direct.error < 0.02, tight.ok) == (True, False)


def test_rounding_much_coarser_than_the_sources_is_caught():
    def rounding_to(step):
        text = """(float[64,32] x) => (float[64,32] y) {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) y = MatMul(d, w)
        }"""
        return proto(text, {"step": np.float32(step), "zero": np.int8(0), "w": normal(32, 32)})

    assert onnxfit.check(rounding_to(0.051), rounding_to(0.05)).ok
    direct, tight = onnxfit.check(rounding_to(0.4), rounding_to(0.05)).outputs
    assert (direct.ok, tight.ok) == (False, True)


def test_a_quantized_weight_leaves_the_sharp_measures_on():
    def layer(scales):
        text = """(float[64,32] x) => (float[64,8] y) {
            w = DequantizeLinear<axis=1>(stored, scales) y = MatMul(x, w)
        }"""
        return proto(text, {"stored": normal(32, 8, std=30).astype(np.int8), "scales": scales})

    scales = np.float32([1] * 7 + [0.003])
    found = onnxfit.check(layer(scales * np.float32([1] * 7 + [2])), layer(scales), tolerance=0.01)
    assert [record.measure for record in found.outputs if not record.ok] == [
        "worst channel's error"
    ]


def test_pixels_that_are_rounded_to_bytes_are_numbers_and_not_labels():
    text = """(float[64,32] x) => (uint8[64,32] y) {
        h = MatMul(x, w) bright = Add(h, grey) inside = Clip(bright, black, white)
        whole = Round(inside) y = Cast<to=2>(whole)
    }"""
    levels = {"grey": np.float32(128), "black": np.float32(0), "white": np.float32(255)}
    source, wrong = (proto(text, levels | {"w": normal(32, 32, std=std)}) for std in (7, 8))
    result = onnxfit.convert(source, precision="fp16")
    assert result.narrow_share == 1
    assert not onnxfit.check(wrong, source).ok


def test_int8_and_uint8_are_alike_in_small_values_and_in_what_enters_a_decision():
    text = """(float[8, 16] x) => (float[8, 18] y, int64[8, 1] best) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(stored, tiny)  h = MatMul(d, w)  r = QuantizeLinear(h, coarse, lowest)
        wider = Pad(r, pads, lowest)  y = DequantizeLinear(wider, coarse, lowest)
        framed = Pad(q, pads)  best = ArgMax<axis=1>(framed)
    }"""
    weights = {"step": np.float32(0.02), "zero": np.int8(40), "lowest": np.int8(-128)}
    weights |= {"tiny": np.float32(1e-5), "coarse": np.float32(1), "pads": [0, 1, 0, 1]}
    source = proto(text, weights | {"stored": normal(16, 16, std=40).astype(np.int8)})
    result = onnxfit.convert(source, data={"x": normal(8, 16)})
    assert any("uint8" in note for note in result.notes)
    assert max(record.error for record in result.outputs) == 0


def test_an_output_may_round_the_other_way_and_not_be_a_step_off():
    def steps(shift):
        text = """(float[4] x) => (uint8[4] y) {
            a = Add(x, shift)  y = QuantizeLinear(a, step, zero) }"""
        return proto(text, {"shift": np.float32(shift), "step": np.float32(1), "zero": np.uint8(0)})

    data = {"x": np.float32([0.5, 0.5, 0.5, 200.5])}

    assert onnxfit.check(steps(1e-4), steps(0), data=data).ok
    assert not onnxfit.check(steps(1), steps(0), data=data).ok


def test_a_ranking_of_steps_may_change_its_layout():
    text = """(float[1,3,4,5] x) => (int64[1,4,5] y) {
        c = Conv(x, w) q = QuantizeLinear(c, scale, zero)
        t = Transpose<perm=[0,2,3,1]>(q) y = ArgMax<axis=3, keepdims=0>(t)
    }"""
    weights = {"w": normal(6, 3, 1, 1), "scale": np.float32(0.05), "zero": np.uint8(128)}
    result = onnxfit.convert(proto(text, weights))
    assert "Transpose" not in [node.op_type for node in result.model.graph.node]
    assert not any("left out" in note for note in result.notes)
