import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.targets import load_profile
from tests.precision import traps
from tests.support import assert_valid, dense_model, normal, op_counts, proto, relative_error, run


def io_types(model):
    return [port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)]


def sizes(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def test_a_model_in_memory_comes_back_in_memory_and_nothing_is_printed(tmp_path, capfd):
    model = onnx.load(dense_model(tmp_path))
    before = model.SerializeToString()
    result = onnxfit.convert(model, precision="fp16")
    assert (result.path, model.SerializeToString()) == (None, before)
    assert_valid(result.model)
    assert capfd.readouterr() == ("", "")


def test_misuse_raises_our_own_errors(tmp_path):
    with pytest.raises(onnxfit.UsageError, match="unknown option: precison"):
        onnxfit.convert(dense_model(tmp_path), precison="fp16")
    with pytest.raises(onnxfit.UsageError, match="not int"):
        onnxfit.convert(7)


@pytest.mark.parametrize(
    ("io", "types"), [("source", [1, 1]), ("narrow", [10, 10]), ({"y": "narrow"}, [1, 10])]
)
def test_io_chooses_the_ports_types(tmp_path, io, types):
    assert (
        io_types(onnxfit.convert(onnx.load(dense_model(tmp_path)), precision="fp16", io=io).model)
        == types
    )


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)]
)
def test_a_16_bit_model_is_widened_or_wrapped(tmp_path, precision, dtype):
    source, feed = onnx.load(dense_model(tmp_path)), {"x": normal(3, 64)}
    narrow = onnxfit.convert(source, precision=precision, io="narrow").model
    wide = onnxfit.convert(narrow, precision="fp32").model
    assert op_counts(wide) == op_counts(source)
    assert {tensor.data_type for tensor in wide.graph.initializer} == {1}
    assert relative_error(run(wide, feed)[0], run(source, feed)[0]) < float(
        ml_dtypes.finfo(dtype).eps
    )
    wrapped = onnxfit.convert(narrow, io="float32").model
    assert io_types(wrapped) == [1, 1]
    assert wrapped.graph.initializer == narrow.graph.initializer
    on_cpu = onnxfit.convert(narrow, io="float32", target="cpu").model
    assert relative_error(run(on_cpu, feed)[0], run(wide, feed)[0]) < 1e-3


@pytest.mark.parametrize("shape", [{"N": 5}, {"x": (5, 64)}])
def test_shape_fixes_an_input_or_a_dimension(tmp_path, shape):
    graph = onnxfit.convert(onnx.load(dense_model(tmp_path)), shape=shape).model.graph
    assert sizes(graph.input[0]) == sizes(graph.output[0]) == [5, 64]


def test_inputs_and_outputs_take_a_part(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    part = onnxfit.convert(model, inputs="h", outputs="a").model
    assert [port.name for port in (*part.graph.input, *part.graph.output)] == ["h", "a"]
    assert op_counts(part) == {"Tanh": 1}


def test_layout_moves_the_channels_of_image_ports_only():
    text = """(float[1,8,9,3] image, float[1,4,2,3] other) => (float[1,6,7,5] y, float[1,4,2,3] z) {
        first = Transpose<perm=[0,3,1,2]>(image)
        h = Conv(first, w)
        y = Transpose<perm=[0,2,3,1]>(h)
        z = Relu(other)
    }"""
    model, x = proto(text, {"w": normal(5, 3, 3, 3)}), normal(1, 8, 9, 3)
    result, other = onnxfit.convert(model, layout="nchw").model, normal(1, 4, 2, 3)
    assert "Transpose" not in op_counts(result)
    y, z = run(result, {"image": x.transpose(0, 3, 1, 2), "other": other})
    expected = run(model, {"image": x, "other": other})
    np.testing.assert_allclose(y.transpose(0, 2, 3, 1), expected[0], atol=1e-5)
    np.testing.assert_array_equal(z, expected[1])


def test_the_ir_version_is_the_lowest_that_serves(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    model.ir_version = onnx.IR_VERSION
    assert onnxfit.convert(model, opset=13).model.ir_version == 7


def test_it_works_from_threads(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: onnxfit.convert(model, precision="fp16").model, range(3)))
    assert results[0] == results[1] == results[2]


def test_a_script_with_no_main_guard_gives_the_same_bytes_whatever_the_hash_seed(tmp_path):
    source, _ = traps.save("if_captures", tmp_path)
    script = tmp_path / "script.py"
    script.write_text("import sys, onnxfit\nonnxfit.convert(*sys.argv[1:], precision='fp16')\n")
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run(
            [sys.executable, script, source, tmp_path / f"{seed}.onnx"], env=environment, check=True
        )
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not on PATH")
def test_a_conversion_opens_no_network_connection(tmp_path):
    # The product has to turn telemetry off by itself, so the tests' own settings are taken away.
    environment = {k: v for k, v in os.environ.items() if "TELEMETRY" not in k}
    log = tmp_path / "calls.txt"
    traced = ["strace", "-f", "-o", log, "-e", "trace=socket,connect,execve", sys.executable, "-m"]
    source, _ = traps.save("contrib_ops", tmp_path)
    arguments = ["onnxfit", "convert", source, "--precision", "fp16", "--target", "cpu"]
    subprocess.run([*traced, *arguments], env=environment, check=True, capture_output=True)
    calls = log.read_text()
    assert calls.count("execve(") >= 2  # The trace followed the runtime's own process.
    assert "AF_INET" not in calls


def test_postponing_sympy_leaves_onnx_irs_arithmetic_whole(tmp_path):
    script = """
import sys, onnxfit, onnxfit.startup
onnxfit.startup.owns_process = True
onnxfit.convert(sys.argv[1], precision="fp16")
assert "sympy" not in sys.modules
import onnx_ir
print((onnx_ir.SymbolicDim("max(n, 3)") * 2).evaluate({"n": 5}))
"""
    command = [sys.executable, "-c", script, dense_model(tmp_path)]
    assert subprocess.check_output(command, text=True).strip() == "10"


def test_a_resize_to_a_constant_size_takes_the_opset_that_makes_it_one_node():
    text = """(float[N,3,H,W] x) => (float[N,3,20,30] y) {
        shape = Shape(x)
        leading = Slice(shape, zero, two)
        sizes = Concat<axis=0>(leading, size)
        y = Resize<mode="linear">(x, "", "", sizes)
    }"""
    model = proto(text, {"zero": [0], "two": [2], "size": [20, 30]}, opset=13)
    result = onnxfit.convert(model)
    assert (result.opset, op_counts(result.model)) == (18, {"Resize": 1})
    assert onnxfit.convert(model, opset=13).opset == 13


def test_samples_and_shapes_may_be_in_the_sources_layout_or_the_results():
    text = """(float[N,6,8,3] x) => (float[N,2,6,8] y) {
        planes = Transpose<perm=[0,3,1,2]>(x)
        y = Conv(planes, w)
    }"""
    model, x = proto(text, {"w": normal(2, 3, 1, 1)}), normal(1, 6, 8, 3)
    results = [
        onnxfit.convert(
            model, layout="nchw", precision="fp16", data={"x": each}, shape={"x": each.shape}
        )
        for each in (x, x.transpose(0, 3, 1, 2))
    ]
    assert results[0].outputs == results[1].outputs
    assert results[0].model == results[1].model
    assert onnxfit.check(results[0].model, model, data={"x": x}).ok


def test_two_models_in_memory_keep_their_own_weights(tmp_path):
    source = onnx.load(dense_model(tmp_path))
    other = onnx.load(dense_model(tmp_path))
    other.graph.initializer[0].raw_data = normal(64, 64, std=1 / 8, seed=7).tobytes()
    assert onnxfit.check(source, against=source).ok
    assert not onnxfit.check(other, against=source).ok


def test_data_may_be_one_bare_array_or_any_iterable(tmp_path):
    model, x = onnx.load(dense_model(tmp_path)), normal(3, 64)
    results = [
        onnxfit.convert(model, precision="fp16", data=data) for data in ({"x": x}, x, iter([x]))
    ]
    assert results[0].outputs == results[1].outputs == results[2].outputs
    assert results[1].inputs.origin == "user"


@pytest.mark.parametrize(
    "keywords",
    [
        {"target": ["cpu", "cuda"]},
        {"target_python": 3.9},
        {"output": 5},
        {"output": "a\0.onnx"},
        {"report": True},
        {"data": 5},
        {"shape": "x=1,64"},
        {"shape": {"N": 2.5}},
        {"sample_shape": (1, 64)},
        {"state": ["y", "x"]},
        {"io": ["narrow"]},
        {"tolerance": {0: 0.1}},
        {"keep_fp32": [1]},
        {"outputs": 0},
        {"opset": "17"},
        {"precision": np.float16},
        {"image": (0, 1)},
        {"trust_code": "no"},
        {"progress": True},
    ],
    ids=repr,
)
def test_a_keyword_of_the_wrong_type_is_wrong_usage_and_is_named(tmp_path, keywords):
    with pytest.raises(onnxfit.UsageError, match=f"{next(iter(keywords))} takes"):
        onnxfit.convert(dense_model(tmp_path), **keywords)


def test_an_opset_that_onnx_runtime_cannot_verify_is_wrong_usage(tmp_path):
    model, past = onnx.load(dense_model(tmp_path)), load_profile("cpu").max_opset + 1
    with pytest.raises(onnxfit.UsageError, match=f"use --opset {past - 1}, or add --no-verify"):
        onnxfit.convert(model, opset=past)
    assert onnxfit.convert(model, opset=past - 1).opset == past - 1
    assert onnxfit.convert(model, opset=past, verify=False).opset == past
