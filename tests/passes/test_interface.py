"""Paired state shares one type."""

import numpy as np
import onnx
import pytest

import onnxfit
from tests.importers.tflite.reference.test_reference import counter
from tests.support import normal, proto, run

FLOAT, HALF = 1, 10


def streaming(fed, given):
    text = f"""(float[1,8] x, float[1,8] "{fed}") => (float[1,8] y, float[1,8] "{given}") {{
        y = MatMul(x, w)
        "{given}" = Add(y, "{fed}")
    }}"""
    return proto(text, {"w": normal(8, 8)})


def types(model):
    return {p.name: p.type.tensor_type.elem_type for p in (*model.graph.input, *model.graph.output)}


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("pair", "state"),
    [
        (("past_key_values.0.key", "present.0.key"), {}),
        (("past_key_self_0", "present_key_self_0"), {}),
        (("past_key_values.3.value", "present_key_values.3.value"), {}),
        (("h", "hn"), {"hn": "h"}),
    ],
)
def test_a_glob_on_one_side_narrows_both_so_that_it_can_be_fed_back(pair, state, side):
    options = {"io": {pair[side]: "narrow"}, "state": state}
    model = onnxfit.convert(streaming(*pair), precision="fp16", verify=False, **options).model
    assert types(model) == {"x": FLOAT, "y": FLOAT, **dict.fromkeys(pair, HALF)}
    feed = {"x": normal(1, 8), pair[0]: np.zeros((1, 8), np.float16)}
    y, kept = run(model, feed)
    np.testing.assert_allclose(run(model, feed | {pair[0]: kept})[1], 2 * y, 1e-2)


def test_the_last_glob_wins_for_the_whole_pair():
    source, io = streaming("past.0", "present.0"), {"*": "narrow", "past*": "float32"}
    model = onnxfit.convert(source, precision="fp16", io=io, state={"present*": "past*"}).model
    assert types(model) == {"x": HALF, "y": HALF, "past.0": FLOAT, "present.0": FLOAT}


def test_names_that_only_begin_alike_are_no_pair():
    source, io = streaming("pastation", "presentation"), {"past*": "narrow"}
    model = onnxfit.convert(source, precision="fp16", io=io, verify=False).model
    assert types(model)["presentation"] == FLOAT


def test_an_importers_state_is_a_pair(tmp_path):
    counter().save(path := tmp_path / "model.tflite")
    result = onnxfit.convert(path, precision="fp16", io={"*_in": "narrow"})
    found = types(onnx.load(result.path))
    assert {name.rpartition("_")[2] for name in found if found[name] == HALF} == {"in", "out"}
