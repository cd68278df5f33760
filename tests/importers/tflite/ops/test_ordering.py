import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, schema
from tests.importers.tflite.ops.test_scatter import indices, numbers, seeds, shapes, types

any_type = st.sampled_from([np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64])


def with_ties(shape, dtype, seed):
    return indices(*shape, below=3, seed=seed).astype(dtype)


@given(shapes, any_type, seeds, st.booleans())
def test_top_k(shape, dtype, seed, is_fed):
    operands = [with_ties([*shape, 9], dtype, seed), np.int32(seed % 9 + 1)]
    check_op("TOPK_V2", operands[: 1 + is_fed], operands[1 + is_fed :], None, [dtype, np.int32])


@given(st.integers(1, 9), any_type, seeds)
def test_unique_keeps_the_order_of_first_sight(count, dtype, seed):
    options = schema.UniqueOptionsT(schema.TensorType.INT32)
    check_op("UNIQUE", [with_ties([count], dtype, seed)], [], options, [dtype, np.int32])


@given(shapes, st.sampled_from([bool, np.float32, np.int32]), seeds)
def test_where(shape, dtype, seed):
    x = with_ties(shape, dtype, seed)
    x.flat[-1] = 1  # LiteRT's Python interface cannot return an empty tensor.
    check_op("WHERE", [x], outputs=np.int64)


@given(shapes, st.sampled_from([np.float32, np.float64, np.int32, np.int64]), seeds)
def test_bucketize(shape, dtype, seed):
    options = schema.BucketizeOptionsT([-2.5, 0.0, 1.0, 3.0])
    check_op("BUCKETIZE", [numbers(shape, np.int32, seed).astype(dtype)], [], options, np.int32)


@given(shapes, st.integers(-1, 3), st.sampled_from([np.float32, np.int32, np.bool_]), seeds)
def test_one_hot_ignores_indices_out_of_range(shape, axis, dtype, seed):
    x, options = indices(*shape, low=-2, below=5, seed=seed), schema.OneHotOptionsT()
    options.axis = min(axis, len(shape))
    check_op("ONE_HOT", [x], [np.int32(3), dtype(5), dtype(0)], options, dtype)


@given(shapes, st.integers(-1, 0), types, st.booleans(), st.booleans())
def test_cumsum(shape, axis, dtype, exclusive, reverse):
    options = schema.CumsumOptionsT(exclusive, reverse)
    check_op("CUMSUM", [numbers(shape, dtype)], [np.int32(axis)], options)


@given(shapes, st.sampled_from([[0], [-1], [0, 1]]), any_type)
def test_reverse(shape, axes, dtype):
    check_op("REVERSE_V2", [with_ties([3, *shape], dtype, 0)], [axes])


@given(st.permutations(range(3)), types, seeds)
def test_reverse_sequence(axes, dtype, seed):
    shape, (time, batch, _) = (3, 4, 2), axes
    lengths = indices(shape[batch], below=shape[time] + 1, seed=seed)
    options = schema.ReverseSequenceOptionsT(time, batch)
    check_op("REVERSE_SEQUENCE", [numbers(shape, dtype), lengths], [], options)


@pytest.mark.parametrize(
    ("one", "other"), [([2, 1, 3], [4, 1]), ([1], [5, 0]), ([3, 3], [3, 3]), ([], [2])]
)
def test_broadcast_args(one, other):
    net = Net()
    net.check(net.op("BROADCAST_ARGS", [net.input(one), net.input(other)]))
