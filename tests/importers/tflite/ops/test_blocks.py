import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.support import normal

blocks = st.lists(st.integers(1, 3), min_size=1, max_size=2)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int32])
@pytest.mark.parametrize("dynamic", [(), (0, 1, 2)])
@pytest.mark.parametrize("name", ["DEPTH_TO_SPACE", "SPACE_TO_DEPTH"])
def test_depth_and_space(name, dynamic, dtype):
    net = Net()
    x = net.input(integers(2, 4, 6, 12).astype(dtype), dynamic=dynamic)
    kind = name.title().replace("_", "")
    net.check(net.op(name, [x], getattr(schema, f"{kind}OptionsT")(2)))


@given(blocks, st.integers(0, 2), st.booleans())
def test_space_to_batch_and_back(block, before, dynamic):
    net, sizes = Net(), [5, 7][: len(block)]
    pads = [[before, -(size + before) % step] for size, step in zip(sizes, block, strict=True)]
    x = net.input(normal(2, *sizes, 3), dynamic=(0, 1) if dynamic else ())
    pads = net.input(pads) if dynamic else pads
    batched = net.op("SPACE_TO_BATCH_ND", [x, block, pads])
    net.check(batched, net.op("BATCH_TO_SPACE_ND", [batched, block, pads]))
