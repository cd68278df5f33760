import numpy as np
import pytest

from onnxfit.errors import InputError
from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.support import normal, op_counts


def function(net, samples, build, quant=None):
    """Add a subgraph whose outputs ``build`` makes from its inputs, and return its index."""
    inner = net.subgraph()
    for sample in samples:
        if isinstance(sample, str):
            inner.graph.inputs.append(inner.tensor(sample, []))
        else:
            inner.input(sample, quant)
    return inner.returns(build(inner, *inner.graph.inputs))


def repeat(net, count, operands, samples, build):
    """Add a loop that runs ``count`` times, and return what it carries."""

    def counted(body, i, limit, *carried):
        return [body.op("ADD", [i, np.int32(1)]), limit, *build(body, *carried)]

    samples = [0, 0, *samples]
    cond = function(net, samples, lambda g, i, limit, *_: g.op("LESS", [i, limit], None, bool))
    options = schema.WhileOptionsT(cond, function(net, samples, counted))
    kinds = [s if isinstance(s, str) else np.asarray(s).dtype for s in samples[2:]]
    return net.op("WHILE", [np.int32(0), count, *operands], options, [np.int32] * 2 + kinds)[2:]


def test_branches_may_differ_in_shape():
    net, sample = Net(), normal(2, 3)
    doubled = function(net, [sample], lambda g, x: g.op("TILE", [x, [2, 1]]))
    shifted = function(net, [sample], lambda g, x: g.op("ADD", [x, normal(3)]))
    y = net.op(
        "IF",
        [net.input([True]), net.input(sample)],
        schema.IfOptionsT(doubled, shifted),
        np.float32,
    )
    model = net.check(y, steps=[[np.array([flag]), sample] for flag in (True, False)])
    assert model.graph.outputs[0].shape[1] == 3


def test_a_branch_may_return_its_input_or_a_constant():
    net, sample = Net(), normal(3)
    same = function(net, [sample], lambda g, x: [x, x])
    other = function(net, [sample], lambda g, x: [x, g.const(sample + 1)])
    operands = [net.input(True), net.input(sample)]
    ys = net.op("IF", operands, schema.IfOptionsT(same, other), [np.float32] * 2)
    net.check(ys, steps=[[np.array(flag), sample] for flag in (True, False)])


@pytest.mark.parametrize("rounds", [0, 1, 4])
def test_a_loop_captures_what_it_does_not_change(rounds):
    net, x, weights = Net(), normal(2, 3), normal(3, 3)
    matmul = schema.BatchMatMulOptionsT()
    y, _ = repeat(
        net,
        net.input(rounds),
        [net.input(x), weights],
        [x, weights],
        lambda body, h, w: [body.op("TANH", [body.op("BATCH_MATMUL", [h, w], matmul)]), w],
    )
    model = net.check(y)
    [loop] = (node for node in model.graph if node.op_type == "Loop")
    assert len(loop.outputs) == 2
    assert model.graph.outputs[0].shape == (2, 3)


def test_a_body_may_have_dynamic_range_weights():
    def layer(body, h):
        weights = body.const(integers(32, 32, low=-127), quant=(0.002, 0))
        return [body.op("FULLY_CONNECTED", [h, weights, None], schema.FullyConnectedOptionsT())]

    net, x = Net(), normal(1, 32)
    # LiteRT also rounds the activations to 8 bits.
    net.check(repeat(net, net.input(2), [net.input(x)], [x], layer), tolerance=4e-2)


def test_a_carried_tensor_may_grow():
    def grow(body, rows, size):
        longer = body.op("CONCATENATION", [rows, normal(1, 2)], schema.ConcatenationOptionsT())
        return [longer, body.op("SHAPE", [rows], schema.ShapeOptionsT(2), np.int32)]

    net, x, size = Net(), normal(1, 2), np.int32([0, 0])
    model = net.check(repeat(net, net.input(3), [net.input(x), size], [x, size], grow))
    assert op_counts(model)["Loop"] == 1


def test_loops_nest():
    def outer(body, x):
        return repeat(body, np.int32(2), [x], [sample], lambda g, y: [g.op("MUL", [y, 1.5])])

    net, sample = Net(), normal(3)
    net.check(repeat(net, net.input(3), [net.input(sample)], [sample], outer))


@pytest.mark.parametrize("quant", [None, (0.1, 3)])
def test_a_composite_is_inlined(quant):
    net, sample = Net(), integers(2, 3) if quant else normal(2, 3)
    add = schema.AddOptionsT()
    inner = function(net, [sample], lambda g, x: g.op("ADD", [x, x], add), quant)
    options = schema.StableHLOCompositeOptionsT("odml.twice", inner, [])
    model = net.check(net.op("STABLEHLO_COMPOSITE", [net.input(sample, quant)], options))
    assert op_counts(model)["Add"] == 1


def test_a_subgraph_that_calls_itself_is_refused():
    net = Net()
    options = schema.IfOptionsT(1, 1)
    function(net, [True], lambda g, flag: g.op("IF", [flag, flag], options))
    flag = net.input(True)
    net.returns(net.op("IF", [flag, flag], options))
    with pytest.raises(InputError, match="call themselves"):
        net.translate()
