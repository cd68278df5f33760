import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.normalize import normalize
from onnxfit.graph.shapes import infer_shapes
from onnxfit.precision.sensitivity.gradients import gradient
from tests.precision import graphs
from tests.support import normal, relative_error, run

SMOOTH = {*graphs.LAYERS, "Sub", "Mul", "Exp", "Softmax", "LogSoftmax", "square", "rotate"}
SMOOTH |= {"shuffle", "repeat a channel", "shift", "heads", "sum of channels", "instance norm"}
SMOOTH -= {"Relu", "LeakyRelu", "HardSwish"}
SHAPE = (2, 5, graphs.WIDTH)


def input_gradient(source, feed, direction):
    normalize(model := ir.from_proto(source))
    infer_shapes(model)
    b, graph = Builder(model, infer=False), model.graph
    found, nodes = {graph.outputs[0]: b.const(direction)}, list(graph)
    for node in reversed(nodes):
        given = [found.get(value) for value in node.outputs]
        for index, value in enumerate(node.inputs if any(given) else ()):
            is_computed = value.dtype == ir.DataType.FLOAT and constant_tensor(value) is None
            if is_computed and node.op_type != "Shape":
                part = gradient(b, node, index, given)
                found[value] = b.Add(found[value], part) if value in found else part
    graph.outputs[0] = found[graph.inputs[0]]
    return run(model, feed)[0]


@settings(max_examples=60)
@given(graphs.steps(SMOOTH, 1, 2), st.integers(0, 99))
def test_a_gradient_is_the_slope_that_a_small_step_shows(steps, seed):
    source, x, direction = (
        graphs.build(steps, seed),
        normal(*SHAPE, std=0.5),
        normal(*SHAPE, seed=1),
    )
    found, slopes = input_gradient(source, {"v0": x}, direction), []
    moves = [normal(*SHAPE, std=1e-3, seed=draw) for draw in range(2, 8)]
    for move in moves:
        (ahead,), (behind,) = (run(source, {"v0": x + sign * move}) for sign in (1, -1))
        slopes.append(np.sum((ahead - behind) * direction) / 2)
    predicted = [np.sum(found * move) for move in moves]
    assert np.allclose(predicted, slopes, atol=1e-5) or relative_error(predicted, slopes) < 0.03
