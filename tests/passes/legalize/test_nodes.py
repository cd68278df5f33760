import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import UnsupportedError
from onnxfit.graph.groups import is_grouped
from onnxfit.passes.legalize import legalize, misfits
from onnxfit.passes.legalize.integer_ranges import Ranges
from onnxfit.targets import load_profile
from onnxfit.targets.document import parse_profile
from tests.support import as_proto, assert_valid, normal, op_counts, parse, run

GREATER = "(int32[4] a, int32[4] b) => (bool[4] y) { [compare] y = Greater(a, b) }"
NEAR_TIES = {"a": np.int32([2049, 2048, 2**24 + 1, -7]), "b": np.int32([2048, 2049, 2**24, -7])}


def target(operators, settings=""):
    return parse_profile(f'format = 1\nname = "chip"\n{settings}\n[operators]\n{operators}', "chip")


FLOATS_ONLY = 'Greater = "float32"\nCast = true\nAdd = true\nArgMax = true'


def fitted(text, profile, feed, weights=None, opset=18, **options):
    """Legalise a model, and show that it then fits and gives the same answers."""
    model = parse(text, weights, opset)
    expected = run(model, feed)
    changes = legalize(model, profile, **options)
    assert_valid(model)
    for actual, wanted in zip(run(model, feed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-6, strict=True)
    assert [misfit for misfit in misfits(model, profile) if not misfit.harmless] == []
    return model, changes


def cast_targets(model):
    return [node.outputs[0].dtype for node in model.graph if node.op_type == "Cast"]


def test_a_model_that_fits_is_left_as_it_is():
    for name in ("generic", "cpu", "cuda", "webgpu", "openvino"):
        model = parse(GREATER)
        before = as_proto(model)

        assert legalize(model, load_profile(name)) == []
        assert as_proto(model) == before


def test_a_lowering_comes_before_a_cast():
    profile = target('Greater = "int64"\nCast = true\nMax = true\nEqual = true\nNot = true')

    model, changes = fitted(GREATER, profile, NEAR_TIES)

    assert op_counts(model) == {"Max": 1, "Equal": 1, "Not": 1}
    assert changes == ["Greater on int32, 1 node: lowered to Equal, Max, Not."]


@pytest.mark.parametrize(("kind", "dtype"), [("int64", "INT64"), ("float64", "DOUBLE")])
def test_a_wider_type_is_the_last_resort(kind, dtype):
    model, _ = fitted(GREATER, target(f'Greater = "float32 {kind}"\nCast = true'), NEAR_TIES)

    assert cast_targets(model) == [ir.DataType[dtype]] * 2


def test_an_integer_is_never_cast_to_a_float_that_cannot_hold_it():
    model = parse(GREATER)
    before = as_proto(model)

    with pytest.raises(UnsupportedError, match="compare: chip lacks Greater on int32"):
        legalize(model, target(FLOATS_ONLY))
    assert as_proto(model) == before


@pytest.mark.parametrize(("limit", "fits"), [(2045, True), (2046, False)])
def test_bounds_from_shapes_and_constants_decide_whether_a_cast_is_lossless(limit, fits):
    text = """(float[5, 3] x) => (bool[1, 3] y)
        { i = ArgMax(x)  j = Add(i, offset)  y = Greater(j, offset) }"""
    weights, feed = {"offset": np.int64(limit - 2)}, {"x": normal(5, 3)}
    rounding = target(FLOATS_ONLY, "rounds_float32 = true")

    fitted(text, target(FLOATS_ONLY), feed, weights)
    if fits:
        fitted(text, rounding, feed, weights)
    else:
        with pytest.raises(UnsupportedError, match="no type that it has is proven"):
            legalize(parse(text, weights), rounding)


def test_arithmetic_that_wraps_goes_to_a_wider_integer_and_never_to_a_float():
    text = "(int8[2] a) => (int8[2] y) { y = Add(a, a) }"

    fitted(text, target('Add = "float32 int32"\nCast = true'), {"a": np.int8([100, -100])})
    with pytest.raises(UnsupportedError):
        legalize(parse(text), target('Add = "float32"\nCast = true'))


def test_indices_fit_any_type_that_spans_their_table():
    text = "(int64[2] i) => (float[2, 3] y) { y = Gather(table, i) }"
    profile = target('Gather = { Tind = "int32" }\nCast = true')

    model, _ = fitted(text, profile, {"i": np.int64([-5, 4])}, {"table": normal(5, 3)})

    assert cast_targets(model) == [ir.DataType.INT32]


STEPS = ["Add(v, c)", "Sub(c, v)", "Mul(v, v)", "Mul(v, c)", "Neg(v)", "Abs(v)", "Div(v, c)"]
STEPS += ["Mod(v, c)", "Max(v, c)", "Min(v, c)", "Clip(v, c)", "CumSum(v, zero)", "Sign(v)"]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from([-9, 3, 70000]))
def test_no_value_leaves_its_bounds(steps, number):
    nodes = [
        f"v{i + 1} = {step.replace('v,', f'v{i},').replace('v)', f'v{i})')}"
        for i, step in enumerate(steps)
    ]
    text = (
        f"(int8[256] x) => (int32[256] v{len(steps)}) {{ v0 = Cast<to = 6>(x) {' '.join(nodes)} }}"
    )
    model = parse(text, {"c": np.int32(number), "zero": np.int64(0)})

    (values,) = run(model, {"x": np.arange(-128, 128, dtype=np.int8)})

    low, high = Ranges().of(model.graph.outputs[0])
    assert low <= values.min() <= values.max() <= high


def test_bounds_follow_a_long_chain_without_recursion():
    nodes = " ".join(f"v{i + 1} = Add(v{i}, one)" for i in range(3000))
    text = f"(bool[1] x) => (int64[1] v3000) {{ v0 = Cast<to = 7>(x) {nodes} }}"

    assert Ranges().of(parse(text, {"one": np.int64(1)}).graph.outputs[0]) == (3000, 3001)


def test_a_float_node_is_left_to_the_planner_if_there_is_one():
    text = "(float16[2] x) => (float16[2] y) { y = Tanh(x) }"
    profile = target('Tanh = "float32"\nCast = true')

    assert legalize(parse(text), profile) == []
    model, _ = fitted(text, profile, {"x": np.float16([0.5, 2])}, planned=False)
    assert cast_targets(model) == [ir.DataType.FLOAT, ir.DataType.FLOAT16]


def test_a_function_body_serves_as_a_lowering_inside_a_branch():
    text = """(bool c, float[3] x) => (float[3] y) { y = If(c) <
        then_branch = a () => (float[3] p) { p = Mish(x) },
        else_branch = b () => (float[3] q) { q = Identity(x) }> }"""
    profile = target("Mish = false", "accepts_unlisted = true")

    model, _ = fitted(text, profile, {"c": np.array(True), "x": normal(3)})

    assert op_counts(model).keys() == {"If", "Softplus", "Tanh", "Mul", "Identity"}


def test_a_scan_is_unrolled_with_its_axes_directions_and_captures():
    text = """(float[3] start, float[3, 4] x) => (float[3] last, float[3, 4] y) {
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[3] total, float[3] row) => (float[3] next, float[3] out) {
                half = Constant<value_float = 0.5>()  less = Mul(total, half)
                next = Add(less, row)  sum = Add(next, start)  out = Abs(sum) }> }"""

    model, _ = fitted(text, load_profile("myriad"), {"start": normal(3), "x": normal(3, 4)})

    assert op_counts(model)["Max"] == 4


def test_one_error_lists_every_node_and_names_the_flag_for_dynamic_shapes():
    model = parse(
        """(float[n] x) => (float[n] y)
        { [first] a = Asin(x)  [second] b = Asin(a)  [third] y = Acos(b) }""",
        opset=13,
    )

    with pytest.raises(UnsupportedError) as refusal:
        legalize(model, load_profile("myriad"))

    for line in ("--shape x=SIZE", "first, second: myriad lacks Asin", "third: myriad lacks Acos"):
        assert line in str(refusal.value)


def test_cpu_gets_a_kernel_for_what_the_runtime_refuses():
    model = parse("(bool[2] c, int16[2] a) => (int16[2] y) { n = Neg(a)  y = Where(c, a, n) }")

    assert [misfit.node for misfit in misfits(model, load_profile("cpu"))] == ["Where"]
    legalize(model, load_profile("cpu"))
    assert run(model, {"c": np.array([True, False]), "a": np.int16([3, 4])})[0].tolist() == [3, -4]


def test_cpu_runs_float16_by_itself_and_bfloat16_not_at_all():
    text = "({0}[2, 2] x) => ({0}[2, 2] y) {{ y = MatMul(x, x) }}"

    assert misfits(parse(text.format("float16")), load_profile("cpu")) == []
    (misfit,) = misfits(parse(text.format("bfloat16")), load_profile("cpu"))
    assert "--precision" in misfit.fix


@pytest.mark.parametrize("name", ["cuda", "webgpu"])
def test_shape_arithmetic_and_absent_kernels_stay_on_the_cpu(name):
    text = """(float[n, 2, 2] x) => (float[n] y, int64[3] z)
        { [determinant] y = Det(x)  s = Shape(x)  m = Mul(s, s)  z = Sign(m) }"""

    model, changes = fitted(text, load_profile(name), {"x": normal(3, 2, 2)})

    assert op_counts(model) == {"Det": 1, "Shape": 1, "Mul": 1, "Sign": 1}
    assert changes == [f"{name} leaves to the CPU: Det on float32."]
    assert [(m.node, m.harmless) for m in misfits(model, load_profile(name))] == [
        ("determinant", True)
    ]


def test_a_user_s_own_operator_is_left_to_a_runtime_that_can_load_it():
    model = parse("(float[2] x) => (float[2] y) { y = mine.Op(x) }", opset=13, domains={"mine": 1})

    assert legalize(model, load_profile("cpu")) == []
    with pytest.raises(UnsupportedError, match=r"myriad lacks mine\.Op"):
        legalize(model, load_profile("myriad"))


def test_misfits_give_a_cause_and_a_fix_and_change_nothing():
    model = parse(GREATER.replace("[4] a", "[n] a"))
    before = as_proto(model)

    shape, opset, kernel, port = misfits(model, load_profile("myriad"))

    assert (shape.node, kernel.node, port.node) == ("a", "compare", "y")
    assert "--shape a=" in shape.fix
    assert "opset 18" in opset.cause
    assert kernel.cause == "myriad lacks Greater on int32"
    assert "lowered to Equal, Max, Not" in kernel.fix
    assert as_proto(model) == before


def test_negative_indices_are_counted_from_the_front_where_they_must_be():
    text = """(float[5, 3] x, int64[2] i) => (float[2] y)
        { rows = Gather(x, i)  y = Gather<axis = 1>(rows, last) }"""
    feed = {"x": normal(5, 3), "i": np.int64([-5, 4])}

    model, _ = fitted(text, load_profile("myriad"), feed, {"last": np.int64(-1)})

    first, second = (node.inputs[1] for node in model.graph if node.op_type == "Gather")
    model.graph.outputs[0] = first
    assert run(model, feed)[0].tolist() == [0, 4]
    assert second.const_value.numpy() == 2


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Clip(q, low, high)",
        "y = Pad(q, pads)",
        "y = Concat<axis=0>(q, q)",
        "y, rest = Split(q, sizes)",
        "d = DequantizeLinear(q, step, zero)  c = Clip(d, least, most)"
        " y = QuantizeLinear(c, step, low)",
    ],
)
def test_bytes_are_put_between_quantisers_with_their_own_grid(nodes):
    text = f"(float[6] x) => (int8[?] y) {{ q = QuantizeLinear(x, step, zero)  {nodes} }}"
    weights = {"step": np.float32(0.02), "zero": np.int8(9), "low": np.int8(-20), "pads": [1, 2]}
    weights |= {"high": np.int8(40), "sizes": [2, 4]}
    weights |= {"least": np.float32(-0.31), "most": np.float32(0.47)}

    model, _ = fitted(text, load_profile("qnn"), {"x": normal(6)}, weights)

    assert all(map(is_grouped, model.graph))
    assert "Clip" not in op_counts(model)
    scales = [node.inputs[1] for node in model.graph if node.op_type.endswith("Linear")]
    assert {scale.const_value.numpy().item() for scale in scales} == {np.float32(0.02).item()}


@pytest.mark.parametrize("name", ["opencv", "tensorrt"])
def test_lowered_steps_are_moved_about_without_their_zero_point(name):
    text = """(float[n, 3] x, int8[n, 2] given) => (float[?, n] y, int8[n, 5] joined) {
        q = QuantizeLinear(x, step, zero)  joined = Concat<axis=1>(q, given)
        c = Clip(joined, least)  t = Transpose(c)  y = DequantizeLinear(t, step, zero) }"""
    weights = {"step": np.float32(0.02), "zero": np.int8(-100), "least": np.int8(-120)}
    feed = {"x": normal(7, 3, std=3), "given": normal(7, 2, std=99).astype(np.int8)}

    model, _ = fitted(text, load_profile(name), feed, weights)

    assert (op_counts(model)["Add"], op_counts(model)["Sub"]) == (1, 1)  # At the int8 ports.
