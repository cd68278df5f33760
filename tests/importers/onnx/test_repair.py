import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxfit.graph.normalize import arrange
from onnxfit.importers.onnx.repair import repair
from tests.passes.legalize.operator_cases import cases
from tests.support import as_proto, assert_valid, normal, proto, run

HALVES = {"x": np.float16([1.5, -2])}


def read(source):
    model = ir.from_proto(source)
    arrange(model)
    return model


def repaired(source):
    """Repair a model that is really broken, and show that it is then sound with the same ports."""
    with pytest.raises((onnx.checker.ValidationError, onnx.shape_inference.InferenceError)):
        assert_valid(source)
    model = read(source)
    repairs = repair(model)
    assert_valid(model)
    assert as_proto(model).graph.output == source.graph.output
    assert repair(model) == []
    return model, repairs


def test_sound_models_are_left_alone():
    for case in cases():
        model, _ = case.build(constants=False)

        assert repair(model) == [], case.name


@pytest.mark.parametrize(("scale", "size"), [(2, 18), (1 / 3, 3), (7 / 9, 7)])
def test_float16_scales_get_back_the_size_that_they_meant(scale, size):
    text = '(float16[1, 1, 9] x) => (float16[1, 1, ?] y) { [up] y = Resize(x, "", s) }'

    model, (fix,) = repaired(proto(text, {"s": np.float16([1, 1, scale])}))

    assert (fix.node, fix.cause) == ("up", "its input scales is float16, but it must be float32")
    assert run(model, {"x": normal(1, 1, 9).astype(np.float16)})[0].shape == (1, 1, size)


def test_computed_scales_are_cast():
    text = '(float16[2] x, float16[1] s) => (float16[?] y) { y = Resize(x, "", s) }'

    model, _ = repaired(proto(text))

    assert run(model, {**HALVES, "s": np.float16([2])})[0].tolist() == [1.5, 1.5, -2, -2]


def test_inputs_that_disagree_take_the_type_that_the_output_was_given():
    text = "(float16[2] x) => (float16[2] y) <float16[2] a> { [sum] a = Add(x, w)  y = Neg(a) }"

    model, (fix,) = repaired(proto(text, {"w": np.float32([1, 2])}))

    assert fix.cause == "its input B is float32, but its other inputs are float16"
    assert run(model, HALVES)[0].tolist() == [-2.5, 0]


def test_a_cast_that_disagrees_with_its_declared_output():
    text = """(int64[2] i, float16[2] x) => (float16[2] y) <float16[2] f>
        { [cast] f = Cast<to = 1>(i)  y = Mul(f, x) }"""

    model, repairs = repaired(proto(text))

    assert (repairs[0].node, repairs[0].cause) == (
        "cast",
        "it gives float32, but f is declared as float16",
    )
    assert run(model, {"i": np.int64([2, 3]), **HALVES})[0].tolist() == [3, -6]


def test_an_operator_with_no_16_bit_form_runs_between_casts():
    text = """(float16 a, float16 b) => (float16[?] y) { r = Range(a, b, a)  y = Mul(r, a) }"""

    model, repairs = repaired(proto(text))

    assert {fix.node for fix in repairs} == {"Range"}
    assert run(model, {"a": np.array(2, np.float16), "b": np.array(5, np.float16)})[0].tolist() == [
        4,
        8,
    ]


def test_a_generator_that_was_left_in_float32():
    text = """(float16[2] x) => (float16[2] y) <float16[2] ones>
        { s = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(s)  y = Add(x, ones) }"""

    assert run(repaired(proto(text))[0], HALVES)[0].tolist() == [2.5, -1]


def test_an_output_keeps_its_declared_type_and_its_readers():
    text = "(float16[2] x) => (float[2] y, float16[2] z) { [relu] y = Relu(x)  z = Add(y, x) }"

    model, (fix,) = repaired(proto(text))

    assert (fix.node, fix.done) == ("relu", "cast it to float32")
    assert [a.tolist() for a in run(model, HALVES)] == [[1.5, 0], [3, -2]]


def test_branches_come_to_agree():
    text = """(bool c, float16[2] x) => (float16[2] y) { y = If(c) <
        then_branch = a () => (float[2] p) { p = Neg(x) },
        else_branch = b () => (float16[2] q) { q = Abs(x) }> }"""

    model, _ = repaired(proto(text))

    assert run(model, {"c": np.array(True), **HALVES})[0].tolist() == [-1.5, 2]


def test_a_loop_carries_one_type():
    text = """(int64 n, float16[2] x) => (float16[2] y) { y = Loop(n, "", x) <body =
        step (int64 i, bool go, float[2] total) => (bool on, float16[2] next)
        { on = Identity(go)  next = Add(total, x) }> }"""

    model, _ = repaired(proto(text))

    assert run(model, {"n": np.array(2), **HALVES})[0].tolist() == [4.5, -6]


def test_a_sequence_holds_one_type():
    text = """(float[2] w, float16[2] x) => (float[4] y) <seq(float16[2]) s>
        { s = SequenceConstruct(w)  t = SequenceInsert(s, x)
          y = ConcatFromSequence<axis = 0>(t) }"""

    model, _ = repaired(proto(text))

    assert run(model, {"w": np.float32([7, 8]), **HALVES})[0].tolist() == [7, 8, 1.5, -2]


def test_a_narrow_index_is_widened():
    text = "(float16[2] x) => (float16[2, 1] y) { y = Reshape(x, s) }"

    assert run(repaired(proto(text, {"s": np.int32([2, 1])}))[0], HALVES)[0].shape == (2, 1)


def test_missing_opsets_are_imported():
    source = proto(
        """(float[2] x) => (float[2, 1] y)
        { g = com.microsoft.Gelu(x)  y = Unsqueeze<axes = [1]>(g) }"""
    )
    del source.opset_import[:]

    model, repairs = repaired(source)

    assert model.opset_imports == {"com.microsoft": 1, "": 12}
    assert len(repairs) == 2


def test_what_no_cast_can_repair_is_not_guessed():
    model = read(proto("(float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }"))

    assert repair(model) == []
    assert len(model.graph) == 1
