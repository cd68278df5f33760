import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfit.graph.edit import remove_unused
from tests.passes.running import simplify
from tests.passes.simplify.checks import check_simplify
from tests.passes.simplify.random_graphs import RandomGraph
from tests.support import as_proto, op_counts, parse

SEEDS, OPSETS = st.integers(0, 2**32), st.sampled_from([7, 9, 11, 13, 18, 21])


@settings(max_examples=300)
@given(SEEDS, OPSETS)
def test_a_random_graph_gives_the_same_results_with_no_more_transposes(seed, opset):
    graph = RandomGraph(seed, opset)
    remove_unused(graph.model)
    before = op_counts(graph.model)["Transpose"]
    check_simplify(graph.model, [graph.feed(), graph.feed()])
    assert op_counts(graph.model)["Transpose"] <= before


@given(SEEDS, OPSETS)
def test_the_same_graph_gives_the_same_bytes(seed, opset):
    first, second = (RandomGraph(seed, opset).model for _ in range(2))
    simplify(first)
    simplify(second)
    assert as_proto(first).SerializeToString() == as_proto(second).SerializeToString()


def test_a_long_chain_needs_no_recursion():
    chain = " ".join(f"a{index + 1} = Tanh(a{index})" for index in range(3000))
    model = parse(f"""(float[n, 3, 4] x) => (float[n, 3, 4] y) {{
        a0 = Transpose<perm=[0, 2, 1]>(x)  {chain}  y = Transpose<perm=[0, 2, 1]>(a3000)
    }}""")
    simplify(model)
    assert op_counts(model) == {"Tanh": 3000}


@pytest.mark.parametrize(
    "node",
    [
        "Transpose<perm=[0, 0, 7]>(t)",
        "Concat<axis=9>(t, t)",
        "Unsqueeze(t, twice)",
        "Add(t)",
        "Reshape(t, twice)",
        "Gather(twice, far)",
        "Div(far, zero)",
    ],
)
def test_a_malformed_node_is_left_for_the_runtime_to_report(node):
    text = f"(float[2, 3, 4] x) => (y) {{ t = Transpose<perm=[0, 2, 1]>(x)  y = {node} }}"
    weights = {"twice": np.array([1, 1]), "far": np.array([5]), "zero": np.array([0])}
    model = parse(text, weights)
    simplify(model)
    assert model.graph.outputs[0].producer().op_type == node.replace("<", "(").partition("(")[0]
