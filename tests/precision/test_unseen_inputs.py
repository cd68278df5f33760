"""Ordinary inputs that ruin a model which was planned on its sample alone."""

import numpy as np
import pytest

import onnxfit
from tests.precision.rounding import run_rounded
from tests.support import normal, proto, relative_error, run

F32 = np.float32
MEAN, DEVIATION = F32([48.2, 16.37, 2.0, 9000]), F32([0.02, 0.03, 1.0, 20000])
PLACES = MEAN + DEVIATION * normal(32, 4)
PLACES[0, 3] = 120_000
BODY = "r = Relu(h) g = MatMul(r, wide) t = Tanh(g) y = MatMul(t, head)"
LAYERS = {"wide": normal(64, 64, std=0.15), "head": normal(64, 8, std=0.15)}
FIRST = normal(4, 64, std=0.5)


def tabular(start, **weights):
    text = f"(float[N,4] x) => (float[N,8] y) {{ {start} {BODY} }}"
    return proto(text, LAYERS | weights), {"x": normal(3, 4)}, {"x": PLACES}


def standardised():
    start = "c = Sub(x, mean) u = Div(c, deviation) h = MatMul(u, first)"
    return tabular(start, mean=MEAN, deviation=DEVIATION, first=FIRST)


def batch_normalised():
    start = (
        "u = BatchNormalization<epsilon=0.0>(x, ones, zeros, mean, variance) h = MatMul(u, first)"
    )
    ones = np.ones(4, F32)
    return tabular(start, ones=ones, zeros=0 * ones, mean=MEAN, variance=DEVIATION**2, first=FIRST)


def folded_into_a_product():
    first = FIRST / DEVIATION[:, None]
    return tabular("h = Gemm(x, first, bias)", first=first, bias=-MEAN @ first)


def logarithm_of_silence():
    start = "p = Mul(x, x) e = Add(p, epsilon) u = Log(e) h = MatMul(u, first)"
    model, sample, _ = tabular(start, epsilon=F32(1e-10), first=FIRST / 20)
    return model, sample, {"x": normal(3, 4) * F32([[1], [1e-4], [0]])}


def text_model(lines, shape="B,L,64", **weights):
    text = f"""(int64[B,L] ids, int64[B,L] mask) => (float[{shape}] y) {{
        words = Gather(table, ids) x = MatMul(words, wide) shown = Cast<to=1>(mask) {lines}
    }}"""
    axes = {"one": F32(1), "time": np.array([1]), "last": np.array([2])}
    known = {"table": normal(99, 64), **LAYERS, **axes, **weights}
    return proto(text, {k: v for k, v in known.items() if k in text})


def tokens(length, hidden=0):
    ids = np.random.default_rng(length).integers(0, 99, (2, length))
    return {"ids": ids, "mask": np.int64([np.ones(length), np.arange(length) >= hidden])}


def row_of_padding_in_attention():
    lines = """k = Transpose<perm=[0,2,1]>(words) s = MatMul(x, k) q = Mul(s, scale)
        gone = Sub(one, shown) p = Mul(gone, lowest) rows = Unsqueeze(p, time) m = Add(q, rows)
        a = Softmax(m) y = MatMul(a, x)"""
    return text_model(lines, lowest=np.finfo(F32).min, scale=F32(0.1)), tokens(6), tokens(6, 6)


def masked_mean(**unseen):
    lines = """m = Unsqueeze(shown, last) lifted = Add(x, level) kept = Mul(lifted, m)
        total = ReduceSum(kept, time) n = ReduceSum(m, time) safe = Max(n, epsilon)
        y = Div(total, safe)"""
    model = text_model(lines, "B,1,64", level=F32(30), epsilon=F32(1e-9))
    return model, tokens(6), tokens(**unseen)


def mean_of_no_tokens():
    return masked_mean(length=6, hidden=6)


def mean_of_a_long_text():
    return masked_mean(length=5000)


def far_positions():
    lines = """places = CumSum(shown, axis) column = Unsqueeze(places, last)
        angle = Mul(column, rates) wave = Sin(angle) y = Add(x, wave)"""
    model = text_model(lines, axis=np.array(1), rates=np.geomspace(1, 1e-3, 64, dtype=F32))
    return model, tokens(6), tokens(5000)


CASES = [
    *(standardised, batch_normalised, folded_into_a_product, logarithm_of_silence),
    *(row_of_padding_in_attention, mean_of_no_tokens, mean_of_a_long_text, far_positions),
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["data", "generated", "unverified"])
def test_the_result_is_right_on_an_input_unlike_its_sample(case, way):
    source, sample, unseen = case()
    options = {"data": {"data": sample}, "generated": {}, "unverified": {"verify": False}}[way]
    result = onnxfit.convert(source, precision="fp16", **options)
    (got,), (wanted,) = run_rounded(result.model, unseen), run(source, unseen)
    assert result.narrow_share > 0.4
    assert all(relative_error(*rows) < 1e-2 for rows in zip(got, wanted, strict=True))


def test_ids_that_are_carried_as_floats_stay_exact():
    text = """(float[N,64] x, int64[N,1] id) => (float[N,9] y) {
        h = MatMul(x, head) label = Cast<to=1>(id) y = Concat<axis=1>(label, h)
    }"""
    source = proto(text, {"head": LAYERS["head"]})
    result = onnxfit.convert(source, precision="fp16", data={"x": normal(1, 64), "id": [[3]]})
    (y,) = run_rounded(result.model, {"x": normal(1, 64), "id": np.array([[50_257]])})
    assert (y[0, 0], result.narrow_share) == (50_257, 1)


def test_confident_scores_keep_their_order():
    text = """(float[N,64] x) => (int64[N] y) {
        h = MatMul(x, head) p = Sigmoid(h) y = ArgMax<axis=1,keepdims=0>(p)
    }"""
    source = proto(text, {"head": LAYERS["head"]})
    result = onnxfit.convert(source, precision="fp16", data={"x": normal(8, 64)})
    confident = {"x": (F32([9, 10, 12, 9, 11, 9, 9, 9]) @ np.linalg.pinv(LAYERS["head"]))[None]}
    assert run_rounded(result.model, confident)[0].tolist() == [2]


def test_products_after_a_norm_are_rescaled_until_no_input_can_overflow_them():
    text = """(float[N,256] x) => (float[N,256] y) {
        u = LayerNormalization(x, gain) [up] h = MatMul(u, w) r = Relu(h) [down] y = MatMul(r, w2)
    }"""
    weights = {"w": normal(256, 256, std=2), "w2": np.abs(normal(256, 256, std=8, seed=1))}
    weights["w"][:, :64] = weights["w"][:, :1]  # So that one input can drive them all.
    source = proto(text, weights | {"gain": np.ones(256, F32)})
    result = onnxfit.convert(source, precision="fp16", data={"x": normal(2, 256)})
    assert (result.narrow_share, result.proved_share) == (1, 1)
    worst = {"x": weights["w"][None, :, 0]}
    (got,), (wanted,) = run_rounded(result.model, worst), run(source, worst)
    assert wanted.max() > 65504
    assert relative_error(got, wanted) < 2e-3


def test_nothing_is_proved_of_a_product_that_reads_a_raw_input():
    source = proto("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, wide) }", LAYERS)
    assert onnxfit.convert(source, precision="fp16").proved_share == 0
