import sys
import tempfile
from contextlib import ExitStack

import onnxruntime
import psutil
import pytest

from onnxfit.errors import LimitError, MissingRuntimeError, RunnerError
from onnxfit.options import Options
from onnxfit.runtimes.devices import open_device
from onnxfit.targets import Profile, load_profile
from tests.runtimes import installed
from tests.support import normal

NEGATE = "(float[2] x) => (float[2] y) { y = Neg(x) }"


def why_missing(target, **options):
    profile = load_profile(target) if isinstance(target, str) else target
    before = psutil.Process().children()
    with ExitStack() as cleanup:
        with pytest.raises(MissingRuntimeError) as caught:
            open_device(profile, Options(**options), cleanup)
        assert psutil.Process().children() == before
    return str(caught.value)


def test_a_profile_with_no_runner():
    assert "mine has no runtime" in why_missing(Profile("mine"))


def test_an_unknown_provider_lists_the_installed_ones():
    message = why_missing(Profile("mine", runner="onnxruntime", provider="NoSuchExecutionProvider"))

    assert "NoSuchExecutionProvider" in message
    assert all(name in message for name in onnxruntime.get_available_providers())


def test_an_interpreter_that_does_not_exist(tmp_path):
    assert "--target-python" in why_missing("openvino", target_python=tmp_path / "python")


def test_myriad_without_an_interpreter():
    assert "--target-python at a Python 3.9 with openvino==2021.4.2" in why_missing("myriad")


def test_myriad_with_a_current_openvino():
    installed.require("openvino")

    assert "not 2021.4" in why_missing("myriad", target_python=sys.executable)


def test_openvino_with_the_old_release():
    assert "older than 2024" in why_missing("openvino", target_python=installed.myriad_python())


def test_webgpu_without_its_extra():
    assert "install onnxruntime-ep-webgpu" in why_missing(
        "webgpu", target_python=installed.myriad_python()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's drivers can be hidden")
def test_webgpu_without_an_adapter(monkeypatch, tmp_path):
    installed.require("webgpu")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))

    assert "no adapter" in why_missing("webgpu")


@pytest.mark.parametrize("runner", ["cpu", "webgpu", "openvino"])
def test_a_device_outlives_a_crash(runner, saved):
    before, x = set(psutil.Process().children()), normal(2)
    with installed.device(runner) as device:
        earlier = device.load(saved(NEGATE))
        (child,) = set(psutil.Process().children()) - before
        child.kill()

        with pytest.raises(RunnerError, match="crashed"):
            earlier.run({"x": x})
        assert (device.load(saved(NEGATE)).run({"x": x})["y"] == -x).all()
        assert (earlier.run({"x": x})["y"] == -x).all()


def test_a_compiler_out_of_time_leaves_no_files(saved, tmp_path, monkeypatch):
    layers = " ".join(f"x{i + 1} = Conv<pads = [1, 1, 1, 1]>(x{i}, w)" for i in range(200))
    shape = "float[1, 16, 1024, 1024]"
    slow = saved(f"({shape} x0) => ({shape} x200) {{ {layers} }}", {"w": normal(16, 16, 3, 3)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    with (
        installed.device("myriad", timeout=3) as device,
        pytest.raises(LimitError, match="out of time while compiling the model"),
    ):
        device.load(slow)

    assert list(tmp_path.iterdir()) == [slow]
