import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfit.graph.normalize import normalize
from onnxfit.graph.shapes import infer_shapes
from onnxfit.precision.analysis.survey import study
from tests.precision import graphs
from tests.support import normal, parse, run


def bounds_of(model):
    infer_shapes(model)
    return {value.name: bound for value, bound in study(model, ()).bounds.items()}


def overshoot(bounds, names, outputs):
    """Return how far past its bound any value lies, beside the bound's size. Negative is inside."""
    worst = -np.inf
    for name, array in zip(names, outputs, strict=True):
        if not np.isfinite(array).all() or np.abs(array).max() > 1e15:
            break  # Bounds take it for granted that what a node reads is finite.
        if (bound := bounds.get(name)) is not None and bound.peak < np.inf:
            past = np.maximum(array - bound.high, bound.low - array).max()
            worst = max(worst, past / (bound.peak + 1e-3))
        elif bound is not None and np.any((array > bound.high + 1e-3) | (array < bound.low - 1e-3)):
            return np.inf
    return worst


def climb(score, rng, rounds=60):
    """Look for the input with the highest score, among spikes and noise of any size and length."""

    def draw(shape):
        scale = 10 ** rng.uniform(-2, 3)
        return (scale * rng.normal(size=shape) * (rng.random(shape) < rng.random())).astype("f")

    starts = [draw((1, length, graphs.WIDTH)) for length in (1, 1, 2, 5, 5, 40)]
    best, highest = max(((x, score(x)) for x in starts), key=lambda pair: pair[1])
    for _ in range(rounds):
        if (found := score(moved := best + draw(best.shape))) > highest:
            best, highest = moved, found
    return highest


@settings(max_examples=250)
@given(
    st.sampled_from(["layer norm", "rms norm", "Tanh", "Softmax", "clip"]),
    graphs.steps(graphs.LAYERS | graphs.OTHERS),
    st.integers(0, 99),
)
def test_no_input_breaks_a_bound(first, steps, seed):
    source = graphs.build([(first, 0), *steps], seed, shows_all=True)
    normalize(model := ir.from_proto(source))
    bounds, names = bounds_of(model), [port.name for port in source.graph.output]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(source.SerializeToString(), options)
    assert bounds["v1"].peak < np.inf

    def score(x):
        return overshoot(bounds, names, session.run(None, {"v0": x}))

    assert climb(score, np.random.default_rng(seed)) < 1e-3


def test_a_product_after_a_norm_is_bounded_by_its_columns_lengths_and_reaches_that():
    text = "(float[N,256] x) => (float[N,4] y) { u = LayerNormalization(x, ones) y = MatMul(u, w) }"
    weights = {"ones": np.ones(256, np.float32), "w": normal(256, 4)}
    model = parse(text, weights)
    bound = bounds_of(model)["y"]
    (y,) = run(model, {"x": weights["w"].T.copy()})
    assert np.diag(y) == pytest.approx(np.broadcast_to(bound.high, (1, 4))[0], rel=0.02)


def test_nothing_bounds_a_sum_over_a_dynamic_axis():
    text = "(float[N,4] x) => (float[1,4] y) { t = Tanh(x) y = ReduceSum(t, rows) }"
    bound = bounds_of(parse(text, {"rows": np.array([0])})).get("y")
    assert bound is None or bound.peak == np.inf
