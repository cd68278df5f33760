"""Opsets 1 to 6, which ONNX Runtime does not load, against what their specification says."""

import numpy as np
import onnx
import pytest

import onnxfit
from tests.support import assert_valid, normal, proto, run

X = normal(2, 3, 4, 4)
PER_CHANNEL = np.float32([1, 2, 3])
COLUMN = PER_CHANNEL[:, None, None]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (1, "y = Add<broadcast=1, axis=1, consumed_inputs=[0,0]>(x, c)", X + COLUMN),
        (6, "r = Relu(x) y = Mul<broadcast=1, axis=1>(r, c)", np.maximum(X, 0) * COLUMN),
        (1, "r = Neg<consumed_inputs=[0]>(x) y = PRelu(r, c)", np.where(X < 0, -X, -X * COLUMN)),
        (6, "y, mask = Dropout<is_test=1>(x)", X),
        (
            6,
            "y = BatchNormalization<is_test=1, epsilon=0.0>(x, c, c, c, c)",
            (X - COLUMN) * COLUMN**0.5 + COLUMN,
        ),
        (1, "y = Reshape<shape=[0,-1]>(x)", X.reshape(2, -1)),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, 'n = Cast<to="INT32">(x) y = Cast<to="FLOAT">(n)', np.trunc(X)),
        (1, "y = Pad<paddings=[0,0,0,1,0,0,0,2]>(x)", np.pad(X, [(0, 0)] * 3 + [(1, 2)])),
        (1, "y = Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
        (1, "y = GlobalLpPool<p=1.0>(x)", abs(X).sum((2, 3), keepdims=True)),
    ],
)
def test_an_old_operator_keeps_its_meaning(opset, body, expected):
    sizes = ",".join(map(str, expected.shape))
    model = proto(f"(float[2,3,4,4] x, float[3] c) => (float[{sizes}] y) {{{body}}}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(PER_CHANNEL, "c"))
    model.ir_version, model.opset_import[0].version = 3, opset
    result = onnxfit.convert(model)
    assert_valid(result.model)
    np.testing.assert_allclose(run(result.model, {"x": X})[0], expected, rtol=1e-5, atol=1e-6)
    assert f"Moved from opset {opset} to 7" in result.notes[0]


def test_the_newest_opset_gives_a_model_that_the_runtime_loads():
    text = "(float[2,3,4,4] x) => (float[2,3,4,4] y) { y = Relu(x) }"
    model = proto(text, opset=onnx.defs.onnx_opset_version())
    assert np.array_equal(run(onnxfit.convert(model).model, {"x": X})[0], np.maximum(X, 0))
    model.opset_import[0].version += 1
    with pytest.raises(onnxfit.UnsupportedError, match="upgrade"):
        onnxfit.convert(model)
