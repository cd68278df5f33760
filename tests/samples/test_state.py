"""Pairing state ports, and the steps of decoders and streaming models."""

import numpy as np
import pytest

from onnxfit.errors import UsageError
from onnxfit.samples import pair_state
from tests.samples.trial import i64, trial
from tests.support import normal, parse, run

PAIRS = parse("""(float[2] "past.0.k", float[2] "past.1.k", float[2] "h[0]", int64[2] n)
    => (float[2] "present.1.k", float[2] "present.0.k", float[2] "next[0]") {
    "present.1.k" = Neg("past.1.k")
    "present.0.k" = Neg("past.0.k")
    "next[0]" = Neg("h[0]")
}""")

# The last token's result is the sum of the visible embeddings, whether or not a cache is used.
ATTEND = """
    weights = Cast<to=1>(mask)
    query = Unsqueeze(weights, middle)
    y = MatMul(query, present)
"""
EMBED = """
    words = Gather(table, ids)
    places = Gather(positions, position_ids)
    summed = Add(words, places)
    new = Unsqueeze(summed, heads)
"""
PORTS = "int64[B,S] ids, int64[B,T] mask, int64[B,S] position_ids, float[B,1,P,4] memory"
RESULTS = "(float[B,1,1,4] y, float[B,1,T,4] present)"
DECODER = f"({PORTS}) => {RESULTS} {{ {EMBED} present = Concat<axis=2>(memory, new) {ATTEND} }}"
MERGED = f"""({PORTS}, bool[1] flag, float[B,E,4] encoded, int64[B,E] encoded_mask) => {RESULTS} {{
    {EMBED}
    present = If(flag) <
        then_branch = cached () => (float[B,1,T,4] t) {{ t = Concat<axis=2>(memory, new) }},
        else_branch = fresh () => (float[B,1,T,4] e) {{ e = Identity(new) }}
    >
    {ATTEND}
}}"""
WEIGHTS = {
    "table": normal(100, 4),
    "positions": normal(64, 4),
    "heads": i64(1),
    "middle": i64(1, 2),
}
STATE = {"present": "memory"}
STREAM = """(float[?,?] sound, float[2,?,4] h) => (float[2,?,4] next) {
    channel = Unsqueeze(sound, one)
    frame = Conv<strides=[256]>(channel, w)
    features = Squeeze(frame, two)
    next = Add(h, features)
}"""
STREAM_WEIGHTS = {"one": i64(1), "two": i64(2), "w": normal(4, 1, 256)}


def test_wildcards_pair_by_what_they_capture():
    assert pair_state(PAIRS, {"present.*": "past.*", "next[0]": "h[0]"}) == {
        "present.1.k": "past.1.k",
        "present.0.k": "past.0.k",
        "next[0]": "h[0]",
    }


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        ({"future.*": "past.*"}, "matches no output; the model has present.1.k"),
        ({"present.*": "gone.*"}, "matches no input"),
        ({"present.*.k": "past.*"}, "pairs nothing"),
        ({"present.0.k": "h[0]", "next[0]": "h[0]"}, "feeds both"),
        ({"next[0]": "n"}, "float.*int64"),
    ],
)
def test_wrong_pairs_are_usage_errors(globs, message):
    with pytest.raises(UsageError, match=message):
        pair_state(PAIRS, globs)


@pytest.mark.parametrize("text", [DECODER, MERGED], ids=["plain", "merged"])
@pytest.mark.parametrize("data", [(), {"ids": [[5, 6, 7]]}])
def test_decoding_step_by_step_equals_one_pass_over_the_whole_text(text, data):
    result = trial(text, WEIGHTS, state=STATE, data=data)
    assert result.refused == 0
    for sample in result.samples:
        first, *later = steps = sample.steps()
        assert first["memory"].shape[2] == 0 and len(later) == 3
        assert all("memory" not in step and step["ids"].shape[1] == 1 for step in later)
        ids = np.concatenate([step["ids"] for step in steps], 1)
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        whole = first | {"ids": ids, "position_ids": positions, "mask": later[-1]["mask"]}
        np.testing.assert_allclose(result.outputs[sample][-1]["y"], run(result.source, whole)[0])
        assert later[-1]["mask"][:, -3:].all()


def test_a_merged_decoder_switches_to_its_cache_and_keeps_the_encoders_inputs():
    steps = trial(MERGED, WEIGHTS, state=STATE).samples[1].steps()
    assert [step["flag"].item() for step in steps] == [False, True, True, True]
    for name in ("encoded", "encoded_mask"):
        assert all(np.array_equal(step[name], steps[0][name]) for step in steps)


def test_a_cache_that_is_not_fed_back_is_filled_where_it_is_read():
    result = trial(MERGED, WEIGHTS)
    assert result.refused == 0
    fresh, cached = (sample.steps()[0] for sample in result.samples)
    assert not fresh["flag"] and fresh["memory"].size == 0
    past = cached["memory"].shape[2]
    assert cached["flag"] and cached["memory"].any() and cached["position_ids"][0, 0] == past


def test_the_users_own_cache_is_continued():
    data = {"ids": [[5]], "memory": normal(1, 1, 9, 4)}
    steps = trial(DECODER, WEIGHTS, state=STATE, data=data).samples[0].steps()
    assert [step["position_ids"].item() for step in steps] == [9, 10, 11, 12]
    assert [step["mask"].shape[1] for step in steps] == [10, 11, 12, 13]


def test_fused_attention_gets_its_running_lengths():
    text = """(float[1,S,16] q, float[1,1,P,16] k, float[1,1,P,16] v, int32[1] a, int32 b)
        => (float[1,S,16] y, float[1,1,T,16] k2, float[1,1,T,16] v2) {
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>
            (q, q, q, k, v, a, b)
    }"""
    result = trial(text, state={"?2": "?"})
    steps = result.samples[0].steps()
    assert result.refused == 0
    assert [(step["a"].item(), step["b"].item()) for step in steps[:2]] == [(11, 12), (12, 13)]


@pytest.mark.parametrize("data", [(), {"sound": normal(3, 256, std=1000)}])
def test_a_streaming_model_gets_a_fresh_window_at_each_step(data):
    result = trial(STREAM, STREAM_WEIGHTS, state={"next": "h"}, data=data)
    assert result.refused == 0
    first, *later = steps = result.samples[-1].steps()
    assert first["h"].shape == (2, len(first["sound"]), 4) and not first["h"].any()
    assert all(step.keys() == {"sound"} and step["sound"].shape[1] == 256 for step in later)
    assert len({step["sound"].tobytes() for step in steps}) == 4
    assert all(0.2 < step["sound"].std() / first["sound"].std() < 5 for step in later)
