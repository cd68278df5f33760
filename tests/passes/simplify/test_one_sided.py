"""int8 graphs that ONNX Runtime's optimiser would break from opset 21 on."""

import numpy as np
import pytest

from tests.passes.simplify.checks import feed_for, simplified
from tests.support import normal, parse, run

BODIES = [
    "m = Unsqueeze(a, zero)",
    "m = Slice(a, zero, one)",
    "m = MaxPool<kernel_shape = [2]>(a)",
    "s = Slice(a, zero, one)  t = Squeeze(s, zero)  m = Transpose<perm = [1, 0]>(t)",
    "p = MatMul(a, w)  m = Add(p, bias)",
    "p = MatMul(a, w)  m = Add(bias, p)",
]
WEIGHTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "scale": np.array(0.02, np.float32),
    "point": np.array(3, np.int8),
    "w": normal(4, 5),
    "bias": normal(5),
}


def rounding(source, result):
    return f"""q = QuantizeLinear({source}, scale, point)
        {result} = DequantizeLinear(q, scale, point)"""


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("batch", ["2", "n"])
def test_the_result_loads_with_every_optimisation(body, side, batch):
    before = rounding("x", "a") if side == "input" else "a = Sin(x)"
    after = rounding("m", "r") if side == "output" else "r = Sin(m)"
    text = f"""(float[{batch}, 3, 4] x) => (float[k] y) <int64[1] flat = {{-1}}> {{
        {before}  {body}  {after}  e = Exp(r)  y = Reshape(e, flat)
    }}"""
    model = simplified(text, WEIGHTS, opset=21)
    feed = feed_for(model)
    (expected,) = run(parse(text, WEIGHTS, 21), feed)
    np.testing.assert_allclose(run(model, feed, optimise=True)[0], expected, rtol=0.05)
