import numpy as np
import pytest

from onnxfit.errors import UsageError
from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.support import normal, op_counts


def ports(source):
    graph = source.model.graph
    return [value.name for value in graph.inputs], [value.name for value in graph.outputs]


def sign(net, key, inputs, outputs):
    maps = [[schema.TensorMapT(*port) for port in side.items()] for side in (inputs, outputs)]
    earlier = net.model.signatureDefs or []
    net.model.signatureDefs = [*earlier, schema.SignatureDefT(*maps, key, net.index)]


def two_branches():
    """``total = Relu(a) + b``, and ``other = Tanh(a)``."""
    net = Net()
    a, b = net.input(normal(2, 3), name="a:0"), net.input(normal(3), name="b:0")
    inner = net.op("RELU", [a], outputs=net.tensor(shape=(2, 3), name="inner"))
    total, other = net.op("ADD", [inner, b]), net.op("TANH", [a])
    net.returns(total, other)
    sign(net, "first", {"b": b, "a": a}, {"other": other, "total": total})
    return net


def two_signatures():
    net = two_branches()
    second = net.subgraph()
    x = second.input(normal(4))
    second.returns(y := second.op("NEG", [x]))
    sign(second, "second", {"x": x}, {"y": y})
    return net


def test_inputs_and_outputs_keep_their_order_under_the_signatures_names():
    assert ports(two_branches().translate()) == (["a", "b"], ["total", "other"])


def test_a_choice_of_signatures():
    assert ports(two_signatures().translate(signature="second")) == (["x"], ["y"])
    with pytest.raises(UsageError, match="--signature: first, second"):
        two_signatures().translate()
    with pytest.raises(UsageError, match="matches nothing; the model has first, second"):
        two_signatures().translate(signature="third")


def test_outputs_take_only_what_they_need():
    source = two_branches().translate(outputs="inn*")
    assert ports(source) == (["a"], ["inner"])
    assert op_counts(source.model) == {"Relu": 1}


def test_an_inner_tensor_as_an_input():
    source = two_branches().translate(inputs=["inner", "b"], outputs="total")
    assert ports(source) == (["inner", "b"], ["total"])
    assert op_counts(source.model) == {"Add": 1}
    with pytest.raises(UsageError, match="also depend on b"):
        two_branches().translate(inputs="inner", outputs="total")


def test_a_part_may_leave_out_an_unsupported_operator():
    net = two_branches()
    net.returns(net.op("Mystery", net.graph.outputs))
    assert op_counts(net.translate(outputs="inner").model) == {"Relu": 1}


def test_an_output_may_be_an_input_a_constant_or_a_repeat():
    net = Net()
    x = net.input(normal(3))
    y = net.op("NEG", [x])
    names = [value.name for value in net.check(y, x, y, net.const(normal(2))).graph.outputs]
    assert len(set(names)) == 4


def test_dynamic_sizes_are_named():
    net = Net()
    x = net.input(normal(1, 5, 3), dynamic=[0, 1], name="audio")
    graph = net.check(net.op("RELU", [x]), steps=[[normal(2, 7, 3)]]).graph
    assert graph.inputs[0].shape == graph.outputs[0].shape == ["batch", "audio_dim1", 3]


def test_stale_inner_shapes_do_not_fix_a_dynamic_batch():
    net = Net()
    y = net.op("RELU", [net.input(normal(1, 3), dynamic=[0])], outputs=net.tensor(shape=(1, 3)))
    assert net.check(y, steps=[[normal(2, 3)]]).graph.outputs[0].shape == ["batch", 3]


def test_the_scales_of_inputs_and_outputs_are_reported():
    net = Net()
    x = net.input(integers(3), quant=(0.5, -3), name="x")
    net.returns(net.op("QUANTIZE", [x], None, net.tensor(np.uint8, [3], (0.25, 9), "y")))
    assert net.translate().quantization == {"x": (0.5, -3), "y": (0.25, 9)}
