"""Every way in which a file can store weights."""

import itertools
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.graph.tensors import MappedTensor
from onnxfit.importers.tflite import translate_tflite
from tests.importers.tflite.flatbuffer import (
    REFERENCE,
    XNNPACK,
    Net,
    assert_close,
    integers,
    run_steps,
    schema,
)
from tests.support import as_proto, normal

LAYERS = {  # The weights' shape, the axis of their outputs, and the options.
    "CONV_2D": ((6, 3, 3, 4), 0, schema.Conv2DOptionsT(0, 2, 1, 1)),
    "DEPTHWISE_CONV_2D": ((1, 3, 3, 8), 3, schema.DepthwiseConv2DOptionsT(0, 1, 2, 2, 3)),
    "FULLY_CONNECTED": ((6, 4), 0, schema.FullyConnectedOptionsT(1, keepNumDims=True)),
    "TRANSPOSE_CONV": ((6, 3, 3, 4), 0, schema.TransposeConvOptionsT(0, 2, 2)),
}


def layer(net, name, x, weights, bias, output=np.float32):
    operands = [[1, 10, 12, 6], weights, x] if name == "TRANSPOSE_CONV" else [x, weights]
    return net.op(name, [*operands, bias], LAYERS[name][2], output)


def quantized_layer(net, name, dtype):
    shape, axis, _ = LAYERS[name]
    scale, zero = {np.uint8: (0.02, 110), np.int8: (0.02, -9), np.int16: (1e-4, 0)}[dtype]
    x = net.input(integers(1, 5, 6, 4, dtype=dtype), quant=(scale, zero))
    if dtype is np.uint8:
        scales = np.float32(0.004)
        weights = net.const(integers(*shape, dtype=dtype), quant=(scales, 131))
    else:
        scales = np.linspace(0.002, 0.006, shape[axis], dtype=np.float32)
        weights = net.const(integers(*shape, low=-63, high=63), quant=(scales, 0, axis))
    bias = (normal(shape[axis]) / (scale * scales)).astype(np.int64 if zero == 0 else np.int32)
    bias = net.const(bias, quant=(scale * scales, 0))
    return layer(net, name, x, weights, bias, net.tensor(dtype, quant=(scale * 2, zero)))


def stored_types(model):
    return {value.dtype for value in model.graph.initializers.values() if value.shape.rank() > 1}


def fused(model, folder):
    """Count the operators that ONNX Runtime is left with."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    ort.InferenceSession(as_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.mark.parametrize("name", LAYERS)
def test_float16_weights_stay_float16(name):
    net, (shape, axis, _) = Net(), LAYERS[name]
    weights, bias = (
        net.op("DEQUANTIZE", [array.astype(np.float16)], outputs=net.tensor(shape=array.shape))
        for array in (normal(*shape), normal(shape[axis]))
    )
    model = net.check(layer(net, name, net.input(normal(1, 5, 6, 4)), weights, bias))
    assert stored_types(model) == {ir.DataType.FLOAT16}


@pytest.mark.parametrize(
    ("name", "dtype"), list(itertools.product(LAYERS, [np.uint8, np.int8, np.int16]))
)
def test_quantized(name, dtype):
    net = Net()
    model = net.check(quantized_layer(net, name, dtype), kernels=REFERENCE, off_by=1)
    assert model.opset_imports[""] == (21 if dtype is np.int16 else 18)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("CONV_2D", "QLinearConv"),
        ("DEPTHWISE_CONV_2D", "QLinearConv"),
        ("FULLY_CONNECTED", "QGemm"),
    ],
)
def test_onnx_runtime_fuses_quantized_layers(name, kernel, tmp_path):
    net = Net()
    net.returns(quantized_layer(net, name, np.uint8))
    assert fused(net.translate().model, tmp_path)[kernel] == 1


def test_a_bias_too_large_for_32_bits():
    net = Net()
    x = net.input(integers(1, 5, 6, 4, dtype=np.int16), quant=(1e-4, 0))
    weights = net.const(integers(6, 3, 3, 4, low=-127), quant=([1e-6] * 6, 0, 0))
    bias = net.const(np.arange(1, 7) * 2**32, quant=([1e-10] * 6, 0))
    y = layer(net, "CONV_2D", x, weights, bias, net.tensor(np.int16, quant=(1e-4, 0)))
    net.check(y, kernels=REFERENCE, off_by=1)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_dynamic_range(name):
    net, (shape, axis, _) = Net(), LAYERS[name]
    scales = np.linspace(0.002, 0.006, shape[axis])
    weights = net.const(integers(*shape, low=-127), quant=(scales, 0, axis))
    y = layer(net, name, net.input(normal(1, 5, 6, 4)), weights, normal(shape[axis]))
    # LiteRT rounds the activations to 8 bits on the way in, which the import has no need to.
    assert stored_types(net.check(y, tolerance=2e-2)) == {ir.DataType.INT8}


def test_dynamic_range_weights_that_are_labelled_unsigned():
    net = Net()
    weights = net.const(integers(6, 4, low=-127).view(np.uint8), quant=(0.01, 0))
    y = layer(net, "FULLY_CONNECTED", net.input(normal(3, 4)), weights, normal(6))
    net.check(y, tolerance=2e-2)


def packed(nibbles):
    flat = nibbles.ravel().view(np.uint8) & 15
    return flat[::2] | flat[1::2] << 4


def test_per_channel_int4():
    net, nibbles = Net(), integers(6, 3, 3, 4, low=-7, high=7)
    x = net.input(integers(1, 5, 6, 4), quant=(0.02, 3))
    weights = net.const(packed(nibbles), ([0.05] * 6, 0, 0), "INT4", nibbles.shape)
    bias = net.const(np.arange(6, dtype=np.int32), quant=([1e-3] * 6, 0))
    y = layer(net, "CONV_2D", x, weights, bias, net.tensor(np.int8, quant=(0.05, 0)))
    assert stored_types(net.check(y, off_by=1)) == {ir.DataType.INT4}


def test_blockwise_int4(tmp_path):
    net, nibbles = Net(), integers(16, 64, low=-8, high=7)
    scales = net.const(np.abs(normal(16, 2)).astype(np.float16))
    weights = net.const(packed(nibbles), dtype="INT4", shape=nibbles.shape)
    net.graph.tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, 32),
    )
    operands = [net.input(normal(3, 64)), weights, None]
    y = net.op("FULLY_CONNECTED", operands, schema.FullyConnectedOptionsT())
    model = net.check(y, kernels=XNNPACK, tolerance=2e-2)
    assert fused(model, tmp_path) == {"MatMulNBits": 1}


def _indices(values):
    return schema.SparseIndexVector.Int32Vector, schema.Int32VectorT(values)


@given(st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_sparse(block_rows, block_columns, by_column):
    net, order = Net(), [1, 0] if by_column else [0, 1]
    present = normal(3, 4).transpose(order) > 0
    values = normal(int(present.sum()), block_rows, block_columns)
    starts, columns = [0, *present.sum(1).cumsum()], present.nonzero()[1].tolist()
    levels = [
        schema.DimensionMetadataT(0, len(present)),
        schema.DimensionMetadataT(1, 0, *_indices(starts), *_indices(columns)),
        schema.DimensionMetadataT(0, block_rows),
        schema.DimensionMetadataT(0, block_columns),
    ]
    shape = (3 * block_rows, 4 * block_columns)
    sparsity = schema.SparsityParametersT([*order, 2, 3], [0, 1], levels)
    dense = net.op("DENSIFY", [net.const(values, shape=shape, sparsity=sparsity)])
    net.check(net.op("ADD", [net.input(normal(*shape)), dense]))


def test_tied_weights_are_stored_once():
    net = Net()
    first = net.const(normal(40, 40))
    second = net.tensor(shape=(40, 40), buffer=net.graph.tensors[first].buffer)
    y = net.op("ADD", [net.op("MUL", [net.input(normal(40, 40)), first]), second])
    assert len(net.check(y).graph.initializers) == 1


def test_weights_after_the_flatbuffer_stay_in_the_file(tmp_path):
    """Models of over 2 GB are laid out like this."""
    net, weights, offset = Net(), normal(40, 40), 4096
    net.returns(net.op("ADD", [net.input(normal(40)), weights]))
    net.model.buffers[1] = schema.BufferT(offset=offset, size=weights.nbytes)
    path = tmp_path / "large.tflite"
    path.write_bytes(net.content().ljust(offset, b"\0") + weights.tobytes())
    model = translate_tflite(path).model
    (stored,) = model.graph.initializers.values()
    assert isinstance(stored.const_value, MappedTensor)
    assert_close(run_steps(model, [net.feed])[0][0], net.feed[0] + weights)
