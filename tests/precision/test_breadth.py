"""ONNX's own operator tests, and random graphs."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnxfit
from tests.precision.rounding import run_rounded
from tests.support import assert_valid, normal, proto, relative_error, run, run_in_numpy

REFUSALS = (ort_errors.Fail, ort_errors.NotImplemented, ort_errors.InvalidGraph)
REFUSALS += (ort_errors.InvalidArgument, ort_errors.RuntimeException, RuntimeError, TypeError)
RANDOM = ("bernoulli", "training_dropout")
PARTS = 8


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return [case for case in collect_testcases() if has_float32_port(case.model)]


def has_float32_port(model):
    return any("elem_type: 1\n" in str(p.type) for p in (*model.graph.input, *model.graph.output))


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def for_ports(model, feed):
    halves = {p.name for p in model.graph.input if p.type.tensor_type.elem_type == 10}
    with np.errstate(over="ignore"):
        return {k: v.astype(np.float16) if k in halves else v for k, v in feed.items()}


def flat(outputs):
    for output in outputs:
        yield from flat(output) if isinstance(output, list) else [np.asarray(output)]


def matches(actual, expected):
    for got, wanted in zip(flat(actual), flat(expected), strict=True):
        if wanted.dtype.kind != "f":
            if not np.array_equal(got, wanted):
                return False
            continue
        fits = np.abs(wanted) <= 65504
        if got.shape != wanted.shape or not relative_error(got[fits], wanted[fits]) <= 1e-2:
            return False
    return True


@pytest.mark.parametrize("part", range(PARTS))
def test_every_float32_operator_case_converts(cases, part):
    wrong, count = [], 0
    for case in cases[part::PARTS]:
        names = [port.name for port in case.model.graph.input]
        feed = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
        try:
            run(case.model, feed, optimise=True)
        except REFUSALS:
            continue
        count += 1
        for io in ("source", "narrow"):
            assert_valid(onnxfit.convert(case.model, precision="bf16", io=io, verify=False).model)
            half = onnxfit.convert(case.model, precision="fp16", io=io, verify=False).model
            assert_valid(half)
            # A narrow port rounds its input, so the source gets the same rounded numbers.
            narrow = for_ports(half, feed)
            rounded = {
                k: v.astype(feed[k].dtype) if v is not feed[k] else v for k, v in narrow.items()
            }
            actual, expected = run(half, narrow, True), run(case.model, rounded, True)
            if not any(word in case.name for word in RANDOM) and not matches(actual, expected):
                wrong.append((case.name, io))
    assert count > 100
    assert not wrong


STEPS = {
    "MatMul": "MatMul({a}, w{n})",
    "Add": "Add({a}, {b})",
    "Mul": "Mul({a}, {b})",
    "Scale": "Mul({a}, k{n})",
    "Tanh": "Tanh({a})",
    "Relu": "Relu({a})",
    "Softmax": "Softmax({a})",
    "Norm": "LayerNormalization({a}, gain)",
    "Cast": "Cast<to=1>({a})",
    "If": "If(flag) <then_branch = t{n}() => (float[4,16] p{n}) {{ p{n} = MatMul({a}, w{n}) }},"
    " else_branch = e{n}() => (float[4,16] q{n}) {{ q{n} = Sub({a}, {b}) }}>",
}


@st.composite
def graphs(draw):
    values, lines, weights = ["x"], [], {"gain": np.ones(16, np.float32)}
    for n in range(draw(st.integers(1, 7))):
        step, other = draw(st.sampled_from(list(STEPS))), draw(st.sampled_from(values))
        lines.append(f"v{n} = " + STEPS[step].format(a=values[-1], b=other, n=n))
        weights[f"w{n}"] = normal(16, 16, std=draw(st.sampled_from([0.25, 30])), seed=n)
        weights[f"k{n}"] = np.float32(draw(st.sampled_from([1e-6, 0.5, 3, 1e5])))
        values.append(f"v{n}")
    weights["first"] = normal(16, 16, std=0.25, seed=99)
    body = " ".join(["x = MatMul(input, first)", *lines])
    return proto(
        f"(float[4,16] input, bool flag) => (float[4,16] {values[-1]}) {{ {body} }}", weights
    )


@given(graphs(), st.sampled_from(["fp16", "bf16"]), st.sampled_from(["source", "narrow"]))
def test_random_graphs_stay_valid(model, precision, io):
    assert_valid(onnxfit.convert(model, precision=precision, io=io, verify=False).model)


def sensitivity(model, feed):
    """Return how far the source itself moves when its input is rounded to float16, once."""
    rounded = feed | {"input": feed["input"].astype(np.float16).astype(np.float32)}
    return relative_error(run(model, rounded)[0], run(model, feed)[0])


@given(graphs(), st.booleans())
def test_random_graphs_match_in_real_float16_unless_one_rounding_upsets_them(model, flag):
    feed = {"input": normal(4, 16), "flag": np.array(flag)}
    try:
        half = onnxfit.convert(model, precision="fp16", data=feed).model
    except onnxfit.VerificationError as error:
        assert "diverges" in str(error)
        assert sensitivity(model, feed) > 1e-2 / 4
        return
    assert_valid(half)
    assert relative_error(run(half, feed)[0], run(model, feed)[0]) < 1e-2
    assert relative_error(run_rounded(half, feed)[0], run(model, feed)[0]) < 1e-2
    if all(node.op_type not in ("LayerNormalization", "Softmax") for node in half.graph.node):
        # Those two keep float32 inside on a device, and numpy's do not.
        assert relative_error(run_in_numpy(half, feed)[0], run(model, feed)[0]) < 1e-2
