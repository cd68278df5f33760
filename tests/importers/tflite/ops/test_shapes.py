import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal, op_counts

X = normal(2, 1, 6)


@pytest.mark.parametrize(
    ("name", "constants", "options"),
    [
        ("RESHAPE", [[3, -1]], None),
        ("RESHAPE", [], schema.ReshapeOptionsT([4, 3])),
        ("SQUEEZE", [], schema.SqueezeOptionsT()),
        ("SQUEEZE", [], schema.SqueezeOptionsT([-2])),
        ("EXPAND_DIMS", [np.int32(-1)], None),
        ("EXPAND_DIMS", [[1]], None),
        ("TILE", [[2, 3, 1]], None),
        ("BROADCAST_TO", [[3, 2, 4, 6]], None),
        ("ZEROS_LIKE", [], None),
    ],
)
@pytest.mark.parametrize("computed", [False, True])
def test_one_input(name, constants, options, computed):
    inputs, constants = ([X, *constants], []) if computed else ([X], constants)
    net = Net()
    version = 2 if name == "BROADCAST_TO" else 1
    y = net.tensor(shape=[-1] * 4) if name == "EXPAND_DIMS" else None
    net.check(net.op(name, [*map(net.input, inputs), *constants], options, y, version=version))


def test_reshape_to_a_scalar_and_to_nothing():
    check_op("RESHAPE", [normal(1, 1)], options=schema.ReshapeOptionsT([0]))
    check_op("RESHAPE", [normal(2, 0)], [[0, 5]])


@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_shape_and_rank(dynamic):
    net = Net()
    x = net.input(X, dynamic=dynamic)
    options = schema.ShapeOptionsT(schema.TensorType.INT32)
    net.check(net.op("SHAPE", [x], options, np.int32), net.op("RANK", [x], None, np.int32))


@given(st.permutations(range(4)))
def test_transpose(perm):
    check_op("TRANSPOSE", [normal(2, 3, 4, 5)], [perm])


@given(st.integers(-3, 2), st.integers(1, 3))
def test_concatenation_and_pack(axis, count):
    parts = [normal(2, 3, 4, seed=seed) for seed in range(count)]
    check_op("CONCATENATION", parts, options=schema.ConcatenationOptionsT(axis))
    check_op("PACK", parts, options=schema.PackOptionsT(count, axis))


@pytest.mark.parametrize("second", [(0.1, 128), (0.07, 90)])
def test_concatenation_rescales_only_if_it_must(second):
    net = Net()
    parts = [net.input(integers(2, 9, dtype=np.uint8), quant) for quant in ((0.1, 128), second)]
    model = net.check(net.op("CONCATENATION", parts, schema.ConcatenationOptionsT(1)), off_by=1)
    assert ("QuantizeLinear" in op_counts(model)) == (second != (0.1, 128))


@pytest.mark.parametrize(("axis", "count"), [(0, 2), (1, 1), (-1, 6)])
def test_unpack_and_split(axis, count):
    net, outputs = Net(), [np.float32] * count
    x = net.input(X)
    unpacked = net.op("UNPACK", [x], schema.UnpackOptionsT(count, axis), outputs)
    net.check(unpacked, net.op("SPLIT", [np.int32(axis), x], schema.SplitOptionsT(count), outputs))


@pytest.mark.parametrize("sizes", [[1, 2, 3], [2, -1, 1]])
@pytest.mark.parametrize("dynamic", [(), (2,)])
def test_split_v(sizes, dynamic):
    net = Net()
    operands = [net.input(X, dynamic=dynamic), sizes, np.int32(-1)]
    net.check(net.op("SPLIT_V", operands, schema.SplitVOptionsT(3), [np.float32] * 3))


@pytest.mark.parametrize("value", [np.float32(1.5), np.int64(-3), np.True_])
def test_fill(value):
    check_op("FILL", [[2, 3]], [value], outputs=value.dtype)


@pytest.mark.parametrize("bounds", [np.int32([7, -2, -3]), np.float32([0.5, 3, 0.75])])
def test_range(bounds):
    check_op("RANGE", list(bounds))
