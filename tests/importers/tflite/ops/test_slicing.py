import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal

X = normal(4, 5, 4)
bound = st.none() | st.integers(-4, 6)
entry = st.one_of(
    st.builds(slice, bound, bound, st.sampled_from([1, 1, 2, -1, -2])), st.integers(-4, 3)
)
indexing = st.builds(
    lambda entries, others: [*entries, *others],
    st.lists(entry, min_size=1, max_size=3),
    st.lists(st.sampled_from([None, ...]), unique=True),
).flatmap(st.permutations)


def _operands(net, vectors, computed):
    return [net.input(vector) if computed else vector for vector in vectors]


@settings(max_examples=100)
@given(indexing, st.booleans())
def test_strided_slice_is_numpys_indexing(index, computed):
    assume(X[tuple(index)].size)  # LiteRT cannot hand out an empty tensor.
    # It also takes an ellipsis for at least one axis, unlike TensorFlow.
    assume(... not in index or sum(each is not None for each in index) <= X.ndim)

    def mask(test):
        return sum(1 << position for position, each in enumerate(index) if test(each))

    ranges = [each if isinstance(each, slice) else slice(0, 0, 1) for each in index]
    begin = [e if isinstance(e, int) else r.start or 0 for e, r in zip(index, ranges, strict=True)]
    end = [e + 1 if isinstance(e, int) else r.stop or 0 for e, r in zip(index, ranges, strict=True)]
    options = schema.StridedSliceOptionsT(
        beginMask=mask(lambda each: isinstance(each, slice) and each.start is None),
        endMask=mask(lambda each: isinstance(each, slice) and each.stop is None),
        ellipsisMask=mask(lambda each: each is ...),
        newAxisMask=mask(lambda each: each is None),
        shrinkAxisMask=mask(lambda each: isinstance(each, int)),
    )
    net = Net()
    operands = [net.input(X), *_operands(net, [begin, end], computed), [r.step for r in ranges]]
    net.check(net.op("STRIDED_SLICE", operands, options))


def test_strided_slice_with_lengths_for_ends():
    options = schema.StridedSliceOptionsT(offset=True)
    check_op("STRIDED_SLICE", [X, [1, 2, 0]], [[2, 3, 4], [1, 1, 1]], options)


@given(
    st.lists(st.integers(0, 2), min_size=3, max_size=3),
    st.lists(st.sampled_from([-1, 1, 2]), min_size=3, max_size=3),
    st.booleans(),
)
def test_slice(begin, size, computed):
    net = Net()
    net.check(net.op("SLICE", [net.input(X), *_operands(net, [begin, size], computed)]))


@given(st.integers(0, 3), st.integers(0, 2), st.lists(st.integers(1, 3), max_size=2))
def test_gather(axis, batch_dims, picked):
    x, batch_dims = normal(2, 3, 4, 5), min(batch_dims, axis)
    indices = integers(*x.shape[:batch_dims], *picked, dtype=np.int32, low=0, high=1)
    check_op("GATHER", [x, indices], options=schema.GatherOptionsT(axis - 4, batch_dims))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_gather_nd(depth):
    check_op("GATHER_ND", [X, integers(2, 3, depth, dtype=np.int32, low=0, high=3)])


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=3, max_size=3),
    st.sampled_from(["PAD", "PADV2", "REFLECT", "SYMMETRIC"]),
    st.booleans(),
)
def test_pad(amounts, kind, computed):
    net = Net()
    operands = [net.input(X), *_operands(net, [amounts], computed)]
    if kind.startswith("PAD"):
        net.check(net.op(kind, operands + [np.float32(1.5)] * (kind == "PADV2")))
    else:
        options = schema.MirrorPadOptionsT(getattr(schema.MirrorPadMode, kind))
        net.check(net.op("MIRROR_PAD", operands, options))


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -7), (np.uint8, 99), (np.int16, 0)])
def test_quantized_padding_is_the_zero_point(dtype, zero):
    net = Net()
    x = net.input(integers(2, 3, dtype=dtype), quant=(0.1, zero))
    net.check(net.op("PAD", [x, [[1, 0], [1, 2]]]))
