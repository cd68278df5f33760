import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfit.graph.scopes import all_values
from onnxfit.graph.shapes import dims, infer_shapes
from onnxfit.graph.shapes.sizes import elements, sizes
from tests.passes.simplify.random_graphs import RandomGraph
from tests.support import as_proto, normal, parse, run


def values(model):
    return {value.name: value for value in all_values(model.graph)}


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.sampled_from([9, 11, 13, 18, 21]))
def test_every_inferred_size_and_equality_holds_at_run_time(seed, opset):
    graph = RandomGraph(seed, opset)
    inner = [value for node in graph.model.graph for value in node.outputs]
    exposed = as_proto(graph.model)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in inner)
    actual_sizes = {}
    for value, array in zip(inner, run(exposed, graph.feed()), strict=True):
        assert value.dtype.numpy() == array.dtype
        claims = list(zip(sizes(value), array.shape, strict=True))
        if (numbers := elements(value)) is not None:
            claims += zip(numbers, array.ravel(), strict=True)
        for claimed, actual in claims:
            if isinstance(claimed, int | float):
                assert claimed == actual
            elif claimed is not None:
                assert actual_sizes.setdefault(claimed, actual) == actual


def test_sizes_flow_through_shape_arithmetic_under_their_names():
    found = values(
        parse("""(float[batch, length, 8] x) => (float[?, ?, ?] y)
        <int64[2] rows = {-1, 8}, int64[2] first = {0, 1}, int64[1] rest = {-1}> {
            flat = Reshape(x, rows)
            shape = Shape(x)
            outer = Gather(shape, first)
            target = Concat<axis=0>(outer, rest)
            back = Reshape(flat, target)
            y = Relu(back)
        }""")
    )
    assert str(found["back"].shape) == "[batch,length,8]"
    assert sizes(found["back"]) == sizes(found["x"])


def test_axes_that_share_a_name_are_not_taken_to_be_equal():
    x = parse("(float[n, n] x) => (float[n, n] y) { y = Relu(x) }").graph.inputs[0]
    rows, columns = sizes(x)
    assert rows != columns
    assert str(x.shape) == "[n,n]"


def test_stale_declarations_give_way_and_ports_keep_theirs():
    model = parse("""(float[n, 4] x) => (float[rows, columns] y, float[2, 9] z)
    <float16[1, 4] a> { a = Relu(x)  y = Neg(a)  z = Abs(a) }""")
    found = values(model)
    assert (found["a"].dtype, dims(found["a"])) == (ir.DataType.FLOAT, [None, 4])
    assert str(found["y"].shape) == "[rows,columns]"
    assert dims(found["z"]) == [None, 4]  # 9 was provably wrong.


def test_nothing_is_derived_from_what_an_output_declares():
    model = parse("(float[n] x) => (float[1] y, float[?] z) { y = Relu(x) a = Neg(y) z = Abs(a) }")
    infer_shapes(model)
    assert (dims(values(model)["y"]), dims(values(model)["a"])) == ([1], [None])


def test_types_carry_on_past_bad_vendor_and_unknown_nodes():
    text = """(float[2, 3] x, float[5] w) => (float[?] y) <double[2, 3] declared> {
        bad = Add(x, w)
        vendor = com.microsoft.FastGelu(x)
        silent = example.Op(x)
        after = Relu(silent)
        measured = Shape(silent)
        cast = Cast<to=10>(silent)
        declared = example.Op(x)
        y = Relu(bad)
    }"""
    found = values(parse(text, domains={"com.microsoft": 1, "example": 1}))
    types = {name: value.dtype and value.dtype.name for name, value in found.items()}
    assert types == {
        **dict.fromkeys(("x", "w", "y", "bad", "vendor"), "FLOAT"),
        "silent": None,
        "after": None,
        "declared": "DOUBLE",
        "measured": "INT64",
        "cast": "FLOAT16",
    }
    assert dims(found["vendor"]) == dims(found["declared"]) == [2, 3]


def test_an_if_keeps_what_its_branches_agree_on():
    found = values(
        parse("""(float[n, 4] x, bool c) => (float[?, ?] y) {
            chosen = If(c) <
                then_branch = a () => (p) { p = Relu(x) },
                else_branch = b () => (q) { q = Concat<axis=1>(x, x) }>
            y = Neg(chosen)
        }""")
    )
    assert found["chosen"].dtype == ir.DataType.FLOAT
    assert sizes(found["chosen"])[0] == sizes(found["x"])[0]
    assert dims(found["chosen"]) == [None, None]


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        ("Tanh(state)", [2, 4]),
        ("Concat<axis=0>(state, x)", [None, 4]),
        ("ReduceSum<keepdims=0>(state)", None),
    ],
)
def test_a_carried_value_keeps_only_the_sizes_that_every_iteration_has(step, shape):
    found = values(
        parse(f"""(float[2, 4] x, int64 count) => (float[?, ?, ?] y) {{
            last, stacked = Loop(count, , x) <body = b (i, go, state) => (on, next, row) {{
                on = Identity(go)  next = {step}  row = Neg(x)
            }}>
            y = Neg(stacked)
        }}""")
    )
    assert dims(found["state"]) == dims(found["last"]) == shape
    assert dims(found["stacked"]) == [None, 2, 4]
    assert all(value.type for value in found.values())


def test_a_scan_body_sees_one_slice():
    found = values(
        parse("""(float[3] start, float[3, t] x) => (float[?, ?] y) {
            last, rows = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1],
                body = b (state, row) => (next, out) { next = Add(state, row)  out = Neg(next) }>
            y = Neg(rows)
        }""")
    )
    assert [dims(found[name]) for name in ("row", "last", "rows")] == [[3], [3], [None, 3]]


def test_the_tensors_of_a_sequence_may_differ_in_size():
    text = """(float[n, 2] x, int64[2] parts) => (float[?, ?] y) <int64 i = {0}, int64 j = {1}> {
        pieces = SplitToSequence(x, parts)
        maybe = Optional(pieces)
        a = SequenceAt(pieces, i)
        b = SequenceAt(pieces, j)
        y = Concat<axis=0>(a, b)
    }"""
    model = parse(text)
    found = values(model)
    assert found["maybe"].type == ir.OptionalType(ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
    assert sizes(found["a"])[0] != sizes(found["b"])[0]
    assert run(model, {"x": normal(3, 2), "parts": np.array([1, 2])})[0].shape == (3, 2)


def test_a_weight_is_what_its_tensor_is_whatever_is_declared_of_it():
    model = parse("(float[3] x) => (float[3] y) { y = Add(x, w) }", {"w": normal(3)})
    weight = model.graph.initializers["w"]
    weight.type, weight.shape = ir.TensorType(ir.DataType.FLOAT16), ir.Shape([1])
    infer_shapes(model)
    assert (weight.dtype, dims(weight)) == (ir.DataType.FLOAT, [3])
