import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.importers.tflite.ops.test_scatter import indices, seeds, shapes
from tests.support import normal, op_counts

ROWS = np.int32([4, 0, 4, 2])


@given(shapes)
def test_float_embeddings(shape):
    check_op("EMBEDDING_LOOKUP", [ROWS], [normal(5, *shape)], outputs=np.float32)


@pytest.mark.parametrize("scale", [0.1, [0.1, 0.2, 0.3, 0.4, 0.5]], ids=["tensor", "row"])
@pytest.mark.parametrize(("dtype", "width"), [("INT8", 8), ("UINT8", 8), ("INT4", 4), ("INT2", 2)])
def test_only_the_rows_that_are_read_are_decoded(scale, dtype, width):
    net = Net()
    table = net.const(integers(5, width), quant=(scale, 0), dtype=dtype, shape=[5, 8])
    model = net.check(net.op("EMBEDDING_LOOKUP", [net.input(ROWS), table], None, np.float32))
    assert "DequantizeLinear" not in op_counts(model)


def test_blockwise_embeddings():
    net = Net()
    table = net.const(integers(5, 32), dtype="INT4", shape=[5, 64])
    scales = net.const(np.abs(normal(5, 2)).astype(np.float16))
    net.graph.tensors[table].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, 32),
    )
    net.check(net.op("EMBEDDING_LOOKUP", [net.input(ROWS), table], None, np.float32))


def test_quantised_embeddings_stay_quantised():
    net = Net()
    table, y = net.const(integers(5, 3), quant=(0.1, 0)), net.tensor(np.int8, quant=(0.1, 0))
    net.check(net.op("EMBEDDING_LOOKUP", [net.input(ROWS), table], None, y))


@given(shapes, st.integers(0, 2), seeds)
def test_sparse_embeddings(shape, combiner, seed):
    shape = [*shape, 3]
    places = np.argwhere(indices(*shape, below=2, seed=seed) | np.eye(1, 3, dtype=bool)[0])
    places = places[places[:, 0] != 1].astype(np.int32)  # Some buckets stay empty.
    count = len(places)
    operands = [indices(count, below=5), places, shape, np.abs(normal(count)) + 0.1]
    options = schema.EmbeddingLookupSparseOptionsT(combiner)
    check_op("EMBEDDING_LOOKUP_SPARSE", operands, [normal(5, 2, 2)], options, np.float32)


@pytest.mark.parametrize("table", [normal(3), normal(3, 2), np.array([b"a", b"bc", b"d"])])
def test_hashtable_lookup(table):
    operands = [[-4, 0, 1234], table]
    check_op("HASHTABLE_LOOKUP", [[1234, 7, -4, 0]], operands, None, [table.dtype, np.uint8])
