from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import InputError, UsageError
from onnxfit.targets import BUILT_IN, Profile, load_profile, render_profile
from onnxfit.targets.document import parse_profile
from onnxfit.targets.profile import MAIN, NEWEST_OPSET, Kernel
from tests.support import parse

STORED = Path(__file__).with_name("data") / "format-1.toml"
HEAD = 'format = 2\nname = "mine"\n'


def takes(profile, op_type, opset=13, domain="", **types):
    return profile.accepts(domain, op_type, opset, {k: f"tensor({v})" for k, v in types.items()})


def test_a_stored_profile_of_format_1_keeps_its_meaning():
    profile = load_profile(STORED)

    assert replace(profile, operators={}) == Profile(
        "edge",
        "A small accelerator",
        runner="onnxruntime",
        provider="EdgeExecutionProvider",
        min_opset=11,
        max_opset=17,
        static_shapes=True,
        narrow_sums=True,
        rounds_float32=True,
        prefers_float32=True,
        falls_back=True,
        expands_functions=True,
        custom_operators=True,
        workarounds=("negative-indices", "bool-outputs"),
    )
    assert takes(profile, "Reshape", T="string")
    assert not takes(profile, "Relu", T="float16")
    assert [takes(profile, "Add", 14, T=t) for t in ("float16", "int8", "float", "uint8")] == [
        *(True, True, False, False)
    ]
    assert takes(profile, "Cast", T1="float", T2="int32")
    assert not takes(profile, "Cast", T1="int32", T2="float16")
    assert [takes(profile, "Clip", opset, T="float16") for opset in (11, 12)] == [False, True]
    assert takes(profile, "FastGelu", 1, "com.microsoft", T="float16")
    assert not takes(profile, "FastGelu", 1, "com.microsoft", T="float")


def test_a_profile_without_operators_takes_what_the_schemas_do():
    profile = parse_profile(HEAD, "mine")

    assert takes(profile, "Conv", 22, T="bfloat16")
    assert not takes(profile, "Conv", 21, T="bfloat16")


def test_a_profile_may_list_only_what_is_missing():
    profile = parse_profile(HEAD + "accepts_unlisted = true\n[operators]\nErf = false", "mine")

    assert takes(profile, "Tanh", T="float")
    assert not takes(profile, "Erf", T="float")


def test_a_profile_may_extend_a_built_in_one(tmp_path):
    text = 'extends = "qnn"\nprovider_options = { soc_model = "57" }\n[operators]\nTanh = false'
    (tmp_path / "phone.toml").write_text(HEAD + text)

    profile = load_profile(tmp_path / "phone.toml")

    assert profile.provider_options == {**load_profile("qnn").provider_options, "soc_model": "57"}
    assert [takes(profile, name, T="float") for name in ("Tanh", "Relu")] == [False, True]
    assert (profile.name, profile.max_rank) == ("mine", 5)


@pytest.mark.parametrize(
    ("entry", "fits"),
    [
        ("{ max_rank = 3 }", True),
        ("{ max_rank = 2 }", False),
        ("{ min_rank = 4 }", False),
        ('{ values = { mode = ["edge", "reflect"], pads = { min = -1, max = 2 } } }', True),
        ('{ values = { mode = ["constant"] } }', False),
        ("{ values = { pads = { min = 0 } } }", False),
        ("{ values = { constant_value = [0] } }", False),
        ('{ constant = ["pads", "axes"] }', True),
        ('{ constant = ["constant_value"] }', False),
        ('{ same_type = ["T", "Tind"] }', False),
    ],
)
def test_an_entry_may_limit_ranks_values_and_computed_inputs(entry, fits):
    text = '(float[4,4,4] x, float v) => (float[4,4,5] y) { y = Pad<mode="edge">(x, p, v, a) }'
    model = parse(text, {"p": [-1, 2], "a": [2]})
    profile = parse_profile(f"{HEAD}[operators]\nPad = {entry}", "mine")

    assert (
        profile.takes(model, model.graph[0], {"T": "tensor(float)", "Tind": "tensor(int64)"})
        == fits
    )


def test_a_profile_from_beside_a_newer_onnx_still_opens():
    profile = parse_profile(HEAD + "max_opset = 999\n[operators]\nFutureOperator = true", "mine")

    assert profile.max_opset == NEWEST_OPSET


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "x"', "format: missing"),
        ("format = 3\nnew_key = 1", "format: 3 is newer .* upgrade onnxfit"),
        ("format = 1", "name: missing"),
        (HEAD + "static_shape = true", "static_shape: unknown key .* did you mean static_shapes"),
        (HEAD + 'narrow_sums = "yes"', "narrow_sums: expected true or false, not 'yes'"),
        (HEAD + "max_opset = true", "max_opset: expected a whole number"),
        (HEAD + "min_opset = 14\nmax_opset = 13", "min_opset: is above max_opset"),
        (HEAD + "max_opset = 6", "max_opset: .* below 7"),
        (HEAD + 'runner = "tpu"', "runner: unknown runner 'tpu'"),
        (HEAD + 'runner = "onnxruntime"', "provider: missing"),
        (HEAD + 'passes = ["ort-gpu"]', "passes: unknown name .* did you mean ort-cpu"),
        (HEAD + "workarounds = [1]", "workarounds: expected text"),
        (HEAD + "provider_options = { a = 1 }", "provider_options.a: expected text"),
        (HEAD + 'plugin = "antigravity"', "plugin: expected a package"),
        (HEAD + 'extends = "tpu"', "extends: unknown target 'tpu'"),
        (HEAD + "max_rank = -1", "max_rank: expected 1 or more"),
        (HEAD + '[operators]\nConv = { constant = ["w"] }', "Conv.constant: unknown name 'w'"),
        (HEAD + '[operators]\nPow = { same_type = "T" }', "Pow.same_type: expected a list"),
        (
            HEAD + "[operators]\nPad = { values = { mod = [1] } }",
            "Pad.values: .* did you mean mode",
        ),
        (HEAD + "[operators]\nPad = { values = { pads = 0 } }", "Pad.values.pads: expected a list"),
        (HEAD + "operators = 3", "operators: expected a table"),
        (HEAD + '[operators]\nAdd = "flaot16"', "operators.Add: .* did you mean float16"),
        (HEAD + "[operators]\nAdd = 16", "operators.Add: expected true, false"),
        (HEAD + '[operators]\nAdd = ["float32", "half"]', "operators.Add: unknown type 'half'"),
        (HEAD + "[operators]\nMatmul = true", "operators.Matmul: .* did you mean MatMul"),
        (HEAD + '[operators]\nAdd = { T9 = "int8" }', "operators.Add.T9: unknown key"),
        (HEAD + "[operators]\nAdd = { since = 14, until = 13 }", "operators.Add.since: is above"),
        (HEAD + "[operators]\nstatic_shapes = true", r"operators.static_shapes: .* above \["),
        (HEAD + '[domains."ai.onnx"]\nAdd = true', r"go under \[operators\]"),
        (HEAD + "[domains.com.microsoft]\nGelu = true", "domains.* in quotes"),
        (HEAD + "[operators", "not a profile in TOML: .*"),
    ],
)
def test_a_mistake_is_reported_by_its_key(text, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        parse_profile(text, "mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])  # PowerShell's > writes the second.
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "mon profil é.TOML"
    path.write_text(STORED.read_text("utf-8"), encoding, newline="\r\n")

    assert load_profile(path) == load_profile(STORED)


def test_what_is_not_a_profile_is_named(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08\xff\xfe")

    with pytest.raises(InputError, match="saved as UTF-8"):
        load_profile(tmp_path / "model.onnx")
    with pytest.raises(InputError, match="cannot read the profile"):
        load_profile(tmp_path / "absent.toml")
    with pytest.raises(UsageError, match="unknown target 'gpu'; name one of generic, cpu"):
        load_profile("gpu")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_profile_can_be_shown_and_passed_back(name):
    shown = render_profile(load_profile(name))

    assert render_profile(parse_profile(shown, name)) == shown


TYPES = st.frozensets(st.sampled_from(["float16", "int8", "int16", "int32", "int64", "bool"]))
KERNELS = st.builds(
    Kernel,
    st.dictionaries(st.sampled_from([MAIN, "T2"]), TYPES),
    st.integers(1, 13),
    st.none() | st.integers(13, 30),
    st.integers(0, 4),
    st.none() | st.integers(4, 8),
    st.sampled_from([(), ("T1", "T2")]),
    st.sampled_from([(), ("input",)]),
    st.sampled_from([{}, {"to": [1, 2.5, "a"], "saturate": {"min": 0}}]),
)


@given(st.text(min_size=1), st.text(), st.lists(KERNELS, max_size=3))
def test_any_profile_reads_back_as_it_was_written(name, description, kernels):
    operators = {("", "Cast"): kernels, ("my.domain", name): kernels}
    profile = Profile(name, description + "\x7f", operators=operators)

    assert parse_profile(render_profile(profile), "mine") == profile
    assert render_profile(profile).isascii()


def test_a_dequantised_constant_is_a_constant():
    text = """(float[1, 2] x) => (float[1, 2] y) {
        bias = DequantizeLinear(stored, step)  h = Gemm(x, w, bias)  y = Gemm(x, w, h) }"""
    weights = {"stored": np.int32([1, 2]), "step": np.float32(0.5), "w": np.eye(2, dtype="f")}
    model = parse(text, weights)
    profile = parse_profile(HEAD + '[operators]\nGemm = { constant = ["C"] }', "mine")

    assert [profile.takes(model, node, {}) for node in model.graph[1:]] == [True, False]
