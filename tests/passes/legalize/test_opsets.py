import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import UnsupportedError, UsageError
from onnxfit.passes.legalize.opsets import move_to_opset
from tests.passes.legalize.operator_cases import WRONG, cases
from tests.support import assert_valid, normal, op_counts, parse, run

X = {"x": normal(2, 4, 5, 6)}
IMAGE = "(float[n, 4, h, w] x) => (float[?, ?, ?, ?] y)"


def assert_moves(text, feed, opsets, weights=None):
    """Take a model through some opsets; at each it is valid, and gives the same answers."""
    model = parse(text, weights, opsets[0])
    expected = run(model, feed)
    for opset in opsets[1:]:
        move_to_opset(model, opset)
        assert model.opset_imports[""] == opset
        assert_valid(model)
        for actual, wanted in zip(run(model, feed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-5, 1e-6, strict=True)
    return model


@pytest.mark.parametrize(
    ("opset", "constants", "least"), [(9, True, 850), (13, False, 1000), (18, True, 1150)]
)
def test_onnx_s_own_cases_keep_their_answers_down_and_up_again(opset, constants, least):
    """What ran has to run still. A case that ONNX Runtime never ran may be judged in numpy."""
    faults, moved = {}, 0
    for case in cases():
        model, feed = case.build(constants)
        before = case.fault(model, feed)
        if before == WRONG or case.name == "test_negative_pad_axes":  # The checker rejects that.
            continue
        try:
            for step in (opset, 25):
                move_to_opset(model, step)
                assert_valid(model)
                fault = case.fault(model, feed)
                if before and fault not in (None, WRONG):
                    fault = case.fault_in_numpy(model, feed)
                if fault:
                    faults[case.name, step] = fault
            moved += 1
        except UnsupportedError:
            continue

    assert faults == {}
    assert moved >= least


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", ["", "<axis = 2>", "<axis = 3>"])
@pytest.mark.parametrize("opsets", [(9, 13, 21), (13, 11, 7)])
def test_softmax_keeps_the_axes_that_it_spans(op_type, axis, opsets):
    assert_moves(f"{IMAGE} {{ y = {op_type}{axis}(x) }}", X, opsets)


def test_softmax_over_the_last_axis_stays_one_node():
    model = assert_moves(f"{IMAGE} {{ y = Softmax<axis = 3>(x) }}", X, (11, 18, 9))

    assert op_counts(model) == {"Softmax": 1}


@given(
    st.sampled_from(["nearest", "linear"]),
    st.lists(st.sampled_from([0.4, 0.6, 1.0, 1.5, 2.0, 2.7]), min_size=2, max_size=2),
    st.booleans(),
)
def test_old_resize_picks_the_same_pixels(mode, factors, computed):
    scales = {"s": np.float32([1, 1, *factors])}
    ports = IMAGE.replace("x)", "x, float[4] s)") if computed else IMAGE
    text = f'{ports} {{ y = Resize<mode = "{mode}">(x, s) }}'

    if computed:
        assert_moves(text, X | scales, (10, 11, 13, 19))
    else:
        assert_moves(text, X, (10, 11, 13, 19, 11, 10), scales)


@pytest.mark.parametrize(
    ("nodes", "opsets"),
    [
        ("y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", (7, 9, 10, 13, 9, 7, 19)),
        ("y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.5>(x)", (7, 11, 21, 10)),
        ("y = Clip<min = -0.5>(x)", (7, 11, 13, 10)),
        ("y = Slice<starts = [1], ends = [-1], axes = [2]>(x)", (9, 10, 13, 9)),
        ("y, z = Split<axis = 1, split = [1, 3]>(x)", (7, 13, 18, 11)),
        ("y, z = Split<axis = 1>(x)", (7, 18, 13)),
        ("y, z = Split<axis = -2, num_outputs = 2>(x)", (18, 13)),
        ("y, z = Dropout<ratio = 0.3>(x)", (7, 12, 22, 9)),
        ("y, i = TopK<k = 2>(x)", (9, 10, 11, 9)),
        ("u = Unsqueeze<axes = [-1]>(x)  y = Squeeze<axes = [-1]>(u)", (11, 13, 9)),
        ("y = ReduceMean<axes = [-1, 1]>(x)", (11, 18, 7)),
        ("y = ReduceSum<noop_with_empty_axes = 1>(x)", (13, 11)),
        ("i = Cast<to = 7>(x)  j = Mul(i, zero)  y = Scatter<axis = 1>(x, j, x)", (9, 11, 18)),
        ('g = Slice(x, start, stop, last)  y = GridSample<mode = "bicubic">(x, g)', (16, 20, 16)),
        ("r = Slice(x, start, one, last)  y = DFT(r)", (17, 20, 17)),
        ("y = GroupNormalization<num_groups = 2>(x, pair, pair)", (18, 21, 17)),
        ("y = RoiAlign<output_height = 2, output_width = 2>(x, box, one)", (10, 16, 13)),
        ("s = Shape(x)  y = Reshape<allowzero = 1>(x, s)", (14, 13)),
    ],
)
def test_settings_follow_their_operator(nodes, opsets):
    weights = {
        "zero": np.int64(0),
        "start": np.int64([0]),
        "one": np.int64([1]),
        "stop": np.int64([2]),
        "last": np.int64([3]),
        "pair": np.float32([0.5, 2]),
        "box": np.float32([[0.5, 1, 4, 3]]),
    }

    assert_moves(f"{IMAGE} {{ {nodes} }}", X, opsets, weights)


def test_a_zero_in_a_computed_shape_stays_a_zero():
    text = "(float[a, b] x, int64[2] s) => (float[?, ?] y) { y = Reshape<allowzero = 1>(x, s) }"

    assert_moves(text, {"x": normal(3, 0), "s": np.int64([0, 7])}, (14, 13))


def test_a_scale_per_channel_is_spelled_out_below_opset_13():
    text = """(float[2, 4, 5, 6] x) => (float[2, 4, 5, 6] y)
        { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    weights = {"s": np.float32([0.1, 0.01, 0.5, 1]), "z": np.int8([0, 5, -3, 1])}

    assert_moves(text, X, (13, 11), weights)


def test_scan_gains_and_loses_its_batch_axis():
    text = """(float[2, 3] start, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] y) {
        last, y = Scan("", start, x) <num_scan_inputs = 1, directions = [1], body =
            step (float[3] total, float[3] row) => (float[3] next, float[3] out) {
                next = Add(total, row)  out = Clip<min = 0.0>(next) }> }"""

    assert_moves(text, {"start": normal(2, 3), "x": normal(2, 4, 3)}, (8, 13, 8))


def test_bodies_move_too():
    text = """(bool c, float[2, 4, 5, 6] x) => (float[2, 4, 5, 6] y) { y = If(c) <
        then_branch = a () => (float[2, 4, 5, 6] p) { p = Softmax<axis = 1>(x) },
        else_branch = b () => (float[2, 4, 5, 6] q) { q = Gelu(x) }> }"""

    for condition in (True, False):
        assert_moves(text, {"c": np.array(condition), **X}, (20, 11, 22))


def test_one_error_lists_every_node_that_cannot_move():
    model = parse(
        """(float[1, 1, 4, 4] x, int64[8] p) => (float[1, 1, ?, ?] y) {
            [padding] a = Pad(x, p)
            [pooling] b = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(a)
            [rounding] y = Round(b) }"""
    )

    with pytest.raises(UnsupportedError, match="from opset 18 to 9") as refusal:
        move_to_opset(model, 9)

    for line in (
        "padding: Pad: its input pads",
        "pooling: MaxPool: ceil_mode=1",
        "rounding: Round",
    ):
        assert line in str(refusal.value)


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_that_does_not_exist_is_a_usage_error(opset):
    with pytest.raises(UsageError, match="--opset"):
        move_to_opset(parse(f"{IMAGE} {{ y = Relu(x) }}"), opset)
