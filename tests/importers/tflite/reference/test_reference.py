"""LiteRT as the reference, and faults that it has to catch."""

import dataclasses
import os
import sys
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.errors import RunnerError, VerificationError
from onnxfit.importers.source import Workspace
from onnxfit.importers.tflite import import_tflite, registry, windows
from onnxfit.importers.tflite.context import Context
from onnxfit.importers.tflite.reference import layers
from onnxfit.options import Limits, Options
from onnxfit.runtimes.litert import LiteRt, Unrunnable
from onnxfit.runtimes.ort import OnnxRuntime
from tests.importers.tflite.flatbuffer import Net, integers, run_steps, schema
from tests.importers.tflite.test_part import two_branches, two_signatures
from tests.support import normal, run


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with OnnxRuntime(Limits(), tmp_path_factory.mktemp("runtime")) as started:
        yield started


@pytest.fixture
def reference(runtime, tmp_path):
    def start(net, **options):
        workspace = Workspace(Options.from_keywords(options), tmp_path, cleanup, runtime)
        return import_tflite(net.save(tmp_path / "net.tflite"), workspace).reference

    with ExitStack() as cleanup:
        yield start


def quantized_network():
    net = Net()
    y = net.input(integers(1, 16, 16, 8), quant=(0.02, -3), name="x")
    for depth in range(4):
        weights = net.const(integers(8, 3, 3, 8, low=-127, seed=depth), ([0.002] * 8, 0, 0))
        bias = net.const(integers(8, seed=depth).astype(np.int32), ([4e-5] * 8, 0))
        output = net.tensor(np.int8, quant=(0.02, depth), name=f"layer{depth}")
        stride = 2 if depth == 1 else 1
        y = net.op("CONV_2D", [y, weights, bias], schema.Conv2DOptionsT(0, stride, stride), output)
    net.returns(y)
    return net


def saturated_network():
    net = Net()
    y = net.op("ADD", [net.op("TANH", [net.input(normal(9), name="x")]), np.float32(50)])
    net.returns(net.op("LOGISTIC", [y], None, net.tensor(name="y")))
    return net


def counter():
    """Return a model that adds up its inputs in a resource variable."""
    net = Net()
    start = net.subgraph()

    def handle(graph):
        return graph.op("VAR_HANDLE", [], schema.VarHandleOptionsT("", "sum"), "RESOURCE")

    start.op("ASSIGN_VARIABLE", [handle(start), np.zeros(3, np.float32)], outputs=[])
    net.op("CALL_ONCE", [], schema.CallOnceOptionsT(start.returns()), [])
    total = handle(net)
    before = net.op("READ_VARIABLE", [total], None, net.tensor(shape=[3]))
    y = net.op("ADD", [before, net.input(normal(3), name="x")], None, net.tensor(name="y"))
    net.op("ASSIGN_VARIABLE", [total, y], outputs=[])
    net.returns(y)
    return net


def test_a_right_quantized_import_is_proven(reference):
    source = reference(quantized_network())
    assert all(source.check_layers([{"x": integers(1, 16, 16, 8, seed=n)}]) for n in range(3))
    assert list(source.versions()) == ["ai-edge-litert"]


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_a_zero_point_off_by_one_is_caught(reference, monkeypatch, group_bytes):
    right = Context.quantize

    def wrong(b, value, tensor):
        if tensor.name == "layer2":
            shifted = dataclasses.replace(tensor.quantization, zero_point=np.array(3))
            tensor = dataclasses.replace(tensor, quantization=shifted)
        return right(b, value, tensor)

    monkeypatch.setattr(Context, "quantize", wrong)
    monkeypatch.setattr(layers, "_GROUP_BYTES", group_bytes)
    with pytest.raises(VerificationError, match=r"CONV_2D.*layer2 is off.* 1 of 4 operators"):
        reference(quantized_network()).check_layers([{"x": integers(1, 16, 16, 8)}])


def test_padding_on_the_wrong_side_is_caught(reference, monkeypatch):
    def wrong(*arguments):
        x, attributes = windows.padded(*arguments)
        return x, attributes | {"pads": attributes["pads"][::-1]}

    monkeypatch.setattr("onnxfit.importers.tflite.ops.convolution.padded", wrong)
    with pytest.raises(VerificationError, match=r"layer1 is off.* 1 of 4 operators"):
        reference(quantized_network()).check_layers([{"x": integers(1, 16, 16, 8)}])


def test_an_output_that_never_moves_is_proven_by_the_values_before_it(tmp_path):
    assert onnxfit.convert(saturated_network().save(tmp_path / "net.tflite")).evidence == "ran"


def test_a_fault_before_an_output_that_never_moves_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.BUILTINS, "TANH", registry.BUILTINS["SIN"])
    with pytest.raises(VerificationError, match="imported TANH differs"):
        onnxfit.convert(saturated_network().save(tmp_path / "net.tflite"))


def test_a_result_is_held_tightly_to_a_quantized_import(tmp_path):
    source = quantized_network().save(tmp_path / "net.tflite")
    model = onnx.load(onnxfit.convert(source).path)
    assert onnxfit.check(model, source).ok
    bias = next(t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT32)
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 100, bias.name))
    direct, tight = onnxfit.check(model, source).outputs
    assert (direct.error < 0.05, tight.ok) == (True, False)


def test_litert_may_round_the_coordinates_of_a_16_bit_resize(reference):
    net = Net()
    x = net.input(integers(1, 12, 12, 2, dtype=np.int16), quant=(1e-4, 0), name="x")
    net.returns(net.op("RESIZE_BILINEAR", [x, [31, 17]], schema.ResizeBilinearOptionsT()))
    assert reference(net).check_layers([{"x": net.feed[0]}])


def test_state_lasts_for_one_sample(reference):
    source, ones = reference(counter()), {"x": np.ones(3, np.float32)}
    for _ in range(2):
        assert [step["y"][0] for step in source.run([ones] * 3).steps] == [1, 2, 3]


def test_the_reference_is_cut_like_the_import(reference):
    source = reference(two_branches(), inputs=["inner", "b"], outputs="total")
    (step,) = source.run([{"inner": normal(2, 3), "b": normal(3)}]).steps
    np.testing.assert_allclose(step["total"], normal(2, 3) + normal(3))


def test_another_signature(reference):
    (step,) = reference(two_signatures(), signature="second").run([{"x": normal(4)}]).steps
    np.testing.assert_array_equal(step["y"], -normal(4))


def test_dynamic_sizes_follow_the_sample(reference):
    net = Net()
    net.returns(
        net.op("NEG", [net.input(normal(1), dynamic=[0], name="x")], None, net.tensor(name="y"))
    )
    source = reference(net)
    assert [source.run([{"x": normal(n)}]).steps[0]["y"].size for n in (3, 0, 5)] == [3, 0, 5]


def dropout():
    net = Net()
    x, rate = net.input(normal(4, 8), name="x"), net.input(np.float32(0.5), name="rate")
    noise = net.op("RANDOM_UNIFORM", [[4, 8]], schema.RandomOptionsT(1, 2), np.float32)
    kept = net.op(
        "CAST", [net.op("GREATER_EQUAL", [noise, rate], None, np.bool_)], None, np.float32
    )
    net.returns(net.op("MUL", [net.op("TANH", [x]), kept], None, net.tensor(name="y")))
    return net


@pytest.mark.parametrize("rate", [0.0, 0.5, None])
def test_an_output_behind_a_dropout_is_compared(tmp_path, rate):
    source = dropout().save(tmp_path / "net.tflite")
    data = None if rate is None else {"x": normal(4, 8), "rate": np.float32(rate)}
    result = onnxfit.convert(source, data=data)
    assert result.evidence == "ran"
    model = onnx.load(result.path)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sin"
    assert not onnxfit.check(model, source, data=data).ok


def test_an_output_that_is_always_drawn_is_held_to_the_import(tmp_path):
    net = Net()
    noise = net.op("RANDOM_UNIFORM", [[3]], schema.RandomOptionsT(1, 2), np.float32)
    net.returns(net.op("ADD", [net.op("TANH", [net.input(normal(3), name="x")]), noise]))
    result = onnxfit.convert(source := net.save(tmp_path / "net.tflite"))
    assert result.evidence == "partial"
    model = onnx.load(result.path)
    next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
    assert not onnxfit.check(model, source).ok


def test_a_product_that_litert_gets_wrong_is_imported_by_its_meaning(reference):
    net, weights, scales = Net(), integers(4, 6), np.linspace(0.01, 0.02, 6)
    x = net.input(integers(2, 4), (0.01, 0), name="x")
    operands = [x, net.const(weights, (scales, 0, 1))]
    y = net.tensor(np.int8, (2, 6), (0.1, 0))
    net.returns(net.op("BATCH_MATMUL", operands, schema.BatchMatMulOptionsT(), y))
    assert not net.litert()[0][0].any(), "LiteRT is repaired, so compare with it again"
    ((actual,),) = run_steps(net.translate().model, [net.feed])
    np.testing.assert_allclose(actual, net.feed[0] * 0.01 @ (weights * scales) / 0.1, atol=0.501)
    source = reference(net)
    assert source.run([{"x": net.feed[0]}]).steps == [{}]
    assert "LiteRT gives all zeros" in source.notes[0]


def test_a_source_that_no_kernel_set_runs(reference):
    net = Net()
    net.returns(net.op("NEG", [net.input(normal(3), name="x")], version=99))
    with pytest.raises(VerificationError, match=r"none of LiteRT's kernel sets.*--no-verify"):
        reference(net).run([{"x": normal(3)}])
    assert reference(net, verify=False) is None


def beyond_litert():
    net = Net()
    before = net.op("TANH", [net.input(normal(3), name="x")], None, net.tensor(name="before"))
    negated = net.op("NEG", [before], version=99)
    net.returns(before, net.op("EXP", [negated], None, net.tensor(name="after")))
    return net


def test_the_parts_that_litert_runs_are_verified(tmp_path):
    result = onnxfit.convert(beyond_litert().save(tmp_path / "net.tflite"))
    assert result.evidence == "partial"
    assert "cannot run NEG, so 1 of 3 operators had no reference" in result.notes[0]


def test_a_fault_behind_what_litert_cannot_run_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.BUILTINS, "EXP", registry.BUILTINS["SIN"])
    with pytest.raises(VerificationError, match="imported EXP differs"):
        onnxfit.convert(beyond_litert().save(tmp_path / "net.tflite"))


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("scale", [1e-35, 1e-9])
def test_a_scale_at_which_litert_overflows_does_not_condemn_the_import(tmp_path, scale, is_read):
    net = Net()
    x = net.input(integers(4, 32), (0.05, 0), name="x")
    dead = net.op("MUL", [x, x], schema.MulOptionsT(), net.tensor(np.int8, (4, 32), (scale, -128)))
    total = net.op("ADD", [x, dead], schema.AddOptionsT())
    net.returns(net.op("ADD", [x, total if is_read else x], schema.AddOptionsT()))
    result = onnxfit.convert(net.save(tmp_path / "net.tflite"), data={"x": net.feed[0]})
    assert result.evidence == ("partial" if is_read else "ran")
    np.testing.assert_array_equal(
        run(result.path, {"x": net.feed[0]})[0], (net.feed[0] * 2.0).clip(-128, 127)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems want names in Unicode")
def test_a_path_that_is_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"mod\xe8les")).mkdir()
    net = Net()
    net.returns(net.op("ADD", [net.input(normal(4096), name="x"), normal(4096, seed=1)]))
    assert onnxfit.convert(net.save(folder / os.fsdecode(b"r\xe9seau.tflite"))).evidence == "ran"


def test_a_crash_on_one_sample_leaves_the_reference_whole(reference, monkeypatch):
    def crash(*_, **__):
        raise Unrunnable("it crashed")

    source, steps = reference(quantized_network()), [{"x": integers(1, 16, 16, 8)}]
    source.run(steps)
    with monkeypatch.context() as patch, pytest.raises(RunnerError, match="crashed"):
        patch.setattr(LiteRt, "runs", crash)
        source.run(steps)
    assert source.run(steps).steps[0] and not source.notes
