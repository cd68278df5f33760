from xml.etree import ElementTree

import numpy as np
import pytest

from onnxfit.errors import RunnerError
from onnxfit.options import Limits
from onnxfit.runtimes.child import Child
from tests.runtimes import installed
from tests.support import normal

RUNNER = "myriad"
SPLIT = """
    (float16[2, 4] x, float[1] unused) => (float16[2, 1] "b:0", float16[2, 3] "a,c", float16 s) {
        "a,c", "b:0" = Split<axis = 1>(x, sizes)
        s = ReduceSum<keepdims = 0>(x)
    }"""
SIZES = {"sizes": np.array([3, 1])}


def test_compiles_the_model_and_its_ir_with_the_same_shapes(device, saved, tmp_path):
    path = saved(SPLIT, SIZES)

    device.write_ir(path, tmp_path / "model.xml")

    assert ElementTree.parse(tmp_path / "model.xml").getroot().get("version") == "10"
    for written in (path, tmp_path / "model.xml"):
        assert device.load(written).output_shapes == {"b:0": (2, 1), "a,c": (2, 3), "s": ()}
    assert device.versions() == {"openvino": "2021.4.2"}


def test_without_a_stick_nothing_runs(device, saved):
    loaded = device.load(saved("(float16[4] x) => (float16[4] y) { y = Relu(x) }"))

    assert not loaded.runs
    assert "No MYRIAD device" in loaded.notes[0]
    with pytest.raises(RunnerError, match="no device"):
        loaded.run({"x": np.ones(4, np.float16)})


def test_an_earlier_blob_is_no_evidence_for_a_refused_model(device, saved):
    device.load(saved("(float16[4] x) => (float16[4] y) { y = Relu(x) }"))
    greater = saved("(int32[4] a, int32[4] b) => (bool[4] y) { y = Greater(a, b) }")

    with pytest.raises(
        RunnerError, match=r"has type S32, but one of \[FP16\] is expected"
    ) as caught:
        device.load(greater)
    assert ".cpp" not in str(caught.value)


def test_shapes_are_the_compilers_and_not_the_declared_ones(device, saved):
    """It reads opset 18 as 13, so it misses the axes and reduces over everything."""
    text = "(float16[1, 4, 6] x) => (float16[1, 4, 1] y) { y = ReduceMean(x, axes) }"

    loaded = device.load(saved(text, {"axes": np.array([2])}, opset=18))

    assert loaded.output_shapes == {"y": (1, 1, 1)}


def test_a_batch_of_images_is_compiled_whole_and_the_note_says_how(device, saved):
    text = "(float16[2, 3, 2, 2] x) => (float16[6, 4] y) { r = Relu(x)  y = Reshape(r, shape) }"

    loaded = device.load(saved(text, {"shape": np.array([6, 4])}))

    assert loaded.output_shapes == {"y": (6, 4)}
    assert "MYRIAD_DETECT_NETWORK_BATCH=NO" in loaded.notes[-1]


def test_a_shape_that_depends_on_the_data_is_left_out(device, saved):
    loaded = device.load(saved("(float16[2, 4] x) => (int64[2, n] y) { y = NonZero(x) }"))

    assert loaded.output_shapes == {}


def test_a_run_gives_outputs_by_their_onnx_names_types_and_shapes(saved):
    """The same release's CPU plugin takes the calls that a stick would."""
    x, path = np.arange(8, dtype=np.float16).reshape(2, 4), str(saved(SPLIT, SIZES))
    with Child("myriad_runner", "OpenVINO", Limits(), python=installed.myriad_python()) as child:
        facts = child.call("compile_model", "compiling", key=0, path=path, plugin="CPU")
        outputs = child.call("run", "running", key=0, feed={"x": x, "unused": normal(1)})

    assert facts["runs"]
    for name, expected in {"b:0": x[:, 3:], "a,c": x[:, :3], "s": x.sum()}.items():
        np.testing.assert_array_equal(outputs[name], expected, strict=True)
