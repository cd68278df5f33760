import os
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

from onnxfit.errors import RunnerError
from tests.runtimes import installed
from tests.support import normal, relative_error

RUNNER = "openvino"


def test_float32_is_computed_in_float32_and_the_note_gives_the_hint(device, saved):
    x, w = normal(8, 256), normal(256, 64)
    path = saved("(float[8, 256] x) => (float[8, 64] y) { y = MatMul(x, w) }", {"w": w})

    with device.load(path) as loaded:
        assert relative_error(loaded.run({"x": x})["y"], x @ w) < 1e-6
        assert "INFERENCE_PRECISION_HINT=f32" in loaded.notes[0]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("float16", np.float16),
        ("double", np.float64),
        ("int64", np.int64),
        ("uint8", np.uint8),
        ("bool", np.bool_),
    ],
)
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_ports_keep_their_types(device, saved, name, dtype, shape):
    dims = "[n]" if shape else ""
    path = saved(
        f"({name}{dims} x) => (float{dims} wide, {name}{dims} same)"
        " { wide = Cast<to = 1>(x)  same = Identity(x) }"
    )
    x = np.full(shape, 3).astype(dtype)

    with device.load(path) as loaded:
        outputs = loaded.run({"x": x})

    np.testing.assert_array_equal(outputs["wide"], x.astype(np.float32), strict=True)
    same = x.astype(np.float32) if name == "bfloat16" else x
    np.testing.assert_array_equal(outputs["same"], same, strict=True)


def test_float32_fed_to_a_bfloat16_port_is_refused_and_not_misread(device, saved):
    path = saved("(bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")

    with device.load(path) as loaded, pytest.raises(RunnerError, match="bf16"):
        loaded.run({"x": np.ones(2, np.float32)})


def test_outputs_have_exactly_their_onnx_names_in_the_model_and_its_ir(device, saved, tmp_path):
    path = saved(
        '(float[n, 4] x, float[1] unused) => (float[n, 2] "b:0", float[n, 2] "a,c", float[n, 4] y)'
        ' { "a,c", "b:0" = Split<axis = 1>(x)  r = Relu(x)  y = Identity(r) }'
    )
    device.write_ir(path, tmp_path / "model.xml")
    x = normal(3, 4)

    for written in (path, tmp_path / "model.xml"):
        with device.load(written) as loaded:
            outputs = loaded.run({"x": x, "unused": normal(1)})
        assert loaded.output_shapes == {"b:0": (None, 2), "a,c": (None, 2), "y": (None, 4)}
        np.testing.assert_equal(outputs, {"b:0": x[:, 2:], "a,c": x[:, :2], "y": x.clip(0)})


def test_ir_stores_each_weight_in_its_own_type(device, saved, tmp_path):
    path = saved(
        "(float[64] x, float16[32] h) => (float[64] y, float16[32] z)"
        " { y = Mul(x, wide)  z = Mul(h, narrow) }",
        {"wide": normal(64), "narrow": normal(32).astype(np.float16)},
    )

    device.write_ir(path, tmp_path / "model.xml")

    constants = ElementTree.parse(tmp_path / "model.xml").iterfind(".//layer[@type='Const']/data")
    assert {(c.get("shape"), c.get("element_type")) for c in constants} == {
        ("64", "f32"),
        ("32", "f16"),
    }
    assert (tmp_path / "model.bin").stat().st_size == 64 * 4 + 32 * 2


def test_a_refusal_names_the_operator(device, saved):
    with pytest.raises(RunnerError, match=r"(?s)compiling the model.*NoSuchOperator"):
        device.load(saved("(float[2] x) => (float[2] y) { y = NoSuchOperator(x) }"))


def test_telemetry_is_never_even_imported(saved, tmp_path, monkeypatch):
    """Old versions of the package ignore the variable that opts out, so it must stay unloaded."""
    home, packages = tmp_path / "home", tmp_path / "packages"
    home.mkdir()
    packages.mkdir()
    (packages / "openvino_telemetry.py").write_text(f"open({str(home / 'imported')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(home))
    path = saved("(float[2] x) => (float[2] y) { y = Relu(x) }")

    with installed.device(RUNNER) as device:
        device.write_ir(path, tmp_path / "model.xml")
        device.load(tmp_path / "model.xml").run({"x": normal(2)})

    assert list(home.iterdir()) == []
