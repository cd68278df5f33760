import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.graph.tensors import SparseTensor
from onnxfit.passes.simplify.fold.evaluate import ARITHMETIC, MOVES
from tests.passes.running import simplify
from tests.passes.simplify.checks import check_simplify, left, simplified
from tests.support import normal, op_counts, parse

CONSTANTS = {
    "a": normal(3, 4),
    "b": normal(4),
    "positive": np.abs(normal(3, 4)) + 1,
    "half": np.float32(0.5),
    "four": np.float32(4),
    "m": np.array([-7, 7, -8, 5]),
    "n": np.array([2, -2, 4, 3]),
    "p": np.array([True, True, False, False]),
    "q": np.array([True, False, True, False]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "pair": np.array([2, 1]),
    "grown": np.array([2, 1, 4]),
    "turned": np.array([4, -1]),
    "column": normal(3, 1),
}
EXPRESSIONS = [
    *(f"{name}(a)" for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Neg", "Relu", "Round")),
    *(f"{name}(positive)" for name in ("Log", "Reciprocal", "Sign", "Sin", "Sqrt", "Tanh")),
    *(f"{name}(a, b)" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Equal")),
    *(f"{name}(a, b)" for name in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *(f"{name}(p, q)" for name in ("And", "Or", "Xor")),
    *(f"Reduce{name}(a, one)" for name in ("L2", "Max", "Min", "Prod", "Sum")),
    *("Not(p)", "Div(m, n)", "Mod(m, n)", "Mod<fmod=1>(m, n)", "Pow(positive, b)"),
    *("Cast<to=6>(a)", "Cast<to=9>(m)", "Clip(a, , half)", "Range(half, four, half)"),
    *("ReduceSum<keepdims=0>(a)", "Reshape(a, turned)", "Flatten<axis=0>(a)", "Transpose(a)"),
    *("Squeeze(column)", "Unsqueeze(a, one)", "Concat<axis=1>(a, column)", "Expand(a, grown)"),
    *("ConstantOfShape<value=int32[1] {7}>(pair)", "Gather<axis=1>(a, pair)", "Tile(a, pair)"),
    *("Slice(a, zero, one, one)", "Trilu<upper=0>(a, one)", "Where(p, a, b)"),
]


def stored_bytes(model):
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


def test_every_operator_of_the_evaluator_is_tried():
    tried = {text.replace("<", "(").partition("(")[0] for text in EXPRESSIONS}
    assert tried == {*MOVES, *ARITHMETIC}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_folded_node_gives_what_the_runtime_does(expression):
    assert left(f"() => (y) {{ y = {expression} }}", CONSTANTS) == {"Identity": 1}


@given(st.integers(-7, 7), st.integers(-7, 7), st.sampled_from([-3, -1, 1, 2]))
def test_a_slice_clamps_as_the_runtime_does(start, end, step):
    numbers = {"start": [start], "end": [end], "axis": [0], "step": [step], "w": normal(4, 2)}
    text = "() => (y) { y = Slice(w, start, end, axis, step) }"
    assert left(text, numbers) == {"Identity": 1}


@pytest.mark.parametrize(
    "node",
    ["RandomNormal<shape=[4]>()", "RandomUniformLike(w)", "Bernoulli(w)", "Dropout(w, half, on)"],
)
def test_random_nodes_are_neither_folded_nor_merged(node):
    weights = {"w": np.full(4, 0.5, np.float32), "half": np.float32(0.5), "on": np.array(True)}
    model = parse(f"() => (float[4] y) {{ a = {node}  b = {node}  y = Sub(a, b) }}", weights)
    simplify(model)
    assert sorted(op_counts(model).values()) == [1, 2]


def test_a_result_far_larger_than_its_inputs_is_not_stored():
    text = "() => (float[100, 100] y) <int64[2] s = {100, 100}> { y = ConstantOfShape(s) }"
    assert left(text) == {"ConstantOfShape": 1}


def test_an_initializer_that_is_also_an_input_is_not_constant():
    text = "(float[2] x, float[2] w) => (float[2] y) { n = Neg(w)  y = Add(x, n) }"
    feeds = [{"x": normal(2), "w": normal(2, seed=1)}]
    assert left(text, {"w": normal(2)}, feeds=feeds) == {"Neg": 1, "Add": 1}


def test_tied_embeddings_are_stored_once():
    text = """(int64[n] ids) => (float[n, 200] y) {
        h = Gather(table, ids)  t = Transpose(table)  y = MatMul(h, t)
    }"""
    model = simplified(text, {"table": normal(200, 16)})
    assert stored_bytes(model) == 200 * 16 * 4


@pytest.mark.parametrize(
    "cut",
    [
        "a, b = Split<num_outputs=2>(w)",
        "a = Slice(w, start, middle)  b = Slice(w, middle, end)",
    ],
)
def test_a_weight_may_be_cut_into_pieces(cut):
    weights = {"w": normal(128, 64), "start": [0], "middle": [64], "end": [128]}
    text = f"(float[2, 64] x) => (float[2, 64] y) {{ {cut}  h = MatMul(x, a)  y = MatMul(h, b) }}"
    model = simplified(text, weights)
    assert (op_counts(model), stored_bytes(model)) == ({"MatMul": 2}, 128 * 64 * 4)


def test_a_large_weight_is_not_read():
    text = """(float[2, 64] x) => (float[2, 128] y) {
        t = Transpose(w)  h = MatMul(x, t)  y = Mul(h, scale)
    }"""
    model = parse(text, {"w": normal(128, 64), "scale": normal(128)})
    reads = []
    weight = model.graph.initializers["w"]
    tensor = weight.const_value
    weight.const_value = ir.LazyTensor(
        lambda: reads.append(1) or tensor, tensor.dtype, tensor.shape
    )
    simplify(model)
    assert (op_counts(model), reads) == ({"MatMul": 1}, [])


def test_lazy_results_do_not_nest_without_end():
    chain = " ".join(f"a{index + 1} = Add(a{index}, a{index})" for index in range(60))
    model = simplified(f"() => (float[2000] a60) {{ {chain} }}", {"a0": normal(2000)})
    assert op_counts(model)["Add"] > 40


def test_a_sparse_weight_stays_sparse():
    text = "(float[2, 3] x) => (float[2, 3] y) { t = Transpose(w)  y = MatMul(x, t) }"
    model = parse(text, {"w": normal(3, 3)})
    sparse = SparseTensor(ir.tensor(normal(2)), ir.tensor(np.array([1, 5])), (3, 3))
    model.graph.initializers["w"].const_value = sparse
    simplify(model)
    assert model.graph.initializers["w"].const_value is sparse


@pytest.mark.parametrize(
    "widen",
    [
        "Cast<to=1>(half)",
        "DequantizeLinear(small, scale)",
        "DequantizeLinear<axis=0>(small, scales)",
        "DequantizeLinear<axis=1, block_size=16>(small, blocks)",
    ],
)
def test_a_narrow_weight_is_rearranged_as_it_is_stored(widen):
    weights = {
        "half": normal(96, 64).astype(np.float16),
        "small": normal(96, 64, std=30).astype(np.int8),
        "scale": np.float32(0.1),
        "scales": normal(96),
        "blocks": normal(96, 4),
        "front": [0],
    }
    blocked = "block" in widen
    text = f"""(float[2, 64] x) => (y) {{
        w = {widen}  t = Transpose(w)  u = {"Identity(t)" if blocked else "Unsqueeze(t, front)"}
        y = MatMul(x, u)
    }}"""
    model = simplified(text, weights, opset=21)
    assert set(op_counts(model)) == {widen.replace("<", "(").partition("(")[0], "MatMul"}
    assert stored_bytes(model) <= 96 * 64 * 2


def test_shape_arithmetic_folds_around_a_dynamic_batch():
    text = """(float[n, 16] x) => (float[n, 16] y) <int64 one = {1}> {
        shape = Shape(x)  width = Gather(shape, one)  real = Cast<to=1>(width)
        root = Sqrt(real)  y = Div(x, root)
    }"""
    assert left(text) == {"Div": 1}


def test_a_range_of_one_element_vectors_still_loads():
    text = """(float[5] x) => (y) <int64 zero = {0}, int64 one = {1}> {
        size = If(yes) <then_branch = a () => (p) { p = Shape(x) },
                        else_branch = b () => (q) { q = Size(x) }>
        y = Range(zero, size, one)
    }"""
    model = parse(text, {"yes": np.array(True)})
    model.graph.outputs[0].shape = ir.Shape([None])
    check_simplify(model, [{"x": normal(5)}])
    assert op_counts(model) == {"Identity": 1}


def test_a_weight_that_every_reader_transposes_is_stored_transposed():
    text = """(float[2, 64] x) => (float[2, 64] y) {
        s = Transpose(w)  h = MatMul(x, s)  t = Transpose(w)  y = MatMul(h, t)
    }"""
    model = simplified(text, {"w": normal(64, 64)})
    assert (op_counts(model), stored_bytes(model)) == ({"MatMul": 2}, 64 * 64 * 4)


def test_the_difference_between_an_unknown_number_and_a_size_is_not_zero():
    text = """(float[?] x) => (y) <int64[1] two = {2}, int64[1] none = {0}> {
        size = Shape(x)  squared = Pow(size, two)  extra = Sub(squared, size)
        pads = Concat<axis=0>(none, extra)  y = Pad(x, pads)
    }"""
    assert "Pad" in left(text)
