import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.simplify.checks import feed_for, simplified
from tests.support import normal, op_counts, relative_error, run

NUMBERS = {"zero": [0], "two": [2], "four": [4], "nothing": np.zeros(0, np.float32)}


def to_constant_size(shape, size, opset, settings="", feeds=None):
    text = f"""(float[{shape}] x) => (y) {{
        shape = Shape(x)
        outer = Slice(shape, zero, two)
        sizes = Concat<axis=0>(outer, size)
        y = Resize{settings}(x, nothing, nothing, sizes)
    }}"""
    return simplified(text, {**NUMBERS, "size": size}, opset, feeds)


@pytest.mark.parametrize("shape", ["1, 3, 5, 7", "n, 3, 5, 7", "n, 3, h, w", "n, c, h, 7"])
def test_a_constant_size_is_one_node_with_no_unused_input(shape):
    (node,) = to_constant_size(shape, [9, 4], 18, '<mode="linear">').graph
    assert node.inputs[1] is None
    assert sum(value is not None for value in node.inputs) == 2


@pytest.mark.parametrize("opset", [11, 13])
def test_below_opset_18_scales_serve_for_a_static_image(opset):
    model = to_constant_size("n, 3, 7, 6", [10, 3], opset, '<mode="linear">')
    assert op_counts(model) == {"Resize": 1}


def test_below_opset_18_a_dynamic_image_keeps_its_computed_size():
    assert op_counts(to_constant_size("n, 3, h, w", [9, 4], 13))["Shape"] == 1


@settings(max_examples=300)
@given(
    st.integers(1, 48),
    st.integers(1, 48),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.sampled_from(["nearest", "nearest", "linear", "cubic"]),
    st.sampled_from([13, 18]),
)
def test_no_other_size_or_pixel_is_picked(given, wanted, coordinates, rounding, mode, opset):
    chosen = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"'
    attributes = f'<{chosen}, nearest_mode="{rounding}">'
    model = to_constant_size(f"n, 1, 2, {given}", [4, wanted], opset, attributes)
    assert opset < 18 or op_counts(model) == {"Resize": 1}


def scaled(shape, factors, feeds=None):
    text = f"""(float[{shape}] x) => (y) {{
        shape = Shape(x)
        real = Cast<to=1>(shape)
        product = Mul(real, factors)
        whole = Floor(product)
        sizes = Cast<to=7>(whole)
        y = Resize<mode="linear">(x, , , sizes)
    }}"""
    return op_counts(simplified(text, {"factors": np.float32(factors)}, feeds=feeds))


def test_a_whole_factor_is_a_scale_at_any_size():
    assert scaled("n, 3, h, w", [1, 1, 2, 3]) == {"Resize": 1}


def test_a_fraction_of_a_static_size_is_a_constant_size():
    assert scaled("n, 3, 5, 7", [1, 1, 1.5, 0.7]) == {"Resize": 1}


def test_a_fraction_of_a_dynamic_size_is_no_scale():
    # Half of 5 is 2, and resizing to 2 samples other points than scaling by a half does.
    assert scaled("n, 3, h, w", [1, 1, 0.5, 0.5], [{"x": normal(1, 3, 5, 7)}])["Floor"] == 1


QUANTIZED = "q{0} = QuantizeLinear({1}, step, middle)  {0} = DequantizeLinear(q{0}, step, middle)"
TO_FIRST, TO_LAST = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"


@pytest.mark.parametrize(
    ("image", "before", "after", "measures"),
    [
        ("h, w", f"a = {TO_FIRST}(x)", f"y = {TO_LAST}(b)", False),
        ("6, 6", f"a = {TO_FIRST}(x)", f"y = {TO_LAST}(b)  z = Neg(b)", False),
        ("h, w", f"a = {TO_FIRST}(x)", f"y = {TO_LAST}(b)  z = Neg(b)", True),
        (
            "h, w",
            f"t = {TO_FIRST}(x) {QUANTIZED.format('d', 't')} w = DequantizeLinear(small, step)"
            f" c = Conv(d, w) {QUANTIZED.format('a', 'c')}",
            f"{QUANTIZED.format('e', 'b')} f = Conv(e, w) {QUANTIZED.format('y', 'f')}",
            True,
        ),
    ],
)
def test_onnx_runtime_can_still_optimise_the_result(image, before, after, measures):
    text = f"""(float[n, {image}, 3] x) => ({"y, z" if "z =" in after else "y"}) {{
        {before}
        shape = Shape(a)
        outer = Slice(shape, zero, two)
        sizes = Concat<axis=0>(outer, size)
        b = Resize<mode="linear">(a, , , sizes)
        {after}
    }}"""
    numbers = {"size": [5, 7], "step": np.float32(0.1), "middle": np.uint8(128)}
    model = simplified(text, {**NUMBERS, **numbers, "small": np.full((3, 3, 1, 1), 6, np.int8)})
    assert ("Shape" in op_counts(model)) == measures
    feed = feed_for(model)
    assert (
        relative_error(run(model, feed, optimise=True)[0], run(model, feed)[0]) < 0.1
    )  # Integer kernels truncate.
