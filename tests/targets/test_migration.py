"""The files in data/ are as a release printed them. Never edit them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onnxfit
from onnxfit.errors import InputError
from onnxfit.targets import Profile, load_profile, render_profile
from onnxfit.targets.document import parse_profile
from tests.support import normal, op_counts, save

DATA = Path(__file__).with_name("data")
ORT = {
    "runner": "onnxruntime",
    "max_opset": 28,
    "expands_functions": True,
    "custom_operators": True,
}
RELEASED = {
    "generic": {"narrow_sums": True, "accepts_unlisted": True, "max_opset": 29},
    "cpu": ORT
    | {"provider": "CPUExecutionProvider", "is_verifier": True, "passes": ("ort-cpu",)}
    | {"prefers_float32": True, "widens_float16": True},
    "cuda": ORT
    | {"provider": "CUDAExecutionProvider", "provider_options": {"use_tf32": "0"}}
    | {"falls_back": True, "uses_tf32": True},
    "webgpu": ORT
    | {"provider": "WebGpuExecutionProvider", "plugin": "onnxruntime_ep_webgpu"}
    | {"runtime": "WebGPU", "narrow_sums": True, "falls_back": True}
    | {"workarounds": ("conv-channels",)},
    "openvino": {"runner": "openvino", "accepts_unlisted": True, "max_opset": 29},
    "myriad": {"runner": "myriad", "max_opset": 13, "static_shapes": True, "narrow_sums": True}
    | {"rounds_float32": True}
    | {"workarounds": ("negative-indices", "bool-outputs", "spelled-batch")},
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_profile_opens_whole(name):
    path = DATA / f"format-1-{name}.toml"

    profile = load_profile(path)

    assert replace(profile, description="", operators={}) == Profile(name, **RELEASED[name])
    before, after = path.read_text("utf-8"), render_profile(profile)
    assert after.partition("[operators]")[2] == before.partition("[operators]")[2]
    assert parse_profile(after, name) == profile


@pytest.mark.parametrize(
    ("name", "evidence", "left"),
    [
        ("cpu", "ran", {"Pad": 0, "PRelu": 0}),
        ("generic", "ran", {"Pad": 0, "PRelu": 1}),
        ("webgpu", "none", {"Pad": 2, "PRelu": 1}),
    ],
)
def test_a_released_profile_still_gets_its_passes(name, evidence, left, tmp_path):
    text = "(float[1,6,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, w)  y = PRelu(c, a) }"
    source = save(tmp_path, text, {"w": normal(4, 6, 1, 1), "a": np.abs(normal(4, 1, 1))})

    result = onnxfit.convert(
        source, target=DATA / f"format-1-{name}.toml", verify=evidence != "none"
    )

    assert result.evidence == evidence
    assert {op_type: op_counts(result.path)[op_type] for op_type in left} == left


def test_a_mistaken_flag_of_format_1_is_not_dropped():
    with pytest.raises(InputError, match="splits_batch"):
        parse_profile('format = 1\nname = "x"\nsplits_batch = "yes"', "mine")
