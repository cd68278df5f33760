import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, schema
from tests.importers.tflite.ops.test_control_flow import function
from tests.importers.tflite.ops.test_scatter import indices, numbers, seeds, shapes, types
from tests.support import normal


def per_axis(low, high, count=2):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@pytest.mark.parametrize("name", ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_arithmetic(name):
    check_op(f"STABLEHLO_{name}", [normal(2, 3), normal(2, 3, seed=1)])


@given(shapes, seeds, types)
def test_dilate(shape, seed, dtype):
    factors = indices(len(shape), low=1, below=4, seed=seed)
    check_op("DILATE", [numbers(shape, dtype)], [factors, dtype(7)])


@given(per_axis(-1, 2), per_axis(-1, 2), per_axis(0, 2), types)
def test_pad(low, high, interior, dtype):
    options = schema.StablehloPadOptionsT(low, high, interior)
    check_op("STABLEHLO_PAD", [numbers([3, 4], dtype)], [dtype(7)], options)


@given(per_axis(1, 3), per_axis(1, 3), per_axis(1, 2), st.integers(1, 6))
def test_reduce_window(sizes, strides, dilations, kind):
    is_logical = kind >= schema.ReduceWindowFunction.ALL
    x = normal(5, 7) > 0 if is_logical else normal(5, 7)
    start = np.bool_(kind == schema.ReduceWindowFunction.ALL) if is_logical else np.float32(0.5)
    constants = [start, *map(np.int64, (sizes, strides, dilations))]
    check_op("REDUCE_WINDOW", [x], constants, schema.ReduceWindowOptionsT(kind))


@given(
    per_axis(1, 3),
    per_axis(1, 3),
    per_axis(1, 2),
    per_axis(1, 2),
    per_axis(0, 2, count=4),
    st.sampled_from([("ADD", 0.0), ("MAXIMUM", -9.0), ("MINIMUM", 9.0), ("MULTIPLY", 1.0)]),
)
def test_padded_reduce_window(sizes, strides, base, dilations, padding, combiner):
    net, (name, start) = Net(), combiner
    body = function(net, [0.0, 0.0], lambda g, *pair: g.op(f"STABLEHLO_{name}", pair))
    options = schema.StablehloReduceWindowOptionsT(sizes, strides, base, dilations, padding, body)
    net.check(net.op("STABLEHLO_REDUCE_WINDOW", [net.input(normal(5, 6)), start], options))
