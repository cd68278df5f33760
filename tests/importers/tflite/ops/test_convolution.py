import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import REFERENCE, Net, check_op, integers, schema
from tests.support import normal, op_counts

small, side = st.integers(1, 3), st.integers(7, 12)
padding, activation = st.integers(0, 1), st.integers(0, 3)


@given(
    st.tuples(small, side, side),
    st.tuples(small, small),
    st.tuples(st.integers(1, 4), small),
    st.tuples(small, small),
    padding,
    activation,
    st.sampled_from(["dense", "grouped", "depthwise"]),
    st.booleans(),
)
def test_conv_2d(size, kernel, strides, dilations, padding, activation, kind, dynamic):
    net = Net()
    x = net.input(normal(*size, 4), dynamic=(0, 1, 2) if dynamic else ())
    if kind == "depthwise":
        options = schema.DepthwiseConv2DOptionsT(padding, *strides, 2, activation, *dilations)
        y = net.op("DEPTHWISE_CONV_2D", [x, normal(1, *kernel, 8), normal(8)], options)
    else:
        options = schema.Conv2DOptionsT(padding, *strides, activation, *dilations)
        weights = normal(6, *kernel, 4 if kind == "dense" else 2)
        y = net.op("CONV_2D", [x, weights, normal(6)], options)
    other = normal(2, size[1] + 1, size[2] + 2, 4)
    net.check(y, steps=[net.feed, [other]] if dynamic else None)


@given(st.tuples(small, small, small), st.tuples(small, small, small), small, padding, activation)
def test_conv_3d(kernel, strides, dilation, padding, activation):
    options = schema.Conv3DOptionsT(padding, *strides, activation, 1, dilation, 1)
    check_op("CONV_3D", [normal(2, 5, 8, 7, 2)], [normal(*kernel, 2, 3), normal(3)], options)


def _input_size(size, kernel, stride, padding):
    return -(-size // stride) if padding == schema.Padding.SAME else (size - kernel) // stride + 1


@given(
    st.tuples(side, side),
    st.tuples(st.integers(1, 4), small),
    st.tuples(small, small),
    padding,
    activation,
    st.booleans(),
)
def test_transpose_conv(size, kernel, strides, padding, activation, computed):
    net = Net()
    given = map(_input_size, size, kernel, strides, [padding] * 2, strict=True)
    x = net.input(normal(2, *given, 3), dynamic=(1, 2) if computed else ())
    shape = net.input([2, *size, 5]) if computed else [2, *size, 5]
    options = schema.TransposeConvOptionsT(padding, *strides[::-1], activation)
    net.check(
        net.op("TRANSPOSE_CONV", [shape, normal(5, *kernel, 3), x, normal(5)], options, np.float32)
    )


@given(small, small, padding)
def test_conv_3d_transpose(kernel, stride, padding):
    net = Net()
    given = [_input_size(size, kernel, stride, padding) for size in (4, 5, 6)]
    operands = [[1, 4, 5, 6, 3], normal(*[kernel] * 3, 3, 2), net.input(normal(1, *given, 2))]
    options = schema.Conv3DOptionsT(padding, stride, stride, stride)
    net.check(
        net.op("CONV_3D_TRANSPOSE", [*operands, normal(3)], options, np.float32), kernels=REFERENCE
    )


@given(st.lists(small, max_size=3), st.booleans(), st.booleans(), activation, st.booleans())
def test_fully_connected(leading, keep, has_bias, activation, dynamic):
    net = Net()
    x = net.input(normal(*leading, 4), dynamic=(0,) if dynamic and leading else ())
    options = schema.FullyConnectedOptionsT(activation, keepNumDims=keep)
    bias = normal(5) if has_bias else None
    net.check(net.op("FULLY_CONNECTED", [x, normal(5, 4), bias], options))


def test_fully_connected_cuts_any_input_into_rows():
    options = schema.FullyConnectedOptionsT()
    check_op("FULLY_CONNECTED", [normal(2, 3, 4)], [normal(5, 6), normal(5)], options)


@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
def test_batch_matmul(adj_x, adj_y):
    x, y = normal(2, 1, 3, 4), normal(3, 4, 5)
    operands = [np.swapaxes(a, -1, -2) if adj else a for a, adj in ((x, adj_x), (y, adj_y))]
    check_op("BATCH_MATMUL", operands, options=schema.BatchMatMulOptionsT(adj_x, adj_y))


@pytest.mark.parametrize(("rows", "stored"), [((2, 3), 2), ((3,), 3)])
def test_a_stack_of_one_matrix_is_stored_as_a_matrix_if_the_rank_allows(rows, stored):
    options = schema.BatchMatMulOptionsT(adjY=True)
    model = check_op("BATCH_MATMUL", [normal(*rows, 4)], [normal(1, 5, 4)], options)
    (product,) = (node for node in model.graph if node.op_type == "MatMul")
    assert len(product.inputs[1].shape) == stored


@pytest.mark.parametrize("result", [np.int8, np.int32])
def test_quantized_batch_matmul(result):
    net = Net()
    x, y = net.input(integers(2, 3, 4), (0.01, 0)), net.const(integers(5, 4), (0.02, 0))
    z = net.tensor(result, quant=(0.03, 0))
    net.check(net.op("BATCH_MATMUL", [x, y], schema.BatchMatMulOptionsT(adjY=True), z), off_by=1)


def test_weights_are_not_transposed_at_run_time():
    options = schema.Conv2DOptionsT(strideW=1, strideH=1)
    model = check_op("CONV_2D", [normal(1, 5, 5, 16)], [normal(32, 3, 3, 16), normal(32)], options)
    assert op_counts(model) == {"Transpose": 2, "Conv": 1}
