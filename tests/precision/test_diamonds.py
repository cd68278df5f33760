"""No walk may take each path through a graph. These have 2^60, so one that did would never end."""

import numpy as np
import pytest

import onnxfit
from tests.support import normal, proto

DEPTH = 60
INTEGERS = "l{i} = Abs(v{i}) r{i} = Max(v{i}, v{i}) v{j} = Min(l{i}, r{i})"
FLOATS = "l{i} = Mul(v{i}, half) r{i} = Div(v{i}, two) v{j} = Add(l{i}, r{i})"
MOVERS = "both{i} = Concat<axis=0>(v{i}, v{i}) v{j} = Gather(both{i}, first)"
POSITIONS = "v0 = Identity(ids)"
CASES = {
    "positions": (POSITIONS, INTEGERS, "f = Cast<to=1>(end) s = Sin(f) y = Mul(h, s)"),
    "indices": (POSITIONS, INTEGERS, "e = Gather(w, end) y = MatMul(h, e)"),
    "sizes": ("v0 = Shape(x)", INTEGERS, "y = Reshape(h, end)"),
    "whole numbers": ("v0 = Add(h, two)", FLOATS, "f = Floor(end) y = Add(h, f)"),
    "guard": ("a = Mul(h, h) v0 = Add(a, half)", FLOATS, "y = Log(end)"),
    "raw input": ("v0 = Identity(x)", FLOATS, "y = MatMul(end, w)"),
    "movers": ("v0 = Identity(x)", MOVERS, "y = MatMul(end, w)"),
    "ranking": ("v0 = Sigmoid(h)", FLOATS, "k = ArgMax<axis=1>(end) y = Cast<to=1>(k)"),
    "mask": (
        "m = Cast<to=1>(ids) v0 = Mul(m, penalty)",
        FLOATS,
        "s = Add(h, end) y = Softmax(s)",
    ),
}


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_stacked_diamonds_convert(case, has_data):
    start, diamond, finish = CASES[case]
    stack = " ".join(diamond.format(i=i, j=i + 1) for i in range(DEPTH))
    text = f"""(float[N,8] x, int64[8] ids) => (float[?,?] y) {{
        h = MatMul(x, w) {start} {stack} {finish.replace("end", f"v{DEPTH}")}
    }}"""
    numbers = {"half": 0.5, "two": 2, "penalty": -1e9}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    weights |= {"w": normal(8, 8), "first": np.array([0, 1])}
    data = {"x": normal(4, 8), "ids": np.arange(8) % 2} if has_data else ()
    result = onnxfit.convert(proto(text, weights), precision="fp16", data=data, tolerance=0.1)
    assert len(result.model.graph.node) > DEPTH
