import pytest

from onnxfit.commands.probe import probe
from onnxfit.errors import MissingRuntimeError, UsageError
from onnxfit.options import Options
from onnxfit.targets import load_profile, render_profile
from tests.runtimes import installed
from tests.targets.test_document import takes

BLANK = 'format = 1\nname = "blank"\naccepts_unlisted = false\n'


def probed(tmp_path, settings, operators, **options):
    """Probe from a profile that knows no operator, and read the result back from its file."""
    path = tmp_path / "profile.toml"
    path.write_text(BLANK + settings)
    path.write_text(render_profile(probe(str(path), Options(**options), only=operators)))
    return load_profile(path)


def test_an_execution_provider_is_probed_by_its_name():
    profile = probe("CPUExecutionProvider", Options(), only=["Where", "Mod", "Clip"])

    assert profile.provider == "CPUExecutionProvider"
    assert "probed with onnxruntime" in profile.description
    for op_type in ("Where", "Mod", "Clip"):
        for kind in ("float", "double", "bfloat16", "int16", "int64", "bool"):
            for opset in (11, 13, 21):
                question = (op_type, opset)
                assert takes(profile, *question, T=kind) == takes(
                    load_profile("cpu"), *question, T=kind
                )


def test_webgpu_has_only_what_does_not_fall_back(tmp_path):
    installed.require("webgpu")

    profile = probed(tmp_path, 'runner = "webgpu"\nfalls_back = true', ["Add", "Det"])

    assert [takes(profile, "Add", T=kind) for kind in ("float16", "double")] == [True, False]
    assert not takes(profile, "Det", T="float")


def test_openvino_takes_types_that_only_change_together(tmp_path):
    installed.require("openvino")

    profile = probed(tmp_path, 'runner = "openvino"\nmin_opset = 15', ["BatchNormalization"])

    assert takes(profile, "BatchNormalization", 15, T="float16", T1="float16", T2="float16")


def test_myriad_compares_only_floats(tmp_path):
    settings = 'runner = "myriad"\nmax_opset = 13\ncompares_bool_outputs = true'
    python = installed.myriad_python()

    profile = probed(tmp_path, settings, ["Greater", "Not", "Abs"], target_python=python)

    assert [takes(profile, "Greater", T=kind) for kind in ("float16", "int32")] == [True, False]
    assert takes(profile, "Not", T="bool")
    assert not takes(profile, "Abs", T="float")


def test_what_cannot_be_probed_says_why():
    with pytest.raises(UsageError, match="generic has no runtime"):
        probe("generic", Options())
    with pytest.raises(MissingRuntimeError, match="AbsentExecutionProvider"):
        probe("AbsentExecutionProvider", Options())


def test_qnn_keeps_its_conditions_and_takes_bytes_in_groups(tmp_path):
    text = 'format = 2\nname = "x"\nextends = "qnn"\nmin_opset = 23\n[operators]\nTranspose = false'
    (path := tmp_path / "mine.toml").write_text(text)
    options = Options(target_python=installed.python("qnn"))

    profile = probe(str(path), options, only=["Transpose", "DequantizeLinear"])

    assert [takes(profile, "Transpose", 23, T=kind) for kind in ("int8", "double")] == [True, False]
    assert profile.operators["", "DequantizeLinear"][0].constant
