import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.ort_cpu.networks import Network, answer_trial, as_run, kernels, tuned
from tests.support import op_counts, parse

TYPES = [np.int8, np.uint8]


def weight_types(model):
    answer_trial(model, True)
    graph = as_run(model)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    names = {2: "uint8", 3: "int8"}
    return [names[types[node.input[3]]] for node in graph.node if node.op_type == "QLinearConv"]


def bottleneck(net, x, inner):
    wide = net.conv(net.conv(x, inner), kernel=(3, 3))
    return net.layer("Add", [x, net.conv(wide, net.channels[x])])


@pytest.mark.parametrize("dtype", TYPES)
@given(seed=st.integers(0, 99), outer=st.integers(3, 24), inner=st.integers(4, 70))
def test_rearranged_channels_give_the_same_integers(dtype, seed, outer, inner):
    net = Network(4, dtype=dtype, seed=seed)
    x = bottleneck(net, bottleneck(net, net.conv("x", outer), inner), inner)
    tuned(model := net.model(net.conv(x, 5)), net.feed())
    assert "Conv" not in kernels(model)
    assert kernels(model)["Gather"] <= 2 * (dtype is np.uint8)  # Only of rows, not of weights.
    assert kernels(model)["DequantizeLinear"] == 2 * (dtype is np.int8)  # At the input and output.


def test_int8_weights_are_kept_where_the_processor_allows():
    net = Network(16, dtype=np.int8)
    output = net.conv(net.conv(net.conv("x", 64), kernel=(3, 3)), 16)
    tuned(model := net.model(output), net.feed())
    assert weight_types(model) == ["int8"] * 3


def test_weights_of_nine_bits_are_halved_and_unread_channels_dropped():
    net = Network(16, dtype=np.uint8)
    taps, mixing = np.full((32, 1, 3, 3), 20), net.rng.integers(-40, 40, (32, 32, 1, 1))
    taps[5], mixing[:, 5] = 160, 0  # Only a channel that nothing reads is too large for int8.
    mixing[3, 9] = 165
    hidden = net.conv(net.conv("x", 32), kernel=(3, 3), integers=taps)
    tuned(model := net.model(net.conv(hidden, 32, integers=mixing)), net.feed())
    assert weight_types(model)[1:] == ["int8", "int8"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [40, 43])
def test_the_first_layer_computes_several_pixels_and_stays_fused(dtype, width):
    net = Network(3, (40, width), dtype)
    model = net.model(net.conv(net.conv("x", 16, (3, 3), 2), 16))
    assert "several pixels" in tuned(model, net.feed())
    assert kernels(model)["QLinearConv"] == 2


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    "nodes",
    [
        "m = Clip(q, low, high)",
        "m = Pad(q, pads)",
        "m = Pad(q, pads, low)",
        'm = Pad<mode="reflect">(q, pads)',
        "m = Concat<axis=2>(q, x)",
        "m = MaxPool<kernel_shape=[2, 2]>(q)",
        "m, rest = Split<axis=2>(q, sizes)",
        "m = Abs(q)",
    ],
)
def test_int8_values_keep_their_meaning_in_every_reader(nodes, opset):
    text = f"""(int8[1, 2, 4, 4] x) => (int8[1, 2, ?, ?] m, float[1, 2, ?, ?] y) {{
        real = DequantizeLinear(x, scale)  w = DequantizeLinear(stored, scale)
        c = Conv(real, w)  q = QuantizeLinear(c, scale, low)
        {nodes}
        y = DequantizeLinear(m, scale, high) }}"""
    weights = {
        "scale": np.float32(1 / 64),
        "stored": np.int8([90, 70, -20, 5]).reshape(2, 2, 1, 1),
        "low": np.int8(-9),
        "high": np.int8(60),
        "pads": [0, 0, 1, 0, 0, 0, 1, 2],
        "sizes": [3, 1],
    }
    feed = {"x": np.linspace(-128, 127, 32).astype(np.int8).reshape(1, 2, 4, 4)}
    assert "uint8 activations" in tuned(parse(text, weights, opset), feed)


@pytest.mark.parametrize(("op", "zero"), [("Conv", np.int16(0)), ("ConvTranspose", np.int8(0))])
def test_weights_between_quantised_activations_are_not_rounded_again(op, zero):
    text = f"""({zero.dtype}[1, 2, 1, 1] x) => ({zero.dtype}[1, 2, 1, 1] y) {{
        real = DequantizeLinear(x, one, zero)  w = DequantizeLinear<axis=0>(stored, scales)
        c = {op}(real, w)  y = QuantizeLinear(c, one, zero) }}"""
    weights = {
        "one": np.float32(1),
        "zero": zero,
        "stored": np.int8([127, 0, 0, 127]).reshape(2, 2, 1, 1),
        "scales": np.float32([1, 2**-9]),
    }
    tuned(parse(text, weights, 21), {"x": np.array([1, 100], zero.dtype).reshape(1, 2, 1, 1)})


def test_a_branch_reads_shifted_values_from_outside():
    text = """(int8[2, 2] x, bool c) => (float[2, 2] y) {
        t = Transpose(x)  real = DequantizeLinear(t, scale)  q = QuantizeLinear(real, other, zero)
        y = If(c) <
            then_branch = a () => (float[2, 2] p) {
                l = DequantizeLinear(q, other, zero)  r = DequantizeLinear(w, scale)
                p = MatMul(l, r) },
            else_branch = b () => (float[2, 2] z) { z = Cast<to=1>(q) }> }"""
    numbers = np.int8([[127, 127], [-128, 3]])
    weights = {"scale": np.float32(1), "other": np.float32(2), "zero": np.int8(3), "w": numbers}
    for branch in (True, False):
        assert "uint8" in tuned(parse(text, weights), {"x": numbers, "c": np.array(branch)})


@pytest.mark.parametrize("dtype", TYPES)
def test_subtracting_a_mean_has_an_integer_kernel(dtype):
    net = Network(3, dtype=dtype)
    mean = net.const((np.iinfo(dtype).min + np.array([0, 117, 255])).astype(dtype).reshape(3, 1, 1))
    model = net.model(net.conv(net.layer("Sub", ["x", mean]), 4))
    assert "whole rows" in tuned(model, net.feed())
    assert kernels(model)["QLinearAdd"] == 1


@pytest.mark.parametrize("opset", [14, 18])
@pytest.mark.parametrize(
    ("settings", "shape", "is_kept"),
    [
        ("axis=1, keepdims=0", "n, 64, 64", False),
        ("axis=-3", "n, 1, 64, 64", False),
        ("axis=1, select_last_index=1", "n, 1, 64, 64", True),
        ("axis=3", "n, 21, 64, 1", True),
    ],
)
def test_argmax_over_planes_breaks_ties_the_same_way(settings, shape, is_kept, opset):
    text = f"(uint8[n, 21, 64, 64] x) => (int64[{shape}] y) {{ y = ArgMax<{settings}>(x) }}"
    scores = np.random.default_rng(0).choice(np.uint8([0, 1, 128, 255]), (2, 21, 64, 64))
    tuned(model := parse(text, opset=opset), {"x": scores})
    assert op_counts(model)["ArgMax"] == is_kept


def with_nine_bits(net, shape, rows):
    integers = net.rng.integers(-80, 80, shape)
    integers[1, 0, [row % shape[2] for row in rows], -1] = 165
    return integers


WINDOWS = {
    "size": st.tuples(st.integers(5, 40), st.integers(5, 40)),
    "kernel": st.tuples(st.integers(1, 5), st.integers(1, 5)),
    "stride": st.integers(1, 4),
    "pads": st.lists(st.integers(0, 3), min_size=4, max_size=4),
}


@given(**WINDOWS, rows=st.sets(st.integers(0, 4), min_size=1), count=st.sampled_from([32, 40]))
def test_a_depthwise_layer_of_nine_bits_reads_rows_twice(size, kernel, stride, pads, rows, count):
    net = Network(16, size, np.uint8)
    integers = with_nine_bits(net, (count, 1, *kernel), rows)
    hidden = net.conv(net.conv("x", count), None, kernel, stride, pads, integers)
    model = net.model(net.conv(hidden, 16))
    assert "rows read twice" in tuned(model, net.feed())
    assert weight_types(model)[1] == "int8"
    assert kernels(model)["QLinearConv"] == 3
    assert kernels(model)["Transpose"] <= 2  # At the input and output.


@pytest.mark.parametrize("dtype", TYPES)
@given(**WINDOWS, row=st.integers(0, 4), channels=st.integers(1, 3))
def test_a_first_layer_gives_the_same_integers(dtype, size, kernel, stride, pads, row, channels):
    net = Network(channels, size, dtype)
    integers = with_nine_bits(net, (16, channels, *kernel), [row]) if dtype is np.uint8 else None
    model = net.model(net.conv(net.conv("x", 16, kernel, stride, pads, integers), 16))
    tuned(model, net.feed())
    assert kernels(model)["QLinearConv"] == 2


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("width", "pads"), [(40, [0, 0, 1, 1]), (41, [1, 1, 1, 1])])
@pytest.mark.parametrize(("outputs", "stride"), [(16, 2), (64, 2), (32, 1)])
def test_a_picture_reaches_the_int8_kernel_in_fours(dtype, width, pads, outputs, stride):
    net = Network(3, (40, width), dtype)
    integers = with_nine_bits(net, (outputs, 3, 3, 3), [1]) if dtype is np.uint8 else None
    model = net.model(net.conv(net.conv("x", outputs, (3, 3), stride, pads, integers), 16))
    assert "four bytes at a time" in tuned(model, net.feed())
    assert weight_types(model)[0] == "int8"
