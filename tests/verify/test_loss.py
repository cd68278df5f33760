"""Each allowance for quantised weights, with a fault that it must not let through."""

import numpy as np
import pytest

import onnxfit
from tests.support import normal, proto

DECODER = """(int64[batch,length] input_ids)
    => (float[batch,length,64] logits, float[batch,1,length,64] "present.0.key") {{
    words = Gather(table, input_ids)
    {head}
    keys = Mul(words, gain)
    "present.0.key" = Unsqueeze(keys, one)
    scores = MatMul(words, head)
    logits = Add(scores, offset)
}}"""
HEAD = np.rint(normal(64, 64, std=30)).clip(-127, 127).astype(np.int8)
SHARED = {"table": normal(64, 64, seed=1), "one": [1], "gain": np.float32(1)}


def problems(tolerance=None, **changes):
    weights = SHARED | {"offset": np.full(64, 50, np.float32)}
    source = proto(DECODER.format(head=""), weights | {"head": HEAD * np.float32(0.01)})
    weights |= {"steps": HEAD, "scale": np.float32(0.01)} | changes
    model = proto(DECODER.format(head="head = DequantizeLinear(steps, scale)"), weights)
    found = onnxfit.check(model, against=source, tolerance=tolerance).problems
    return " ".join(
        f"{problem.node}: {problem.cause}" for problem in found if "output" in problem.cause
    )


def test_logits_may_move_together_but_not_apart():
    assert not problems(offset=np.zeros(64, np.float32))
    assert "logits" in problems({"logits": 0.5}, offset=np.zeros(64, np.float32))
    assert "divergence" in problems(offset=50 + normal(64, std=1.5))


def test_a_cache_is_judged_by_what_follows_unless_it_is_broken_or_has_a_tolerance():
    assert not problems(gain=np.float32(1.5))
    assert "present.0.key" in problems(gain=np.float32(np.inf))
    assert "present.0.key" in problems({"present*": 0.1}, gain=np.float32(1.5))


@pytest.mark.parametrize(("noise", "is_right"), [(0.1, True), (1.5, False)])
def test_a_large_mean_does_not_hide_the_loss(noise, is_right):
    text = "(float[N,64] x) => (float[N,64] y) {{ {} h = MatMul(x, w)\n y = Add(h, offset) }}"
    offset, sample = np.full(64, 100, np.float32), {"x": normal(20, 64)}
    source = proto(text.format(""), {"w": HEAD * np.float32(0.01), "offset": offset})
    weights = {"steps": HEAD, "scale": np.float32(0.01), "offset": offset + normal(64, std=noise)}
    model = proto(text.format("w = DequantizeLinear(steps, scale)\n"), weights)
    assert onnxfit.check(model, against=source, data=sample).ok == is_right


def test_logits_that_break_only_on_an_edge_input_are_wrong():
    text = """(int64[batch,length] input_ids, int64[batch,length] attention_mask)
        => (float[batch,length,64] logits) {{
        {}
        words = Gather(table, input_ids)
        seen = Cast<to=1>(attention_mask)
        any = ReduceMax(seen, one)
        count = Max(any, least)
        column = Unsqueeze(count, one)
        scores = MatMul(words, head)
        logits = Div(scores, column)
    }}"""
    source = proto(
        text.format(""), SHARED | {"head": HEAD * np.float32(0.01), "least": np.float32(1)}
    )
    for least, is_right in ((1, True), (0, False)):
        weights = SHARED | {"steps": HEAD, "scale": np.float32(0.01), "least": np.float32(least)}
        model = proto(text.format("head = DequantizeLinear(steps, scale)"), weights)
        found = onnxfit.check(model, against=source).outputs[0]
        assert (found.ok, found.tokens > 0, "padding" in found.sample) == (
            is_right,
            True,
            not is_right,
        )
