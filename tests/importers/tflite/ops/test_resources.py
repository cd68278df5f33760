import numpy as np
import pytest

from onnxfit.errors import InputError
from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.importers.tflite.ops.test_control_flow import function, repeat
from tests.support import normal, op_counts


def handle(net, name="total"):
    return net.op("VAR_HANDLE", [], schema.VarHandleOptionsT("", name), "RESOURCE")


def initialise(net, first, quant=None):
    init = net.subgraph()
    init.op("ASSIGN_VARIABLE", [handle(init), init.const(first, quant)], None, [])
    net.op("CALL_ONCE", [], schema.CallOnceOptionsT(init.index), [])


def read(net, variable, like, quant=None):
    return net.op("READ_VARIABLE", [variable], None, net.tensor(like.dtype, like.shape, quant))


def accumulate(net, variable, x, like, quant=None):
    total = net.tensor(like.dtype, like.shape, quant)
    net.op("ADD", [read(net, variable, like, quant), x], schema.AddOptionsT(), total)
    net.op("ASSIGN_VARIABLE", [variable, total], None, [])
    return total


@pytest.mark.parametrize(
    ("first", "quant", "ports"),
    [
        (np.zeros(3, np.float32), None, ["total_in"]),
        (np.float32([1e9, -2, 0]), None, ["total_in", "started_in"]),
        (np.int32([5, 0, 1]), None, ["total_in", "started_in"]),
        (np.full(3, -100, np.int8), (0.5, -100), ["total_in"]),
        (np.int8([0, 1, 2]), (0.5, -100), ["total_in", "started_in"]),
    ],
)
def test_zeros_mean_a_fresh_start(first, quant, ports):
    net = Net()
    initialise(net, first, quant)
    y = accumulate(net, handle(net), net.input(first, quant), first, quant)
    # The first step brings the variable to zero, which must not look like another fresh start.
    steps = [[-first], *([integers(3, seed=step).astype(first.dtype)] for step in range(3))]
    model = net.check(y, steps=steps, tolerance=0)
    assert [port.name for port in model.graph.inputs[1:]] == ports


def test_a_flag_may_start_as_true():
    net, first = Net(), np.array([True, False])
    initialise(net, first)
    variable = handle(net)
    y = net.op("LOGICAL_OR", [read(net, variable, first), net.input(first)])
    net.op("ASSIGN_VARIABLE", [variable, net.op("LOGICAL_NOT", [y])], None, [])
    net.check(y, steps=[[np.zeros(2, bool)]] * 3)


def test_a_variable_that_nothing_changes_is_a_constant():
    net, first = Net(), normal(3)
    initialise(net, first)
    model = net.check(net.op("MUL", [net.input(first), read(net, handle(net), first)]))
    assert (len(model.graph.inputs), op_counts(model)) == (1, {"Mul": 1})


def test_a_variable_that_nothing_sets_is_refused():
    net = Net()
    net.returns(read(net, handle(net), normal(3)))
    with pytest.raises(InputError, match="'total', which nothing sets"):
        net.translate()


def test_one_branch_changes_a_variable():
    net, x = Net(), normal(3)
    initialise(net, x + 1)
    adding = function(net, [x], lambda g, given: accumulate(g, handle(g), given, x))
    idle = function(net, [x], lambda g, given: g.op("NEG", [given]))
    y = net.op("IF", [net.input(True), net.input(x)], schema.IfOptionsT(adding, idle), np.float32)
    steps = [[np.array(flag), x] for flag in (False, True, True, False)]
    net.check(y, read(net, handle(net), x), steps=steps)


@pytest.mark.parametrize("passed", [False, True])
def test_a_loop_changes_a_variable(passed):
    def body(inner, given, *variable):
        total = accumulate(inner, variable[0] if passed else handle(inner), given, x)
        return [inner.op("TANH", [total]), *variable]

    net, x = Net(), normal(3)
    initialise(net, np.zeros_like(x))
    count, operands = net.input(0), [net.input(x), handle(net)][: 1 + passed]
    y, *_ = repeat(net, count, operands, [x, "RESOURCE"][: 1 + passed], body)
    steps = [[np.array(rounds, np.int32), x] for rounds in (2, 0, 3)]
    net.check(y, read(net, handle(net), x), steps=steps)


def test_a_recurrent_layer_in_a_subgraph_starts_afresh_each_time():
    def recurrent(inner, given):
        operands = [given, normal(3, 3), normal(3, 3, seed=1), normal(3), inner.variable([1, 3])]
        return [inner.op("RNN", operands, schema.RNNOptionsT(4))]

    net, x = Net(), normal(1, 3)
    options = schema.IfOptionsT(function(net, [x], recurrent), function(net, [x], lambda g, y: y))
    y = net.op("IF", [net.input(True), net.input(x)], options, np.float32)
    model = net.check(y, repeat(net, np.int32(3), [y], [x], recurrent), steps=[net.feed] * 2)
    assert len(model.graph.inputs) == 2


WORDS, NUMBERS = np.array([b"cat", "café".encode(), b"dog", b"cat"]), np.int64([7, 8, 9, 10])


@pytest.mark.parametrize(
    ("keys", "values", "wanted", "default"),
    [
        (WORDS, NUMBERS, np.array([[b"dog", b"eel"], [b"cat", "café".encode()]]), np.int64([-1])),
        (NUMBERS, WORDS, np.int64([8, 3, 10]), np.array([b"?"])),
    ],
)
def test_hash_tables(keys, values, wanted, default):
    def table(graph):
        kinds = (schema.TensorType.STRING, schema.TensorType.INT64)[:: 1 if keys is WORDS else -1]
        return graph.op("HASHTABLE", [], schema.HashtableOptionsT(1, *kinds), "RESOURCE")

    net = Net()
    init = net.subgraph()
    init.op("HASHTABLE_IMPORT", [table(init), keys, values], None, [])
    net.op("CALL_ONCE", [], schema.CallOnceOptionsT(init.index), [])
    found = net.op("HASHTABLE_FIND", [table(net), net.input(wanted), default], None, values.dtype)
    net.check(found, net.op("HASHTABLE_SIZE", [table(net)], None, np.int64))
