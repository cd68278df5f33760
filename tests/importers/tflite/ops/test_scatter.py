import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfit
from tests.importers.tflite.flatbuffer import Net, check_op, integers
from tests.support import normal, run

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3)
seeds = st.integers(0, 99)
types = st.sampled_from([np.float32, np.int32])


def numbers(shape, dtype=np.float32, seed=0):
    return normal(*shape, std=4, seed=seed).astype(dtype)


def indices(*shape, below, low=0, seed=0):
    return integers(*shape, dtype=np.int32, low=low, high=np.subtract(below, 1), seed=seed)


@given(shapes, seeds, types)
def test_segment_sum(shape, seed, dtype):
    segments = np.cumsum([0, *indices(shape[0] - 1, below=2, seed=seed)], dtype=np.int32)
    check_op("SEGMENT_SUM", [numbers(shape, dtype), segments])


@pytest.mark.parametrize("kind", ["SUM", "PROD", "MAX", "MIN"])
@given(shapes, st.integers(1, 2), seeds, types)
def test_unsorted_segments_may_be_empty_or_negative(kind, shape, depth, seed, dtype):
    segments = indices(*shape[:depth], low=-2, below=3, seed=seed)
    # An empty segment holds the type's limit, beside which any tolerance would be too wide.
    x = numbers(shape, np.int32).astype(dtype)
    check_op(f"UNSORTED_SEGMENT_{kind}", [x, segments], [[4]], tolerance=0)


@given(shapes, shapes, st.integers(1, 3), seeds, types, st.booleans())
def test_scatter_nd_adds_repeats(shape, batch, depth, seed, dtype, is_fed):
    depth = min(depth, len(shape))
    places = indices(*batch, depth, below=shape[:depth], seed=seed)
    operands = [places, numbers([*batch, *shape[depth:]], dtype), shape]
    check_op("SCATTER_ND", operands[: 2 + is_fed], operands[2 + is_fed :], outputs=dtype)


@pytest.mark.parametrize(
    ("places", "shape", "values"),
    [
        (2, [4], 1.5),
        ([0, 3], [5], [1.0, 2.0]),
        ([[0, 1], [2, 0]], [3, 2], 7.0),
        (np.int64([[0, 1, 1]]), np.int64([1, 2, 3]), np.int8([5])),
    ],
)
def test_sparse_to_dense(places, shape, values):
    dtype = getattr(values, "dtype", np.dtype(np.float32))
    check_op("SPARSE_TO_DENSE", [places, shape, values], [dtype.type(-1)], outputs=dtype)


@given(shapes, seeds, st.sampled_from([np.float32, np.int8, bool]), st.booleans())
def test_dynamic_update_slice_clamps_its_start(shape, seed, dtype, is_dynamic):
    part = indices(len(shape), low=1, below=np.add(shape, 1), seed=seed).tolist()
    net = Net()
    operands = [
        net.input(numbers(shape, dtype), dynamic=[0] * is_dynamic),
        net.input(numbers(part, dtype, seed=1), dynamic=[0] * is_dynamic),
        net.input(indices(len(shape), low=-1, below=5, seed=seed)),
    ]
    net.check(net.op("DYNAMIC_UPDATE_SLICE", operands))


@given(shapes, types, st.booleans())
def test_matrix_diag(shape, dtype, is_dynamic):
    net = Net()
    x = net.input(numbers(shape, dtype), dynamic=range(3 * is_dynamic))
    net.check(net.op("MATRIX_DIAG", [x]))


@given(shapes, st.integers(1, 4), types)
def test_matrix_set_diag(shape, columns, dtype):
    diagonal = numbers([*shape[:-1], min(shape[-1], columns)], dtype)
    check_op("MATRIX_SET_DIAG", [numbers([*shape, columns], dtype), diagonal])


def test_segments_still_run_at_half_precision(tmp_path):
    net, x = Net(), normal(4, 3)
    net.returns(net.op("UNSORTED_SEGMENT_SUM", [net.input(x, name="x"), [0, 1, 0, 1], [2]]))
    source, output = net.save(tmp_path / "net.tflite"), tmp_path / "net.onnx"
    onnxfit.convert(source, output, precision="fp16", verify=False)
    np.testing.assert_allclose(run(output, {"x": x})[0], x[:2] + x[2:], atol=1e-2)
