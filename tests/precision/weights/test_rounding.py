import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.precision.weights import rounding
from onnxfit.precision.weights.formats import Format
from onnxfit.precision.weights.rounding import Inputs, Moments, round_matrix
from tests.support import normal, relative_error

INT4, INT8 = Format(4, 32, True, ir.DataType.FLOAT16), Format(8, 0, False, ir.DataType.FLOAT)


def inputs_of(rows):
    (moments := Moments(rows.shape[1])).add(rows)
    return Inputs(list(moments.means()))


def error_on(rows, matrix, rounded):
    return relative_error(rows @ rounded.real().T, rows @ matrix.T)


@given(
    st.integers(1, 40),
    st.integers(16, 100),
    st.sampled_from([INT4, INT8, Format(4, 32, False, ir.DataType.FLOAT)]),
    st.sampled_from([0.0, 0.01, 1.0, 1e3]),
    st.booleans(),
)
def test_codes_fit_their_bits_and_stay_near_the_weights(rows, depth, format, std, compensates):
    matrix = normal(rows, depth, std=std)
    rounded, errors = round_matrix(
        matrix, format, inputs_of(normal(50, depth)), compensates=compensates
    )
    assert max(rounded.codes.max(), rounded.zeros.max()) < 2**format.bits
    assert np.array_equal(rounded.scales, rounded.scales.astype(format.scale_type.numpy()))
    assert rounded.scales.min() >= np.finfo(format.scale_type.numpy()).tiny
    assert relative_error(rounded.real(), matrix) < 4 / 2**format.bits
    assert np.isfinite(errors).all()


@pytest.mark.parametrize("format", [INT4, INT8])
@pytest.mark.parametrize("stretch", [2048, 96])
def test_errors_are_made_up_for_on_unseen_rows(format, stretch, monkeypatch):
    monkeypatch.setattr(rounding, "STRETCH", stretch)
    mix, matrix = normal(12, 256), normal(64, 256)
    seen, unseen = (normal(2000, 12, seed=n) @ mix + normal(2000, 256, seed=n) / 4 for n in (1, 2))
    nearest, _ = round_matrix(matrix, format, None, compensates=False)
    better, _ = round_matrix(matrix, format, inputs_of(seen), compensates=True)
    assert error_on(unseen, matrix, better) < 0.6 * error_on(unseen, matrix, nearest)


def test_scales_serve_the_inputs_that_carry_most():
    rows, matrix = normal(500, 64), normal(64, 64)
    rows[:, ::8] /= 100
    matrix[:, ::8] *= 4
    plain, _ = round_matrix(matrix, INT4, None, compensates=False)
    aware, _ = round_matrix(matrix, INT4, inputs_of(rows), compensates=False)
    assert error_on(rows, matrix, aware) < 0.95 * error_on(rows, matrix, plain)


def test_inputs_that_slept_through_the_samples_do_not_pay_for_the_others():
    seen, unseen, matrix = normal(500, 8) @ normal(8, 128), normal(500, 128), normal(64, 128)
    seen[:, 48:] *= 1e-4
    nearest, _ = round_matrix(matrix, INT8, None, compensates=False)
    better, _ = round_matrix(matrix, INT8, inputs_of(seen), compensates=True)
    assert error_on(unseen, matrix, better) < 1.3 * error_on(unseen, matrix, nearest)
