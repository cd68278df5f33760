"""Generated values suit what the graph does with them, under names that give nothing away."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.options import Options
from onnxfit.samples import gather_samples
from tests.samples.trial import i64, trial
from tests.support import normal, parse


@given(st.integers(3, 20000), st.integers(0, 2), st.sampled_from(["int64", "int32", "float"]))
def test_indices_stay_within_their_table(rows, offset, kind):
    text = f"""({kind}[B,L] a) => (float[N,2] y) {{
        whole = Cast<to=7>(a)
        flat = Reshape(whole, row)
        shifted = Add(flat, offset)
        y = Gather(table, shifted)
    }}"""
    result = trial(text, {"row": i64(-1), "offset": i64(offset), "table": normal(rows, 2)})
    assert result.refused == 0
    for ids in result.values("a"):
        assert ids.min() >= 0 and ids.max() + offset < rows
        assert len(np.unique(ids)) >= min(rows - offset, 5)


def test_token_types_come_in_two_runs():
    text = "(int64[1,8] token_type_ids) => (float[1,8,4] y) { y = Gather(table, token_type_ids) }"
    types = trial(text, {"table": normal(2, 4)}).values("token_type_ids")[0]
    assert types.tolist() == [[0, 0, 0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("kind", ["int64", "float", "bool"])
def test_masks_are_ones_with_padding_on_the_right(kind):
    text = f"""(float[B,L] x, {kind}[B,L] a) => (float[B,L] y) {{
        real = Cast<to=1>(a)
        padding = Sub(one, real)
        penalty = Mul(padding, lowest)
        y = Add(x, penalty)
    }}"""
    weights = {"one": np.float32(1), "lowest": np.finfo(np.float32).min}
    whole, padded = trial(text, weights).values("a")
    assert whole.all()
    assert padded[0].all() and padded[1, 0] == 1 and padded[1, -1] == 0
    assert (np.diff(padded.astype(int)) <= 0).all()


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("bool", "y = Where(a, lowest, x)"),
        ("bool", "y = Where(a, x, lowest)"),
        ("bool", "opposite = Not(a) y = Where(opposite, lowest, x)"),
        ("float", "penalty = Mul(a, lowest) y = Add(x, penalty)"),
    ],
)
def test_the_graph_says_whether_a_mask_marks_content_or_padding(kind, body):
    text = f"(float[2,8] x, {kind}[2,8] a) => (float[2,8] y) {{ {body} }}"
    for steps in trial(text, {"lowest": np.float32(-1e9)}).outputs.values():
        assert (steps[0]["y"] < -100).sum(1).tolist() == [0, 2]


def test_a_mask_that_is_added_is_zero_on_content():
    text = "(float[2,8] x, float[2,8] mask) => (float[2,8] y) { y = Add(x, mask) }"
    assert trial(text).values("mask")[0][1].tolist() == [0] * 6 + [-10000] * 2


def test_lengths_agree_with_a_recurrent_layers_sequence():
    text = """(float[T,B,3] x, int32[B] a, float[1,B,4] h) => (float[T,1,B,4] y) {
        y = RNN<hidden_size=4>(x, w, r, "", a, h)
    }"""
    result = trial(text, {"w": normal(1, 4, 3), "r": normal(1, 4, 4)})
    assert result.refused == 0
    for x, lengths in zip(result.values("x"), result.values("a"), strict=True):
        assert lengths.shape == x.shape[1:2] and lengths.max() == len(x) > 4
    assert result.values("a")[1].min() < result.shapes("x")[1][0]


def test_lengths_compared_with_positions_agree_with_the_mask():
    text = """(float[B,L] x, int64[B] a, bool[B,L] mask) => (bool[B,L] same) {
        size = Shape<start=1>(x)
        end = Squeeze(size)
        positions = Range(zero, end, one)
        column = Unsqueeze(a, axes)
        inside = Less(positions, column)
        same = Equal(inside, mask)
    }"""
    result = trial(text, {"zero": np.int64(0), "one": np.int64(1), "axes": i64(1)})
    assert all(steps[0]["same"].all() for steps in result.outputs.values())
    assert not result.values("mask")[1].all()


@pytest.mark.parametrize("body", ["Log(x)", "Sqrt(x)", "Pow(x, half)", "Acosh(x)", "Asin(x)"])
def test_values_stay_within_an_operators_domain(body):
    text = f"(float[8,8] a) => (float[8,8] y) {{ x = Sub(a, ten) y = {body} }}"
    assert trial(text, {"ten": np.float32(10), "half": np.float32(0.5)}).is_finite()


@pytest.mark.parametrize("kind", ["float", "int32"])
def test_divisors_keep_away_from_zero(kind):
    result = trial(f"({kind}[99] a, {kind}[99] b) => ({kind}[99] y) {{ y = Div(a, b) }}")
    assert result.values("b")[0].min() >= 0.5


@pytest.mark.parametrize(
    ("inputs", "shape", "body"),
    [
        ("float[2,6] x, int64[2] a", (3, 4), "y = Reshape(x, a)"),
        ("float[1,3] x, int64[2] a", (5, 3), "y = Expand(x, a)"),
        ("float[1,1,3,3] x, float[4] a", (1, 1, 7, 5), 'y = Resize(x, "", a)'),
        ("float[1,1,3,3] x, int64[4] a", (1, 1, 7, 5), 'y = Resize(x, "", "", a)'),
        ("float[2,9] x, int64[1] a", (2, 4), "y, index = TopK(x, a)"),
        ("float[2,9] x, int64[2] a", (2, 7), "y, rest = Split<axis=1>(x, a)"),
        ("float[2,3,4] x, int64[1] a", (2, 4), "y = ReduceSum<keepdims=0>(x, a)"),
        ("float[2,3] x, int64[2] a", (2, 1, 3, 1), "y = Unsqueeze(x, a)"),
    ],
)
def test_settings_give_the_declared_result(inputs, shape, body):
    rest = ", float[2,2] rest" if "rest" in body else ""
    result = trial(f"({inputs}) => (float{list(shape)} y{rest}) {{ {body} }}")
    assert result.refused == 0
    assert [steps[0]["y"].shape for steps in result.outputs.values()] == [shape, shape]


def test_a_loop_takes_a_few_trips():
    text = """(float[2] x, int64 a, bool b) => (float[2] y, float[N,2] all) {
        y, all = Loop(a, b, x) <body = step (int64 i, bool go, float[2] s)
            => (bool on, float[2] t, float[2] each) {
            on = Identity(go)
            t = Tanh(s)
            each = Identity(t)
        }>
    }"""
    assert [len(steps[0]["all"]) for steps in trial(text).outputs.values()] == [4, 4]


@pytest.mark.parametrize(
    ("shape", "kind", "low", "high"),
    [
        ([1, 3, 64, 64], "float", 0, 1),
        ([1, 64, 64, 3], "float", 0, 1),
        ([64, 64, 3], "uint8", 0, 255),
        ([1, 64, 64, 1], "int8", -128, 127),
    ],
)
def test_images_are_smooth_and_fill_their_range(shape, kind, low, high):
    text = f"({kind}{shape} a) => (float{shape} y) {{ y = Cast<to=1>(a) }}"
    pixels = trial(text).values("a")[0].astype(np.float64)
    assert low <= pixels.min() and pixels.max() <= high and np.ptp(pixels) > (high - low) / 2
    neighbours = np.abs(np.diff(pixels, axis=shape.index(64) + 1)).mean()
    assert neighbours < 0.4 * pixels.std()  # For white noise the ratio is above one.


def test_pixels_come_in_both_usual_ranges_unless_the_graph_scales_them():
    weights = {"w": normal(2, 3, 1, 1), "full": np.float32(255)}
    ports = "(float[1,3,64,64] a) => (float[1,2,64,64] y)"
    plain, centred = trial(ports + "{ y = Conv(a, w) }", weights).values("a")
    assert centred.min() < -0.5 < 0 <= plain.min()
    for pixels in trial(ports + "{ x = Div(a, full) y = Conv(x, w) }", weights).values("a"):
        assert pixels.min() >= 0 and 128 < pixels.max() <= 255


@pytest.mark.parametrize("shape", [[1, 64, 64, 3], [4, 500]])
def test_floats_that_are_quantised_use_the_range_without_saturating(shape):
    text = f"(float{shape} a) => (int8{shape} y) {{ y = QuantizeLinear(a, scale, zero) }}"
    result = trial(text, {"scale": np.float32(0.4), "zero": np.int8(80)})
    steps = result.outputs[result.samples[0]][0]["y"].astype(int)
    assert np.ptp(steps) > 120 and np.isin(steps, (-128, 127)).mean() < 0.05


ELEMENT_TYPES = [
    *("float16", "bfloat16", "double", "float8e4m3fn", "complex64"),
    *("bool", "int4", "uint8", "int16", "uint64", "string"),
]


@pytest.mark.parametrize("kind", ELEMENT_TYPES)
@pytest.mark.parametrize("shape", ["", "[0,3]", "[N,24]"])
def test_every_element_type_is_made(kind, shape):
    model = parse(f"({kind}{shape} a) => ({kind}{shape} y) {{ y = Identity(a) }}", opset=21)
    value = gather_samples(model, Options(), {}, lambda sample: None)[0].steps()[0]["a"]
    assert isinstance(value, np.ndarray) and value.dtype == ir.DataType[kind.upper()].numpy()
    assert value.shape == {"": (), "[0,3]": (0, 3), "[N,24]": (1, 24)}[shape]
    assert value.size < 2 or len(set(value.ravel().tolist())) > 1 or kind == "bool"


def test_sequences_and_optionals_are_made():
    text = """(seq(float[2]) items, optional(float[N]) extra) => (float[M] y) {
        joined = ConcatFromSequence<axis=0>(items)
        more = OptionalGetElement(extra)
        y = Concat<axis=0>(joined, more)
    }"""
    result = trial(text)
    assert result.refused == 0
    assert [item.shape for item in result.values("items")[0]] == [(2,)] * 3


def test_a_timestamp_lies_near_its_origin():
    result = trial("(double[4] t) => (double[4] age) { age = Sub(now, t) }", {"now": 1.7e9})
    assert all(np.abs(times - 1.7e9).max() <= 10 for times in result.values("t"))
