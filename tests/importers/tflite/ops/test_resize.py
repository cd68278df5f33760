import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import XNNPACK, Net, integers, schema
from tests.support import normal, op_counts

FLAGS = [(False, False), (True, False), (False, True)]
OPTIONS = {
    "RESIZE_BILINEAR": schema.ResizeBilinearOptionsT,
    "RESIZE_NEAREST_NEIGHBOR": schema.ResizeNearestNeighborOptionsT,
}
size = st.tuples(st.integers(1, 48), st.integers(1, 48))


def resized(net, name, x, size, flags):
    return net.op(name, [x, size], OPTIONS[name](*flags))


@settings(max_examples=60)
@given(st.sampled_from(list(OPTIONS)), size, size, st.sampled_from(FLAGS))
def test_static_sizes(name, old, new, flags):
    net = Net()
    net.check(resized(net, name, net.input(normal(2, *old, 3)), list(new), flags))


@pytest.mark.parametrize("flags", [*FLAGS, (True, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_nearest_breaks_ties_as_litert_does(flags, dtype):
    net, outputs = Net(), []
    for old in (2, 6, 14, 26, 30):
        x = net.input(np.arange(old, dtype=dtype).reshape(1, old, 1, 1))
        for new in range(1, 49):
            outputs.append(resized(net, "RESIZE_NEAREST_NEIGHBOR", x, [new, 1], flags))
    net.check(outputs, tolerance=0)


def test_gather_serves_only_where_no_resize_does():
    def counts(old, new):
        net = Net()
        x = net.input(normal(1, old, old, 2))
        return op_counts(
            net.check(resized(net, "RESIZE_NEAREST_NEIGHBOR", x, [new, new], FLAGS[0]))
        )

    assert counts(14, 32) == {"Gather": 2}
    assert counts(14, 28) == counts(13, 5) == {"Resize": 1, "Transpose": 2}


@pytest.mark.parametrize(("name", "flags"), list(itertools.product(OPTIONS, FLAGS)))
@pytest.mark.parametrize("dynamic", [(0,), (1, 2), (0, 1, 2)])
def test_a_constant_size_is_one_node_whatever_is_dynamic(name, flags, dynamic):
    net = Net()
    y = resized(net, name, net.input(normal(1, 5, 8, 3), dynamic=dynamic), [10, 16], flags)
    other = normal(*(size + 2 * (axis in dynamic) for axis, size in enumerate((1, 5, 8, 3))))
    model = net.check(y, steps=[net.feed, [other]])
    (node,) = (node for node in model.graph if node.op_type != "Transpose")
    assert node.op_type == "Resize"
    assert len([value for value in node.inputs if value is not None]) == 2


@given(st.sampled_from(list(OPTIONS)), size, size, st.sampled_from(FLAGS))
def test_a_dynamic_batch_changes_no_size_and_no_pixel(name, old, new, flags):
    net = Net()
    net.check(resized(net, name, net.input(normal(2, *old, 3), dynamic=[0]), list(new), flags))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_size_computed_at_run_time(name):
    net = Net()
    net.check(resized(net, name, net.input(normal(1, 4, 6, 2)), net.input([8, 9]), FLAGS[2]))


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_quantized_bilinear(flags, dynamic):
    net = Net()
    x = net.input(integers(1, 5, 7, 3), quant=(0.1, 4), dynamic=dynamic)
    net.check(resized(net, "RESIZE_BILINEAR", x, [11, 9], flags), kernels=XNNPACK, off_by=1)
