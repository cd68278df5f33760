"""Programs with no half type feed plain floats to converted models."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxfit
from tests.runtimes import installed
from tests.support import normal, proto, relative_error, run

X = normal(2, 16)
WEIGHTS = {"w1": normal(16, 64), "w2": normal(64, 3)}
BODY = "{ h = MatMul(x, w1)  r = Relu(h)  y = MatMul(r, w2) }"
SOURCE = proto(f"(float[2, 16] x) => (float[2, 3] y) {BODY}", WEIGHTS)
HALF_PORTS = proto(
    f"(float16[2, 16] x) => (float16[2, 3] y) {BODY}",
    {name: weight.astype(np.float16) for name, weight in WEIGHTS.items()},
)
FEED = ["2,16", *map(str, X.ravel())]
QUIET_DOTNET = {
    "DOTNET_NOLOGO": "1",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "true",
}


def copy_example(name, folder):
    ignore = shutil.ignore_patterns("bin", "obj", "node_modules")
    return shutil.copytree(installed.CHECKOUT / "examples" / name, folder / name, ignore=ignore)


def csharp_command(folder):
    dotnet, project = installed.dotnet(), copy_example("csharp", folder)
    subprocess.run(
        [dotnet, "build", "--disable-build-servers", "--output", folder / "built", project],
        env={**os.environ, **QUIET_DOTNET, "DOTNET_CLI_HOME": str(folder)},
        check=True,
    )
    capi = Path(onnxruntime.__file__).with_name("capi")
    library = next(iter([*capi.glob("libonnxruntime.*"), *capi.glob("onnxruntime.dll")]))
    return lambda model: [dotnet, folder / "built/Example.dll", library, model, "x", "y", *FEED]


def node_command(folder, runtime):
    node, project = installed.node(), copy_example("node", folder)
    (project / "node_modules").symlink_to(installed.node_modules(), target_is_directory=True)
    return lambda model: [node, project / "run.js", runtime, model, *FEED]


@pytest.fixture(scope="module", params=["csharp", "node", "web"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    is_csharp = request.param == "csharp"
    command = csharp_command(folder) if is_csharp else node_command(folder, request.param)
    return lambda model: subprocess.run(command(model), capture_output=True, text=True)


def assert_right_answer(finished):
    assert finished.returncode == 0, finished.stderr
    answer = np.array(finished.stdout.split(), np.float32).reshape(2, 3)
    assert relative_error(answer, run(SOURCE, {"x": X})[0]) < 2e-3


def test_a_model_converted_to_float16_takes_plain_floats(program, tmp_path):
    onnxfit.convert(SOURCE, tmp_path / "fp16.onnx", precision="fp16")

    weights = onnx.load(tmp_path / "fp16.onnx").graph.initializer
    assert {weight.data_type for weight in weights if weight.dims} == {onnx.TensorProto.FLOAT16}
    assert_right_answer(program(tmp_path / "fp16.onnx"))


def test_float16_ports_refuse_plain_floats(program, tmp_path):
    onnx.save(HALF_PORTS, tmp_path / "half.onnx")

    finished = program(tmp_path / "half.onnx")

    assert finished.returncode != 0
    assert "Unexpected input data type" in finished.stderr


def test_float32_ports_cure_that(program, tmp_path):
    onnxfit.convert(HALF_PORTS, tmp_path / "wrapped.onnx", io="float32")

    assert_right_answer(program(tmp_path / "wrapped.onnx"))
