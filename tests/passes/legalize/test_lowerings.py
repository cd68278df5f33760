"""Each lowering by itself, against ONNX's own cases and against ONNX Runtime on awkward values."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import is_used, remove_unused, replace_node
from onnxfit.passes.legalize.functions import expand_function
from onnxfit.passes.legalize.lowerings import LOWERINGS
from onnxfit.passes.legalize.lowerings.arithmetic import extreme_by_wrapping, extreme_of_complement
from onnxfit.passes.legalize.lowerings.movement import crop_by_slicing
from onnxfit.passes.legalize.lowerings.quantization import dequantize_by_one
from onnxfit.passes.legalize.lowerings.registry import ERRORS
from onnxfit.passes.legalize.opsets import move_to_opset
from tests.passes.legalize.operator_cases import NO_KERNEL, cases
from tests.support import assert_valid, normal, op_counts, parse, run

TABLE = [(op_type, each) for op_type, lowerings in LOWERINGS.items() for each in lowerings]


def lower(model, lowering):
    """Replace a model's last node, and say whether the lowering applied."""
    node = model.graph[-1]
    built = lowering(Builder(model), node)
    results = [built] if isinstance(built, ir.Value) else built
    if results is None or any(map(is_used, node.outputs[len(results) :])):
        return False
    replace_node(model, node, *results)
    remove_unused(model)
    assert_valid(model)
    return True


@pytest.mark.parametrize(
    ("op_type", "lowering"),
    [*TABLE, *((name, expand_function) for name in ("Elu", "Celu", "Mish", "RotaryEmbedding"))],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_lowering_passes_its_operator_s_cases(op_type, lowering):
    faults = {}
    for case in (case for case in cases() if case.op_type == op_type):
        model, feed = case.build()
        move_to_opset(model, max(model.opset_imports[""], 13))
        if lower(model, lowering):
            move_to_opset(model, min(model.opset_imports[""], 25))
            fault = case.fault(model, feed)
            # A lowering serves every target, so it may need a type that this runtime lacks.
            if fault and NO_KERNEL in fault and case.inputs[0].dtype.kind in "iu":
                fault = case.fault_in_numpy(model, feed)
            faults[case.name] = fault

    assert {name: fault for name, fault in faults.items() if fault} == {}
    # Those have tests of their own.
    assert (
        faults
        or lowering in (extreme_of_complement, dequantize_by_one)
        or "ranks" in lowering.__module__
    )


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin"])
def test_an_integer_extreme_is_found_by_its_opposite_without_overflow(op_type):
    model = parse(f"(int32[n] x) => (int32[1] y) {{ y = {op_type}(x) }}")
    (expected,) = run(model, {"x": EDGES["int32"]})

    assert lower(model, extreme_of_complement)
    assert run(model, {"x": EDGES["int32"]})[0] == expected


EDGES = {
    "float": np.float32([np.nan, -np.inf, -1.5, -0.0, 0, 1e-40, 1, np.inf]),
    "int32": np.int32([-(2**31), -2049, -1, 0, 1, 2048, 2049, 2**24 + 1, 2**31 - 2, 2**31 - 1]),
    "uint64": np.uint64([0, 1, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]),
    "bool": np.array([False, True]),
}
COMPARISONS = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]


@pytest.mark.parametrize(
    ("op_type", "inputs", "kind", "result"),
    [
        *((name, "a, b", kind, "bool") for name in COMPARISONS for kind in ("float", "int32")),
        *((name, "a, b", "bool", "bool") for name in ("And", "Or", "Xor")),
        *((name, "a, b", kind, kind) for name in ("Max", "Min") for kind in ("float", "int32")),
        *(
            (name, "a", kind, kind)
            for name in ("Abs", "Neg", "Sign")
            for kind in ("float", "int32")
        ),
        *((name, "a", "float", "bool") for name in ("IsNaN", "IsInf")),
        *((name, "a", "float", "float") for name in ("Floor", "Ceil", "HardSigmoid", "LeakyRelu")),
    ],
)
def test_limits_and_nan_come_out_exactly(op_type, inputs, kind, result):
    a, b = (each.ravel() for each in np.meshgrid(EDGES[kind], EDGES[kind]))
    text = f"({kind}[n] a, {kind}[n] b) => ({result}[n] y) {{ y = {op_type}({inputs}) }}"
    (expected,) = run(parse(text), {"a": a, "b": b})

    lowered = [model for each in LOWERINGS[op_type] if lower(model := parse(text), each)]
    assert lowered
    for model in lowered:
        np.testing.assert_array_equal(run(model, {"a": a, "b": b})[0], expected)


@pytest.mark.parametrize(("op_type", "expected"), [("Max", np.maximum), ("Min", np.minimum)])
def test_an_unsigned_extreme_wraps_back_exactly(op_type, expected):
    a, b = (each.ravel() for each in np.meshgrid(EDGES["uint64"], EDGES["uint64"]))
    model = parse(f"(uint64[n] a, uint64[n] b) => (uint64[n] y) {{ y = {op_type}(a, b) }}")

    assert lower(model, extreme_by_wrapping)
    np.testing.assert_array_equal(run(model, {"a": a, "b": b})[0], expected(a, b))


def test_layer_normalization_survives_a_large_mean():
    text = "(float[2, 64] x) => (float[2, 64] y) { y = LayerNormalization(x, w) }"
    model, x = parse(text, {"w": np.ones(64, np.float32)}), normal(2, 64) + 1000
    centred = x - x.mean(1, np.float64, keepdims=True)

    assert lower(model, LOWERINGS["LayerNormalization"][0])
    expected = centred / centred.std(1, keepdims=True)
    np.testing.assert_allclose(run(model, {"x": x})[0], expected, atol=1e-3)


@given(
    op_type=st.sampled_from(["LSTM", "GRU", "RNN"]),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    steps=st.integers(1, 4),
    opset=st.sampled_from([11, 14, 18]),
    extras=st.sets(st.sampled_from(["B", "lengths", "H", "P", "clip", "variant"])),
)
def test_unrolling_matches_the_recurrent_kernels(op_type, direction, steps, opset, extras):
    count, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    weights = {
        "W": normal(count, gates * 5, 4),
        "R": normal(count, gates * 5, 5),
        "B": normal(count, gates * 10),
        "lengths": np.int32([steps, 1, max(steps - 1, 1)]),
        "H": normal(count, 3, 5),
        "P": normal(count, 15),
    }
    optional = ["B", "lengths", "H", *(["H", "P"] if op_type == "LSTM" else [])]
    inputs = ", ".join(name if name in extras else '""' for name in optional)
    variant = {"LSTM": "input_forget = 1", "GRU": "linear_before_reset = 1"}.get(op_type)
    settings = [f'hidden_size = 5, direction = "{direction}"']
    settings += ["clip = 0.8"] * ("clip" in extras) + [variant] * bool(
        variant and "variant" in extras
    )
    text = f"""(float[{steps}, 3, 4] x) => (float[{steps}, {count}, 3, 5] y, float[{count}, 3, 5] h)
        {{ y, h = {op_type}<{", ".join(settings)}>(x, W, R, {inputs}) }}"""
    model, feed = parse(text, weights, opset), {"x": normal(steps, 3, 4)}
    expected = run(model, feed)

    assert lower(model, LOWERINGS[op_type][0])
    assert op_type not in op_counts(model)
    for actual, wanted in zip(run(model, feed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    "equation",
    [
        "bhqd,bhkd->bhqk",
        "abc,cde->ebad",
        "...ij,jk",
        "ij,jk,kl->li",
        "ij,kl->",
        "ba",
        "...i,...i->...",
    ],
)
def test_einsum_becomes_matrix_products(equation):
    terms = [term.replace("...", "xy") for term in equation.partition("->")[0].split(",")]
    feed = {
        f"x{i}": normal(*(2 + ord(k) % 3 for k in term), seed=i) for i, term in enumerate(terms)
    }
    expected = np.einsum(equation, *feed.values())
    ports = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    result = f"float{list(expected.shape) or ''} y"
    model = parse(
        f'({ports}) => ({result}) {{ y = Einsum<equation = "{equation}">({", ".join(feed)}) }}'
    )

    assert lower(model, LOWERINGS["Einsum"][0])
    np.testing.assert_allclose(run(model, feed)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "exact"), [("Sin", np.sin), ("Cos", np.cos), ("Erf", np.vectorize(math.erf))]
)
def test_an_approximation_is_as_near_as_it_says(op_type, exact):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.linspace(-3000, 3000, 20001)], dtype="f")
    model, (lowering,) = (
        parse(f"(float[n] x) => (float[n] y) {{ y = {op_type}(x) }}"),
        [each for each in LOWERINGS[op_type] if ERRORS[each]],
    )

    assert lower(model, lowering)
    assert np.abs(run(model, {"x": x})[0] - exact(x.astype(float))).max() <= ERRORS[lowering]


@given(
    pads=st.lists(st.integers(-2, 2), min_size=4, max_size=4).filter(lambda pads: min(pads) < 0),
    mode=st.sampled_from(["constant", "edge", "reflect"]),
    opset=st.sampled_from([10, 13]),
)
def test_negative_padding_crops_at_any_size(pads, mode, opset):
    node = f'Pad<mode="{mode}", pads={pads}>(x)' if opset < 11 else f'Pad<mode="{mode}">(x, p)'
    model = parse(f"(float[h, w] x) => (float[?, ?] y) {{ y = {node} }}", {"p": pads}, opset)
    feeds = [{"x": normal(8, 9)}, {"x": normal(20, 7)}]
    expected = [run(model, feed) for feed in feeds]

    assert lower(model, crop_by_slicing)
    np.testing.assert_equal([run(model, feed) for feed in feeds], expected)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
@pytest.mark.parametrize(("result", "number"), [("float", 1), ("int32", 6), ("bool", 9)])
def test_a_cast_of_bytes_is_a_dequantiser(kind, result, number):
    model = parse(f"({kind}[n] x) => ({result}[n] y) {{ y = Cast<to={number}>(x) }}")
    feed = {"x": np.arange(256).astype(kind)}
    expected = run(model, feed)

    assert lower(model, dequantize_by_one)
    np.testing.assert_equal(run(model, feed), expected)
