"""TFLite models through the whole pipeline."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfit
from tests.importers.tflite.flatbuffer import (
    XNNPACK,
    Net,
    assert_close,
    integers,
    run_steps,
    schema,
)
from tests.importers.tflite.reference.test_reference import (
    counter,
    quantized_network,
    saturated_network,
)
from tests.support import normal, op_counts


@pytest.fixture
def convert(tmp_path):
    def call(net, **options):
        output = tmp_path / "net.onnx"
        result = onnxfit.convert(net.save(tmp_path / "net.tflite"), output, **options)
        return result, ir.from_proto(onnx.load(output))

    return call


def upsampler(dynamic=(), quantized=False, convolves=True):
    net = Net()
    sample = integers(1, 7, 9, 4, dtype=np.uint8) if quantized else normal(1, 7, 9, 4)
    y = net.input(sample, (0.02, 120) if quantized else None, dynamic)

    def convolved(x):
        weights, bias = normal(4, 3, 3, 4, std=0.2), normal(4)
        if quantized:
            weights = net.const(integers(4, 3, 3, 4, dtype=np.uint8), (0.002, 128))
            bias = net.const([1, 2, 3, 4], (4e-5, 0))
        options = schema.Conv2DOptionsT(0, 1, 1)
        return net.op("CONV_2D", [x, weights, bias], options) if convolves else x

    options = schema.ResizeBilinearOptionsT(halfPixelCenters=True)
    net.returns(convolved(net.op("RESIZE_BILINEAR", [convolved(y), [10, 13]], options)))
    return net


def test_an_all_but_blank_mask_is_held_to_the_span_of_its_sigmoid(convert):
    net, logits = Net(), normal(100_000, std=0.1) - 9
    logits[0] = -4
    net.returns(net.op("LOGISTIC", [net.input(logits, name="x")]))
    assert convert(net, data={"x": logits})[0].ok


@pytest.mark.parametrize(("layout", "transposes"), [("source", 2), ("nchw", 0)])
def test_transposes_are_left_only_at_the_ends(convert, layout, transposes):
    result, model = convert(upsampler(), layout=layout)
    assert result.evidence == "ran"
    assert op_counts(model)["Transpose"] == transposes


@pytest.mark.parametrize("dynamic", [(0,), (0, 1, 2)])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("convolves", [False, True])
def test_a_dynamic_resize_survives_onnx_runtimes_optimiser(convert, dynamic, quantized, convolves):
    net = upsampler(dynamic, quantized, convolves)
    _, model = convert(net, verify=False)
    assert op_counts(model)["Resize"] == 1
    ((actual,),) = run_steps(model, [net.feed], optimise=True)
    assert_close(actual, net.litert(kernels=XNNPACK)[0][0], off_by=3)


def test_float_inputs_and_outputs_on_a_quantized_model(convert):
    net = quantized_network()
    _, model = convert(net, io="float32")
    ((actual,),) = run_steps(model, [[(net.feed[0] + np.float32(3)) * np.float32(0.02)]])
    assert_close(actual, (net.litert()[0][0] - np.float32(3)) * np.float32(0.02), tolerance=0.02)


def test_state_becomes_inputs_and_outputs(convert):
    result, model = convert(counter())
    assert result.evidence == "ran"
    steps = run_steps(model, [[np.ones(3, np.float32)]] * 3)
    assert [step[0][0] for step in steps] == [1, 2, 3]


def test_a_constant_output_does_not_weaken_the_evidence(convert):
    assert convert(saturated_network())[0].evidence == "ran"


def test_an_output_that_was_not_compared_does(convert):
    net = Net()
    noise = net.op("RANDOM_UNIFORM", [[3]], schema.RandomOptionsT(1, 2), np.float32)
    net.returns(net.op("ADD", [net.input(normal(3)), noise]))
    assert convert(net)[0].evidence == "partial"


def test_another_opset_and_precision(convert):
    result, model = convert(upsampler(), opset=13, precision="fp16")
    assert (result.evidence, model.opset_imports[""]) == ("simulated", 13)
