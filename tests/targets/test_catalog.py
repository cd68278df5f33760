import subprocess
import sys

import onnxruntime as ort
import pytest

from onnxfit.errors import UsageError
from onnxfit.passes.legalize import misfits
from onnxfit.passes.legalize.workarounds import WORKAROUNDS
from onnxfit.passes.prepare import _TARGET_PASSES
from onnxfit.runtimes.devices import RUNNERS
from onnxfit.targets import BUILT_IN, installed, kernel_list, list_profiles, load_profile
from onnxfit.targets import profile as names
from onnxfit.targets.installed import InstalledKernels, kernels_from_records
from onnxfit.targets.profile import MAIN, Kernel
from tests.runtimes import installed as runtimes
from tests.support import parse, proto
from tests.targets.test_document import takes


def test_the_built_in_profiles_are_listed_under_their_names():
    assert tuple(profile.name for profile in list_profiles()) == BUILT_IN


def test_all_that_a_profile_may_name_exists():
    assert tuple(map(tuple, (RUNNERS, _TARGET_PASSES, WORKAROUNDS))) == (
        names.RUNNERS,
        names.PASSES,
        names.WORKAROUNDS,
    )


def test_loading_a_profile_loads_no_runtime():
    script = (
        "import sys; from onnxfit.targets import *; list_profiles();"
        "assert load_profile('myriad').accepts('', 'Add', 13, {'T': 'tensor(float)'});"
        "assert 'onnxruntime' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", ["float", "double", "bfloat16", "int32", "int64", "uint8"])
@pytest.mark.parametrize("op_type", ["Abs", "Erf", "Relu", "Sqrt", "HardSwish", "Mish", "Softplus"])
def test_cpu_says_what_the_installed_runtime_loads(op_type, kind):
    text = f"({kind}[2] x) => ({kind}[2] y) {{ y = {op_type}(x) }}"
    options = ort.SessionOptions()
    options.log_severity_level = 4
    errors = ort.capi.onnxruntime_pybind11_state
    try:
        ort.InferenceSession(proto(text).SerializeToString(), options, ["CPUExecutionProvider"])
    except errors.NotImplemented, errors.InvalidGraph, errors.Fail:
        loads = False
    else:
        loads = True

    assert (misfits(parse(text), load_profile("cpu")) == []) == loads


def test_cuda_knows_where_bfloat16_and_new_opsets_have_no_kernel():
    cuda = load_profile("cuda")

    assert takes(cuda, "MatMul", T="bfloat16")
    assert not takes(cuda, "Clip", T="bfloat16")
    assert [takes(cuda, "MaxPool", opset, T="float16") for opset in (21, 22)] == [True, False]
    assert takes(cuda, "SkipLayerNormalization", 1, "com.microsoft", T="float16")


def test_an_open_ended_kernel_serves_only_the_version_that_it_starts_at():
    record = {"versions": [13, 2**31 - 1], "types": {"T": ["tensor(float)"]}}

    assert kernels_from_records("", "Relu", [record]) == [Kernel({MAIN: {"float32"}}, 13, 13)]


def test_a_child_process_lists_the_same_kernels():
    provider = "CPUExecutionProvider"

    listed = installed.ask_child(provider, sys.executable)["kernels"]

    assert len(listed) == len(kernel_list.list_kernels(provider)) > 500


def test_the_stored_kernels_serve_where_the_provider_is_absent():
    stored = {("", "Add"): [Kernel()]}

    assert dict(InstalledKernels("AbsentExecutionProvider", stored)) == stored


def test_every_release_since_1_16_has_a_profile():
    newest = int(load_profile("cpu@1.32").release.partition(".")[2])
    profiles = [load_profile(f"cpu@1.{minor}") for minor in range(16, newest + 1)]

    assert [each.max_opset for each in profiles] == sorted(each.max_opset for each in profiles)
    assert [takes(each, "Add", 14, T="uint8") for each in profiles].index(True) == 21 - 16
    assert load_profile("CPU@1.16.3") is profiles[0]
    with pytest.raises(UsageError, match=r"the releases of cpu are: 1\.16, 1\.17"):
        load_profile("cpu@1.1")


def test_the_profile_of_another_installation_is_that_of_its_release():
    listed, stored = load_profile("cpu", runtimes.python("cpu@1.16")), load_profile("cpu@1.16")

    assert (listed.max_opset, listed.max_ir_version, listed.is_verifier) == (19, 9, False)
    assert listed.passes == stored.passes
    assert dict(listed.operators) == {
        k: v for k, v in stored.operators.items() if k in listed.operators
    }
