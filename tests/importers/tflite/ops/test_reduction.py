import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal

NAMES = ["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=10)
@given(axes=st.lists(st.integers(-4, 3), max_size=4), keep=st.booleans())
def test_reduce(name, axes, keep):
    x = normal(2, 3, 4, 2)
    x = x > 0 if name in ("REDUCE_ANY", "REDUCE_ALL") else x
    check_op(name, [x], [axes], schema.ReducerOptionsT(keep))


def test_axes_computed_at_run_time():
    net = Net()
    operands = [net.input(normal(2, 3, 4)), net.input([0, -1])]
    net.check(net.op("SUM", operands, schema.ReducerOptionsT(), net.tensor(shape=[-1])))


@pytest.mark.parametrize("name", ["MEAN", "SUM"])
def test_quantized(name):
    net = Net()
    x = net.input(integers(2, 3, 4, 5), quant=(0.05, 3))
    y = net.tensor(np.int8, quant=(0.07, -4))
    net.check(net.op(name, [x, [1, 2]], schema.ReducerOptionsT(), y), off_by=1)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8, np.int32, bool])
@pytest.mark.parametrize(("name", "axis", "index"), [("Max", -1, "INT64"), ("Min", 1, "INT32")])
def test_the_first_of_equals_wins(name, axis, index, dtype):
    x = integers(3, 9, 40, low=0, high=2).astype(dtype)
    options = getattr(schema, f"Arg{name}OptionsT")(getattr(schema.TensorType, index))
    check_op(f"ARG_{name.upper()}", [x], [np.int32(axis)], options, outputs=index)
