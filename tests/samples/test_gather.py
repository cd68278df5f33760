"""Sizes, branches and refusals of generated samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import InputError, UsageError, VerificationError
from tests.samples.trial import i64, trial
from tests.support import normal

ADD = "(float[batch,L] a, float[batch,L] b) => (float[batch,L] y) { y = Add(a, b) }"


def choice(inputs, test):
    return f"""(float[1,N] x, {inputs}) => (float[1,N] y) {{
        {test}
        y = If(yes) <
            then_branch = first () => (float[1,N] t) {{ t = Abs(x) }},
            else_branch = second () => (float[1,N] e) {{ size = Abs(x) e = Neg(size) }}
        >
    }}"""


def branches_taken(result):
    return {bool(steps[0]["y"].sum() > 0) for steps in result.outputs.values()}


def test_samples_differ_in_batch_length_and_content_and_repeat_exactly():
    result = trial(ADD)
    (one, short), (two, long) = result.shapes("a")
    assert (one, two) == (1, 2) and short < long
    assert [sample.label for sample in result.samples] == ["generated, seed 0", "generated, seed 1"]
    assert all(sample.generated for sample in result.samples)
    first, second = result.values("a")
    assert not np.array_equal(first[0], second[0, :short])
    assert np.array_equal(first, trial(ADD).values("a")[0])


@given(st.lists(st.sampled_from([2, 3]), min_size=1, max_size=5))
def test_sizes_divide_by_the_strides_so_that_a_skip_fits(strides):
    pools = "\n".join(
        f"h{at + 1} = MaxPool<kernel_shape=[{step},{step}], strides=[{step},{step}]>(h{at})"
        for at, step in enumerate(strides)
    )
    text = f"""(float[N,3,H,W] h0) => (float[N,3,H,W] y) {{
        {pools}
        large = Resize(h{len(strides)}, "", scales)
        y = Add(h0, large)
    }}"""
    factor = np.prod(strides)
    assert trial(text, {"scales": np.float32([1, 1, factor, factor])}).refused == 0


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 4)), min_size=1, max_size=3))
def test_lengths_outlast_the_kernels(layers):
    body = "\n".join(
        f"h{at + 1} = Conv<strides=[{step}]>(h{at}, w{at})" for at, (_, step) in enumerate(layers)
    )
    weights = {f"w{at}": normal(2, 2, size) for at, (size, _) in enumerate(layers)}
    result = trial(f"(float[?,?,?] h0) => (float[?,?,?] h{len(layers)}) {{ {body} }}", weights)
    assert result.refused == 0


def test_weights_fix_the_sizes_that_the_ports_leave_open():
    text = """(float[?,?,?] x, float[] free) => (float[?,?,?] y, float[] z) {
        turned = Transpose<perm=[0,2,1]>(x)
        y = MatMul(turned, w)
        z = MatMul(free, w)
    }"""
    result = trial(text, {"w": normal(7, 2)})
    assert result.refused == 0
    assert result.shapes("x")[0][1] == result.shapes("free")[0][-1] == 7


def test_a_table_of_positions_fixes_an_images_size_and_not_the_text_beside_it():
    text = """(float[N,C,H,W] x, int64[N,L] ids) => (float[N,25,4] y, float[N,L,4] words) {
        words = Gather(vocabulary, ids)
        patches = Conv<strides=[8,8]>(x, w)
        flat = Reshape(patches, shape)
        tokens = Transpose<perm=[0,2,1]>(flat)
        y = Add(tokens, table)
    }"""
    weights = {"w": normal(4, 3, 8, 8), "shape": i64(0, 4, -1), "table": normal(1, 25, 4)}
    result = trial(text, weights | {"vocabulary": normal(9, 4)})
    assert result.shapes("ids") == [(1, 12), (2, 19)]
    assert result.shapes("x") == [(1, 3, 40, 40), (2, 3, 40, 40)] and result.refused == 0


def test_unnamed_dimensions_are_made_to_agree():
    result = trial("(float[?,?] a, float[?,?] b) => (float[?,?] y) { y = MatMul(a, b) }")
    assert result.shapes("a")[0][1] == result.shapes("b")[0][0] > 1


def test_a_batch_that_is_refused_falls_back_to_one():
    text = "(float[N,4] x) => (float[4] y) { y = Reshape(x, shape) }"
    assert trial(text, {"shape": i64(4)}).shapes("x") == [(1, 4), (1, 4)]


@pytest.mark.parametrize("shapes", [{"a": [3, 5]}, {"[ab]": [3, 5]}, {"batch": 3, "L": 5}])
def test_given_sizes_hold_for_every_input_that_shares_them(shapes):
    assert trial(ADD, sample_shape=shapes).shapes("b") == [(3, 5), (3, 5)]


@pytest.mark.parametrize("shapes", [{"c": [1, 2]}, {"a": [5]}, {"a": [1, -2]}, {"L": -1}])
def test_a_sample_shape_must_fit(shapes):
    with pytest.raises(UsageError, match="--sample-shape"):
        trial(ADD, sample_shape=shapes)


def test_when_nothing_runs_the_message_has_the_reason_and_the_cures():
    text, weights = "(float[N] x) => (float[7,11] y) { y = Reshape(x, s) }", {"s": i64(7, 11)}
    with pytest.raises(VerificationError, match=r"(?s)Reshape.*--data.*--shape.*--sample-shape"):
        trial(text, weights)
    assert trial(text, weights, sample_shape={"N": 77}).refused == 0


def test_a_huge_input_is_not_made():
    with pytest.raises(InputError, match="--no-verify"):
        trial("(float[100000,100000] x) => (float[100000,100000] y) { y = Relu(x) }")


def test_a_model_with_no_input_gets_one_empty_sample():
    result = trial("() => (float[2] y) { y = Relu(w) }", {"w": normal(2)})
    assert [sample.steps() for sample in result.samples] == [[{}]]


@pytest.mark.parametrize(
    ("inputs", "test"),
    [
        ("bool a", "yes = Identity(a)"),
        ("int64[1] a", "no = Cast<to=9>(a) yes = Not(no)"),
        ("int64 a", "yes = Equal(a, seven)"),
        ("int64 a", "yes = Greater(a, seven)"),
        ("int64 a", "twice = Add(a, seven) yes = LessOrEqual(seven, twice)"),
        ("bool a, bool b", "no = Not(b) yes = And(a, no)"),
    ],
)
@pytest.mark.parametrize("data", [(), {"x": normal(1, 3)}])
def test_both_branches_are_taken(inputs, test, data):
    result = trial(choice(inputs, test), {"seven": np.int64(7)}, data=data)
    assert branches_taken(result) == {True, False}
    assert all(sample.generated == (not data) for sample in result.samples)


def test_the_other_sample_rate_is_a_real_one():
    result = trial(choice("int64 a", "yes = Equal(a, rate)"), {"rate": np.int64(16000)})
    assert result.values("a") == [16000, 8000]
    assert result.samples[1].label == "generated, seed 1, a=8000"


def test_a_flag_that_the_user_sets_is_left_alone():
    result = trial(choice("bool a", "yes = Identity(a)"), data={"x": normal(1, 3), "a": True})
    assert branches_taken(result) == {True}


def test_many_samples_share_the_branches_between_them():
    result = trial(choice("bool a", "yes = Identity(a)"), data=[{"x": normal(1, 3)}] * 4)
    assert result.values("a") == [False, True, False, True]


def test_a_branch_that_refuses_the_users_sizes_gets_a_generated_sample():
    text = """(float[1,N] x, bool a) => (float[?,?] y) {
        y = If(a) <
            then_branch = first () => (float[?,?] t) { t = Reshape(x, pairs) },
            else_branch = second () => (float[?,?] e) { e = Neg(x) }
        >
    }"""
    result = trial(text, {"pairs": i64(-1, 2)}, data={"x": normal(1, 3)})
    assert [sample.generated for sample in result.samples] == [False, True]
    assert result.values("a") == [False, True]
