import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.verify.runnable import skip_transposes
from onnxfit.verify.simulate import simulate
from tests.support import normal, parse, relative_error, run

SQUARE = "(float16[8] x) => (float16[8] y) { square = Mul(x, x) y = Div(square, x) }"


def test_overflow_that_a_cpu_hides_shows():
    model, x = parse(SQUARE), np.full(8, 1000, np.float16)
    assert np.all(run(model, {"x": x})[0] == 1000)
    simulate(model)
    assert np.all(np.isinf(run(model, {"x": x.astype(np.float32)})[0]))


@given(
    st.lists(st.sampled_from(["Add", "Sub", "Mul", "Div"]), min_size=1, max_size=6),
    st.integers(0, 99),
)
def test_arithmetic_equals_numpy_bit_for_bit(steps, seed):
    lines = [f"v{n + 1} = {step}(v{n}, k)" for n, step in enumerate(steps)]
    k, x = (normal(32, std=40, seed=seed + n).astype(np.float16) for n in range(2))
    model = parse(
        f"(float16[32] v0) => (float16[32] v{len(steps)}) {{ {' '.join(lines)} }}", {"k": k}
    )
    simulate(model)
    expected = x
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    with np.errstate(all="ignore"):
        for step in steps:
            expected = functions[step](expected, k)
    np.testing.assert_array_equal(run(model, {"v0": x.astype(np.float32)})[0], expected)


def test_a_device_with_no_float32_rounds_that_too():
    model = parse(SQUARE.replace("float16", "float"))
    simulate(model, rounds_float32=True)
    assert np.all(np.isinf(run(model, {"x": np.full(8, 1000, np.float32)})[0]))


def test_a_tied_embedding_is_multiplied_as_it_lies():
    text = """(float[2,3,8] x) => (float[2,3,5] y) {
        t = Transpose(table) same = Cast<to=1>(t) y = MatMul(x, same)
    }"""
    model, feed = parse(text, {"table": normal(5, 8)}), {"x": normal(2, 3, 8)}
    (wanted,) = run(model, feed)
    skip_transposes(model)
    assert [node.op_type for node in model.graph] == ["FusedMatMul"]
    np.testing.assert_allclose(run(model, feed)[0], wanted, rtol=1e-5, atol=1e-6)


def test_simulated_sums_are_as_far_off_as_real_ones():
    x, w = (normal(*shape, seed=1).astype(np.float16) for shape in ((16, 1024), (1024, 32)))
    model = parse("(float16[16,1024] x) => (float16[16,32] y) { y = MatMul(x, w) }", {"w": w})
    simulate(model, sums=True)
    real, exact = np.zeros((16, 32), np.float16), x.astype(np.float32) @ w.astype(np.float32)
    for column, row in zip(x.T, w, strict=True):
        real += np.outer(column, row)
    simulated = relative_error(run(model, {"x": x.astype(np.float32)})[0], exact)
    assert simulated == pytest.approx(relative_error(real, exact), rel=0.25)
