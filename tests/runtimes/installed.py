"""Find each optional runtime, or skip the test with the reason. `.ci/runtimes.sh` installs them."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from onnxfit.errors import MissingRuntimeError
from onnxfit.options import Options
from onnxfit.runtimes.devices import open_device
from onnxfit.targets import load_profile

CHECKOUT = Path(__file__).parents[2]


PYTHONS = {
    "myriad": "ONNXFIT_MYRIAD_PYTHON",
    "qnn": "ONNXFIT_QNN_PYTHON",
    "tensorrt": "ONNXFIT_TENSORRT_PYTHON",
    "opencv": "ONNXFIT_OPENCV_PYTHON",
    "opencv@4": "ONNXFIT_OPENCV4_PYTHON",
    "cpu@1.16": "ONNXFIT_OLD_ORT_PYTHON",
}


def python(target):
    """Return the interpreter to pass as ``target_python``."""
    variable = PYTHONS[target]
    return os.environ.get(variable) or pytest.skip(f"{variable} names no Python for {target}")


def myriad_python():
    return python("myriad")


@contextmanager
def device(target, **options):
    """Open the real runtime of a built-in target."""
    if target in PYTHONS:
        options["target_python"] = python(target)
    with ExitStack() as cleanup:
        try:
            opened = open_device(load_profile(target), Options(**options), cleanup)
        except MissingRuntimeError as error:
            pytest.skip(str(error))
        yield opened


def require(target):
    """Skip unless that runtime works here."""
    with device(target):
        pass


def dotnet():
    root = os.environ.get("DOTNET_ROOT")
    return (root and shutil.which("dotnet", path=root)) or _program("dotnet")


def node():
    return _program("node")


def node_modules():
    folder = Path(os.environ.get("ONNXFIT_NODE_MODULES", CHECKOUT / "examples/node/node_modules"))
    if not folder.is_dir():
        pytest.skip("the Node packages are missing: npm install --ignore-scripts in examples/node")
    return folder


def chromium():
    return _program("chromium")


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")
