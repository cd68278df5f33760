import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal, op_counts

pair = st.tuples(st.integers(1, 4), st.integers(1, 4))
stored = st.sampled_from([(np.int8, -20), (np.uint8, 100), (np.int16, 0)])


@settings(max_examples=60)
@given(
    st.sampled_from(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"]),
    st.tuples(st.integers(4, 9), st.integers(4, 9)),
    pair,
    pair,
    st.integers(0, 1),
    st.integers(0, 3),
    st.booleans(),
)
def test_pool(name, size, kernel, strides, padding, activation, dynamic):
    net = Net()
    x = net.input(normal(2, *size, 3), dynamic=(1, 2) if dynamic else ())
    net.check(net.op(name, [x], schema.Pool2DOptionsT(padding, *strides, *kernel, activation)))


@given(st.sampled_from(["AVERAGE_POOL_2D", "MAX_POOL_2D"]), pair, pair, st.integers(0, 1), stored)
def test_quantized_pool(name, kernel, strides, padding, stored):
    net, (dtype, zero_point) = Net(), stored
    x = net.input(integers(1, 7, 6, 3, dtype=dtype), quant=(0.1, zero_point))
    net.check(net.op(name, [x], schema.Pool2DOptionsT(padding, *strides, *kernel, 1)), off_by=1)


def test_an_average_of_the_whole_image_is_global():
    options = schema.Pool2DOptionsT(schema.Padding.VALID, 2, 2, 4, 3)
    model = check_op("AVERAGE_POOL_2D", [normal(1, 3, 4, 2)], options=options)
    assert op_counts(model)["GlobalAveragePool"] == 1
