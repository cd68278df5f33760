"""Each excuse for an output that differs, beside a real fault that it must not cover."""

import numpy as np
import onnx
import pytest

import onnxfit
from tests.support import normal, proto, run

NARROW = "half = Cast<to=10>(exact) scores = Cast<to=1>(half)"
WIDE = "scores = Identity(exact)"
ROWS = {"x": normal(4000, 32)}


def model(port, head, rounding=WIDE, **weights):
    text = f"""(float[N,32] x) => ({port}) {{
        product = MatMul(x, w)
        exact = Add(product, offset)
        {rounding}
        {head}
    }}"""
    usual = {"w": normal(32, 32, std=0.2), "offset": np.float32(2), "table": normal(32, 4)}
    usual |= {"five": np.int64([5]), "limit": np.float32(2.1), "back": np.arange(5)[::-1].copy()}
    return proto(text, {k: v for k, v in (usual | weights).items() if k in text})


def failure(result):
    assert not result.ok
    return next(record.measure for record in result.outputs if not record.ok)


HEADS = {
    "label": ("int64[N] y", "y = ArgMax<axis=1, keepdims=0>(scores)"),
    "row": ("float[N,1,4] y", "best = ArgMax<axis=1>(scores) y = Gather(table, best)"),
    "ranks": ("int64[N,5] y", "best, y = TopK(scores, five)"),
    "mask": ("bool[N,32] y", "y = Greater(scores, limit)"),
    "step": ("int64[N,32] y", "down = Floor(scores) y = Cast<to=7>(down)"),
    "one-hot": ("float[N,32] y", "y = Hardmax(scores)"),
}


@pytest.mark.parametrize("head", HEADS)
def test_near_ties_may_fall_otherwise_and_are_reported(head):
    source, half = model(*HEADS[head]), model(*HEADS[head], NARROW)
    (got,), (wanted,) = run(half, ROWS), run(source, ROWS)
    result = onnxfit.check(half, source, data=ROWS)
    assert result.ok
    (record, *_) = result.outputs
    assert 0 < record.choices_differing < 0.03
    if wanted.dtype.kind != "f":
        assert record.error == pytest.approx(np.mean(got != wanted))


@pytest.mark.parametrize("head", HEADS)
def test_a_large_common_offset_makes_no_tie(head):
    far = {"offset": np.float32(1000), "limit": np.float32(1000.1)}
    source, half = model(*HEADS[head], **far), model(*HEADS[head], NARROW, **far)
    assert "choice" in failure(onnxfit.check(half, source, data=ROWS))


def test_ties_are_foreseen_on_a_sample_too_small_to_hold_one():
    source, half = (model(*HEADS["label"], way, offset=np.float32(500)) for way in (WIDE, NARROW))
    feed = {"x": normal(2, 32)}
    assert np.array_equal(run(half, feed), run(source, feed))
    assert "likely to differ" in failure(onnxfit.check(half, source, data=feed))


def test_one_choice_with_a_wide_margin_is_a_fault():
    head = "best = ArgMax<axis=1, keepdims=0>(scores) y = Add(best, slip)"
    slip = np.zeros(4000, np.int64)
    source = model("int64[N] y", head, slip=slip)
    wrong = model("int64[N] y", head, NARROW, slip=np.where(np.arange(4000) == 7, 1, slip))
    assert "elements that differ" in failure(onnxfit.check(wrong, source, data=ROWS))


@pytest.mark.parametrize(
    "wrong",
    [
        "best, y = TopK<largest=0>(scores, five)",
        "best, i = TopK(scores, five) y = Gather<axis=1>(i, back)",
    ],
)
def test_the_choice_itself_is_compared(wrong):
    source, half = model(*HEADS["ranks"]), model("int64[N,5] y", wrong, NARROW)
    assert "margin" in failure(onnxfit.check(half, source, data={"x": normal(1, 32)}))


@pytest.mark.parametrize("broken", ["w", "table"])
def test_a_fault_before_or_after_a_decision_is_caught(broken):
    source = model(*HEADS["row"])
    right = next(
        onnx.numpy_helper.to_array(t) for t in source.graph.initializer if t.name == broken
    )
    wrong = model(*HEADS["row"], NARROW, **{broken: right * np.float32(1.1)})
    assert "error" in failure(onnxfit.check(wrong, source, data=ROWS))


def test_nan_is_never_a_tie():
    head = "keep = Greater(scores, limit) kept = Where(keep, scores, limit) y = Add(kept, bias)"
    bias = np.zeros((64, 32), np.float32)
    source = model("float[N,32] y", head, bias=bias)
    wrong = model("float[N,32] y", head, bias=np.where(normal(64, 32) > 2.5, np.nan, bias))
    assert not onnxfit.check(wrong, source, data={"x": normal(64, 32)}).ok


def test_a_whole_number_is_never_a_tie():
    def lookup(ids):
        text = f"(float[64] x) => (float[64,4] y) {{ {ids} y = Gather(table, ids) }}"
        return proto(text, {"table": normal(3000, 4)})

    source, half = lookup("ids = Cast<to=7>(x)"), lookup("h = Cast<to=10>(x) ids = Cast<to=7>(h)")
    ids = np.arange(64, dtype=np.float32)
    assert onnxfit.check(half, source, data={"x": ids}).ok
    assert not onnxfit.check(half, source, data={"x": np.where(ids == 5, 2049, ids)}).ok


def test_ids_in_a_float_output_are_exact():
    def table_of(last):
        text = (
            f"(float[N,8] x) => (float[N,1] y) {{ h = MatMul(x, w) i = ArgMax<axis=1>(h) {last} }}"
        )
        return proto(text, {"w": normal(8, 5000)})

    source, half = table_of("y = Cast<to=1>(i)"), table_of("f = Cast<to=10>(i) y = Cast<to=1>(f)")
    assert not onnxfit.check(half, source, data={"x": normal(32, 8)}).ok


def test_a_threshold_among_values_that_underflow_is_not_a_near_tie():
    scales = np.float32([1] * 4 + [1e-10] * 28)
    faint = {"w": normal(32, 32) * scales, "offset": np.float32(0), "limit": np.float32(0)}
    source, half = (model(*HEADS["mask"], way, **faint) for way in (WIDE, NARROW))
    assert "choice" in failure(onnxfit.check(half, source, data=ROWS))


def test_the_search_cures_labels_that_differ():
    text = """(float[N,32] x) => (int64[N] y) {
        h = MatMul(x, w) t = Tanh(h) s = MatMul(t, w) far = Add(s, offset)
        y = ArgMax<axis=1, keepdims=0>(far)
    }"""
    source = proto(text, {"w": normal(32, 32, std=0.2), "offset": np.full(32, 3000, np.float32)})
    result = onnxfit.convert(source, precision="fp16", data={"x": normal(64, 32)})
    assert result.narrow_share > 0.4
    assert np.mean(run(result.model, ROWS)[0] == run(source, ROWS)[0]) > 0.98


def test_a_decision_is_found_after_its_layout_has_changed():
    text = """(float[1,8,8,8] x) => (int64[1,8,8] y) {
        planes = Transpose<perm=[0,3,1,2]>(x)
        h = Conv(planes, w, b)
        last = Transpose<perm=[0,2,3,1]>(h)
        y = ArgMax<axis=3, keepdims=0>(last)
    }"""
    weights = {"w": normal(8, 8, 1, 1), "b": np.float32([40, 0, 0, 0, 0, 0, 0, 0])}
    source = proto(text, weights)
    assert onnxfit.convert(source).evidence == "ran"
    wrong = onnxfit.convert(proto(text, weights | {"w": weights["w"] * np.float32(1.2)})).model
    assert "entering ArgMax" in failure(onnxfit.check(wrong, source))


SATURATED = ("float[N,32] y", "y = Sigmoid(scores)")


@pytest.mark.parametrize("offset", [30, -30])
@pytest.mark.parametrize("rounding", [WIDE, NARROW], ids=["float32", "float16"])
def test_a_saturated_output_is_judged_before_its_activation(rounding, offset):
    source, feed = model(*SATURATED, offset=np.float32(offset)), {"x": normal(8, 32)}
    right = onnxfit.check(model(*SATURATED, rounding, offset=np.float32(offset)), source, data=feed)
    assert (right.ok, right.outputs[0].judged_by) == (True, "what enters its activation")
    wrong = model(*SATURATED, rounding, offset=np.float32(offset * 1.3))
    assert "entering Sigmoid" in failure(onnxfit.check(wrong, source, data=feed))
