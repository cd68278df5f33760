import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, schema
from tests.importers.tflite.ops.test_control_flow import function
from tests.importers.tflite.ops.test_scatter import indices, seeds
from tests.support import normal

SHAPE = (4, 3, 2)


@st.composite
def windows(draw, lowest=0):
    """Draw index vectors, their axis, the axes that they index, and a window with its layout."""
    indexed = draw(st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True))
    sizes = [draw(st.sampled_from([1, size - 1, size])) for size in SHAPE]
    dropped = [axis for axis, size in enumerate(sizes) if size == 1 and draw(st.booleans())]
    count = 5 - len(dropped)
    window_axes = sorted(draw(st.permutations(range(count)))[: count - 2])
    vector_axis = draw(st.integers(0, 2))
    vectors = indices(2, 3, len(indexed), low=lowest, below=5, seed=draw(seeds))
    vectors = np.ascontiguousarray(np.moveaxis(vectors, -1, vector_axis))
    return vectors, vector_axis, indexed, sizes, dropped, window_axes


@given(windows())
def test_gather(drawn):
    vectors, vector_axis, indexed, sizes, dropped, window_axes = drawn
    options = schema.StablehloGatherOptionsT(window_axes, dropped, indexed, vector_axis, sizes)
    net = Net()
    y = net.tensor(np.float32, [-1] * (2 + len(window_axes)))  # LiteRT takes the rank from here.
    net.check(
        net.op("STABLEHLO_GATHER", [net.input(normal(*SHAPE)), net.input(vectors)], options, y)
    )


@given(windows(lowest=-1), st.sampled_from(["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", None]))
def test_scatter(drawn, name):
    vectors, vector_axis, indexed, sizes, dropped, window_axes = drawn
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    updates = np.moveaxis(normal(2, 3, *kept), range(2, 2 + len(kept)), window_axes)
    if name is None:
        updates = np.ones_like(updates)  # Where windows overlap, any of them may win.
    net = Net()
    body = function(
        net, [0.0, 0.0], lambda g, old, new: g.op(f"STABLEHLO_{name}", [old, new]) if name else new
    )
    options = schema.StablehloScatterOptionsT(
        False, window_axes, dropped, indexed, vector_axis, False, body
    )
    operands = [normal(*SHAPE), vectors, np.ascontiguousarray(updates)]
    net.check(net.op("STABLEHLO_SCATTER", [*map(net.input, operands)], options))
