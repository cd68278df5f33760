import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfit
from onnxfit.passes.manager import Context
from onnxfit.passes.prepare import prepare
from onnxfit.targets import load_profile
from tests.passes.ort_cpu.networks import IS_X86, Network, kernels, tuned
from tests.support import as_proto, normal, op_counts, parse, proto, run

PRELU = "(float[n, 16, 5, 5] x) => (float[n, 16, 5, 5] y) { y = PRelu(x, slope) }"


def test_other_targets_are_left_alone():
    model = parse(PRELU, {"slope": normal(16, 1, 1)})
    prepare(model, Context(load_profile("generic")))
    assert op_counts(model) == {"PRelu": 1}


def test_a_model_with_nothing_to_gain_gets_no_note():
    net = Network(16)
    assert tuned(net.model(net.conv("x", 32)), net.feed()) == ""


def test_a_conversion_tunes_verifies_and_says_so():
    result = onnxfit.convert(proto(PRELU, {"slope": normal(16, 1, 1)}), target="cpu")
    assert "PRelu" not in op_counts(result.model)
    assert result.evidence == "ran"
    assert any("Tuned for the CPU" in note for note in result.notes)


@pytest.mark.parametrize("opset", [7, 11, 18])
@pytest.mark.parametrize("shape", [(16, 1, 1), (1, 16, 1, 1), (1,), (16, 5, 5)])
def test_prelu_takes_slopes_of_any_sign_and_size(shape, opset):
    model = parse(PRELU, {"slope": normal(*shape, std=2)}, opset)
    tuned(model, {"x": normal(2, 16, 5, 5)})
    assert "PRelu" not in op_counts(model)


def residual_network(counts, activation):
    """Blocks whose shortcuts gain channels of zeros, as in MediaPipe's models."""
    net = Network(16)
    x = net.conv("x", counts[0])
    for count in counts[1:]:
        pads = net.const(np.array([0, 0, 0, 0, 0, count - net.channels[x], 0, 0]))
        shortcut = net.layer("Pad", [x], pads, channels=count)
        x = net.layer("Add", [net.conv(net.conv(x, kernel=(3, 3)), count), shortcut])
        slopes = [net.const(normal(count, 1, 1))] * (activation == "PRelu")
        x = net.layer(activation, [x], *slopes)
    return net, net.conv(x, 16)


@pytest.mark.parametrize("activation", ["Relu", "PRelu"])
def test_a_residual_network_stays_in_the_blocked_layout(activation):
    net, output = residual_network([24, 28, 32, 42], activation)
    tuned(model := net.model(output), net.feed())
    assert op_counts(model)["Conv"] == 9  # One is added, for the only shortcut that still grows.
    if IS_X86:
        found = kernels(model)
        assert set(found) - {"Relu"} == {"Conv", "Pad", "ReorderInput", "ReorderOutput"}
        assert (found["Pad"], found["ReorderInput"], found["ReorderOutput"]) == (1, 2, 2)


@given(
    st.lists(st.integers(6, 40), min_size=2, max_size=4).map(sorted),
    st.sampled_from(["Relu", "PRelu", "Sigmoid", "HardSigmoid", "Tanh", "Softmax<axis=1>"]),
)
def test_added_channels_never_reach_a_result(counts, activation):
    net, output = residual_network(counts, activation)
    tuned(net.model(output), net.feed())


@pytest.mark.parametrize("opset", [10, 13, 18])
def test_padded_channels_pass_through_pools_and_resizes(opset):
    net = Network(16)
    x = net.layer("MaxPool<kernel_shape=[2, 2], strides=[2, 2]>", [net.conv("x", 24)])
    if opset == 10:
        x = net.layer("Resize", [x], net.const(np.float32([1, 1, 2, 2])))
    else:
        x = net.layer("Resize", [x], '""', '""', net.const(np.array([2, 24, 8, 8])))
    assert "whole blocks" in tuned(net.model(net.conv(x, 16), opset=opset), net.feed())


@pytest.mark.parametrize("count", [9, 18, 24])
@pytest.mark.parametrize("activation", ["Tanh", "Relu"])
def test_added_channels_make_no_nan_of_an_infinity(count, activation):
    net = Network(16)
    x = net.layer(
        "AveragePool<kernel_shape=[2, 2]>", [net.layer(activation, [net.conv("x", count)])]
    )
    positive = net.const(np.abs(normal(16, count, 1, 1)))
    model = net.model(net.layer("Conv", [x], positive, channels=16))
    feed = net.feed()
    assert "whole blocks" in tuned(model, feed)
    feed["x"][0, 0, 3, 3] = np.inf
    assert not np.isnan(run(model, feed, optimise=True)[0]).any()


def test_a_conversion_is_right_on_holes_and_on_no_images():
    net = Network(8, (40, 40))
    heights = net.conv("x", 1, (7, 7))
    larger = net.layer(
        'Resize<mode="linear">', [heights], '""', net.const(np.float32([1, 1, 3, 3]))
    )
    source = as_proto(net.model(larger))
    result = onnxfit.convert(source, target="cpu", precision="fp16")
    assert op_counts(result.model)["If"] == 2
    (x := net.feed()["x"])[0, 0, 9, 9] = np.nan
    for feed in ({"x": x}, {"x": x[:0]}):
        np.testing.assert_allclose(
            run(result.model, feed, True)[0], run(source, feed)[0], atol=0.01
        )


def test_channels_that_an_output_shows_are_not_padded():
    net = Network(16)
    pooled = net.layer("MaxPool<kernel_shape=[2, 2]>", [net.conv("x", 24)])
    assert tuned(net.model(net.conv(pooled, 16), pooled), net.feed()) == ""


@given(
    size=st.tuples(st.integers(40, 50), st.integers(40, 50)),
    kernel=st.tuples(st.integers(5, 7), st.integers(5, 9)),
    outputs=st.integers(1, 2),
    stride=st.integers(1, 2),
    pads=st.lists(st.integers(0, 3), min_size=4, max_size=4),
    activation=st.sampled_from(["Relu", "Sigmoid", "Identity"]),
)
def test_thin_convolutions_compute_tiles(size, kernel, outputs, stride, pads, activation):
    net = Network(8, size)
    output = net.layer(activation, [net.conv("x", outputs, kernel, stride, pads)])
    assert "several pixels" in tuned(model := net.model(output), net.feed())
    assert kernels(model)["Gather"] == 0  # The runtime builds the larger kernel when it loads.


def test_a_thin_convolution_does_not_grow_the_file():
    net = Network(8, (64, 64))
    model = net.model(net.conv("x", 4, (3, 39)))
    before = as_proto(model).ByteSize()
    assert "several pixels" in tuned(model, net.feed())
    assert as_proto(model).ByteSize() < 1.4 * before


@pytest.mark.parametrize("shape", ["2, 9, 11, 3", "n, h, w, 3"])
@pytest.mark.parametrize("settings", ["strides=[2, 3], pads=[0, 1, 2, 1]", "kernel_shape=[3, 4]"])
def test_a_picture_is_read_without_a_transpose(shape, settings):
    text = f"""(float[{shape}] x) => (float[?, ?, ?, ?] y) {{
        t = Transpose<perm=[0, 3, 1, 2]>(x)  y = Conv<{settings}>(t, w) }}"""
    model = parse(text, {"w": normal(16, 3, 3, 4)})
    tuned(model, {"x": normal(2, 9, 11, 3)})
    assert "Transpose" not in op_counts(model)


@given(
    mode=st.sampled_from(["linear", "cubic"]),
    mapping=st.sampled_from(["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]),
    scales=st.tuples(st.floats(2, 5, width=32), st.floats(2, 5, width=32)),
    by_size=st.booleans(),
    perm=st.sampled_from([[0, 1, 2, 3], [0, 2, 3, 1], [1, 0, 2, 3]]),
)
def test_enlarging_by_matrices_keeps_the_coordinates(mode, mapping, scales, by_size, perm):
    text = f"""(float[{2 if by_size or perm[0] else "n"}, 3, 5, 7] x) => (float[?, ?, ?, ?] y) {{
        r = Resize<mode="{mode}", coordinate_transformation_mode="{mapping}">
            (x, "", {'"", sizes' if by_size else "scales"})
        y = Transpose<perm={perm}>(r) }}"""
    sizes = np.array([2, 3, int(5 * scales[0]), int(7 * scales[1])])
    model = parse(text, {"scales": np.float32([1, 1, *scales]), "sizes": sizes})
    tuned(model, {"x": normal(2, 3, 5, 7)})
    assert "Resize" not in kernels(model)  # It is only in the branch for what is not finite.
    assert op_counts(model)["MatMul"] == 2


@pytest.mark.parametrize(
    ("channels", "size", "mode"), [(16, 8, "linear"), (3, 100, "linear"), (3, 8, "nearest")]
)
def test_a_resize_that_is_fast_already_stays(channels, size, mode):
    net = Network(channels, (size, size))
    output = net.layer(f'Resize<mode="{mode}">', ["x"], '""', net.const(np.float32([1, 1, 2, 2])))
    assert tuned(net.model(output), net.feed()) == ""


@pytest.mark.parametrize(
    ("axes", "keep", "pools"), [([2, 3], 1, 1), ([-1, 2], 0, 1), ([1, 2], 1, 0)]
)
def test_a_mean_over_the_image_is_a_pool(axes, keep, pools):
    shape = "?, ?, ?, ?" if keep else "?, ?"
    text = (
        f"(float[n, 4, 3, 5] x) => (float[{shape}] y) {{ y = ReduceMean<keepdims={keep}>(x, a) }}"
    )
    tuned(model := parse(text, {"a": axes}), {"x": normal(1, 4, 3, 5)})
    assert op_counts(model)["GlobalAveragePool"] == pools


def test_gelu_becomes_one_kernel():
    text = """(float[n, 8] given) => (float[n, 8] z) {
        x = Neg(given)  square = Mul(x, x)  cube = Mul(square, x)
        a = Mul(cube, cubic)  b = Add(x, a)
        c = Mul(b, slope)  d = Tanh(c)  e = Add(d, one)  f = Mul(e, half)  y = Mul(x, f)
        z = Neg(y) }"""
    numbers = {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "one": 1, "half": 0.5}
    model = parse(text, {name: np.float32(number) for name, number in numbers.items()})
    tuned(model, {"given": normal(4, 8)})
    assert kernels(model) == {"FastGelu": 1, "Neg": 2}


@pytest.mark.parametrize("zero", [0, 7])
def test_integer_weights_of_a_float_layer_are_dequantised_once(zero):
    text = """(float[n, 32, 4, 4] x) => (float[n, 16, 2, 2] y) {
        w = DequantizeLinear<axis=0>(stored, scales, zeros)  y = Conv(x, w) }"""
    stored = normal(16, 32, 3, 3, std=30).astype(np.int8)
    weights = {"stored": stored, "scales": abs(normal(16)), "zeros": np.full(16, zero, np.int8)}
    tuned(model := parse(text, weights), {"x": normal(1, 32, 4, 4)})
    assert not {"DequantizeLinear", "Cast", "Mul"} & set(kernels(model))
    assert as_proto(model).ByteSize() < 1.3 * stored.nbytes


def enlarged(net, x, settings, sizes):
    if sizes:
        target = ['""', '""', net.const(np.array([16, 20]))]
        return net.layer(f"Resize<{settings}, axes=[2, 3]>", [x], *target)
    return net.layer(f"Resize<{settings}>", [x], '""', net.const(np.float32([1, 1, 2, 2.5])))


@pytest.mark.parametrize("sizes", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        'mode="nearest"',
        'mode="linear"',
        'mode="linear", coordinate_transformation_mode="align_corners"',
        'mode="cubic", exclude_outside=1',
    ],
)
def test_a_pointwise_layer_goes_before_an_enlargement(settings, sizes):
    net = Network(32)
    model = net.model(net.conv(enlarged(net, "x", settings, sizes), 16))
    assert "before enlarging" in tuned(model, net.feed())


@pytest.mark.parametrize(
    "layer",
    [{"outputs": 48}, {"kernel": (3, 3)}, {"stride": 2}, {"pads": [1, 0, 0, 0]}, {"outputs": None}],
)
def test_other_layers_stay_after_an_enlargement(layer):
    net = Network(32)
    x = enlarged(net, "x", 'mode="linear"', sizes=False)
    model = net.model(net.conv(x, **{"outputs": 16} | layer))
    assert "before enlarging" not in tuned(model, net.feed())


@pytest.mark.parametrize("order", [1, -1])
def test_a_pooled_branch_is_convolved_once_for_all_pixels(order):
    text = f"""(float[2, 32, 9, 9] x) => (float[2, 16, 9, 9] y) {{
        mean = GlobalAveragePool(x)  spread = Resize<mode="linear">(mean, "", "", sizes)
        both = Concat<axis=1>({", ".join(["spread", "x"][::order])})  y = Conv(both, w, bias) }}"""
    weights = {"sizes": [2, 32, 9, 9], "w": normal(16, 64, 1, 1), "bias": normal(16)}
    assert "before enlarging" in tuned(model := parse(text, weights), {"x": normal(2, 32, 9, 9)})
    assert "Concat" not in op_counts(model)
