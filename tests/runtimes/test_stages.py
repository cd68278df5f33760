import numpy as np
import pytest

import onnxfit
from onnxfit.options import Limits
from onnxfit.runtimes.ort import SUMMARY, OnnxRuntime
from tests.precision import traps
from tests.support import normal, parse, run


@pytest.fixture
def short_stages(monkeypatch):
    monkeypatch.setattr("onnxfit.runtimes.stages._LONGEST_WHOLE", 2)
    monkeypatch.setattr("onnxfit.runtimes.stages.STAGE_NODES", 2)
    monkeypatch.setattr("onnxfit.verify.instrument._BUNDLE", 2)


def test_stages_give_what_the_whole_gives(short_stages, tmp_path):
    text = """(float[4] x, bool flag) => (float[4] early, float[4] y) {
        early = Add(x, w)
        parts = SplitToSequence(early)
        a = Relu(x)
        b = Neg(a)
        c = ConcatFromSequence<axis=0>(parts)
        y = If(flag) <
            then_branch = t() => (float[4] p) { p = Sum(a, c, w) },
            else_branch = e() => (float[4] q) { q = Mul(b, x) }
        >
    }"""
    model, feed = parse(text, {"w": normal(4, seed=1)}), {"x": normal(4), "flag": np.array(True)}
    with OnnxRuntime(Limits(), tmp_path) as runtime, runtime.load(model) as session:
        assert len(session._stages) == 3
        np.testing.assert_array_equal(list(session.run(feed).values()), run(model, feed))


@pytest.mark.parametrize("name", ["residual_overflow", "loop_carried", "non_max_suppression"])
def test_a_conversion_in_stages_writes_the_same_file(name, tmp_path, request):
    source, feed = traps.save(name, tmp_path)
    whole = onnxfit.convert(source, precision="fp16", data=feed).path.read_bytes()
    request.getfixturevalue("short_stages")
    assert onnxfit.convert(source, precision="fp16", data=feed).path.read_bytes() == whole


@pytest.mark.parametrize("is_staged", [False, True])
def test_summaries_and_carried_state_stay_in_the_child(is_staged, tmp_path, request):
    if is_staged:
        request.getfixturevalue("short_stages")
    text = """(float[3] x, float[3] past) => (float[3] y, float[3] present) {
        present = Add(x, past) a = Neg(present) b = Abs(a) y = Mul(b, x)
    }"""
    x, state = np.float32([1, -2, 3]), {"present": "past"}
    with (
        OnnxRuntime(Limits(), tmp_path) as runtime,
        runtime.load(parse(text), summarised=["a", "y"]) as session,
    ):
        session.run({"x": x, "past": x}, state)
        outputs = session.run({"x": x}, state)
    assert outputs.keys() == {"y", SUMMARY}
    np.testing.assert_array_equal(outputs[SUMMARY], [[-9, 6, 126, 3], [-12, 27, 882, 3]])


def test_bfloat16_passes_from_one_stage_to_the_next(short_stages, tmp_path):
    text = "(float[4] x) => (float[4] y) { a = Neg(x) b = Cast<to=16>(a) y = Cast<to=1>(b) }"
    with OnnxRuntime(Limits(), tmp_path) as runtime, runtime.load(parse(text)) as session:
        got = session.run({"x": np.float32([1, 2, 3, 1.001])})["y"]
    np.testing.assert_array_equal(got, [-1, -2, -3, -1])
