"""The lowerings, on the real compiler."""

import numpy as np
import onnx
import pytest

from onnxfit.errors import RunnerError
from onnxfit.passes.legalize import legalize
from onnxfit.targets import load_profile
from tests.runtimes import installed
from tests.support import as_proto, normal, parse, run

FEED = {
    "x": normal(3, 2, 4),
    "z": normal(3, 2, 4, seed=1),
    "i": np.int32([2049, 2048, -(2**31), 2**31 - 1]),
    "j": np.int32([2048, 2048, 2**31 - 1, 2**31 - 2]),
    "p": np.array([True, True, False, False]),
    "q": np.array([True, False, True, False]),
    "u": np.uint8([0, 7, 200, 255]),
}
PORTS = (
    "float[3, 2, 4] x, float[3, 2, 4] z, int32[4] i, int32[4] j, bool[4] p, bool[4] q, uint8[4] u"
)
WEIGHTS = {
    "scale": normal(4),
    "w": normal(2, 20, 4),
    "r": normal(2, 20, 5),
    "axis": np.int64(2),
    "grid": np.int64([2, 4]),
    "limit": np.uint8(199),
}
COMPARISONS = ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")


@pytest.fixture(scope="module")
def compiler():
    with installed.device("myriad") as device:
        yield device


@pytest.mark.parametrize(
    ("result", "node", "opset"),
    [
        *(("bool[4]", f"{name}(i, j)", 13) for name in COMPARISONS),
        *(("bool[4]", f"{name}(p, q)", 13) for name in ("And", "Or", "Xor")),
        *(("bool[3, 2, 4]", f"{name}OrEqual(x, z)", 13) for name in ("Greater", "Less")),
        *(("float[3, 2, 4]", f"{name}(x)", 13) for name in ("HardSigmoid", "Abs", "Sign")),
        *(("int32[4]", f"{name}(j)", 13) for name in ("Abs", "Sign")),
        ("float[3, 2, 4]", "HardSwish(x)", 14),
        ("float[3, 2, 4]", "LayerNormalization(x, scale, scale)", 17),
        ("float[3, 2, 4]", "Gelu(x)", 20),
        ("float[3, 2, 4]", 'Gelu<approximate = "tanh">(x)', 20),
        ("float[3, 2, 2, 5]", 'LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r)', 13),
        ("float[3, 2, 4]", "CumSum(x, axis)", 13),
        ("float[3, 2, 4]", "Trilu(x)", 14),
        ("float[3, 2, 2]", 'Einsum<equation = "bqd,bkd->bqk">(x, z)', 13),
        ("bool[3, 2, 4]", "IsNaN(x)", 13),
        ("bool[2, 4]", "Expand(p, grid)", 13),
        ("int32[2, 4]", "Expand(i, grid)", 13),
        ("int32[1]", "ReduceMax(i)", 13),
        ("bool[4]", "Greater(u, limit)", 13),
    ],
)
def test_it_compiles_only_once_it_is_legalised(result, node, opset, compiler, tmp_path):
    model = parse(f"({PORTS}) => ({result} y) {{ y = {node} }}", WEIGHTS, opset)
    unused = [port for port in model.graph.inputs if not port.uses()]
    for port in unused:
        model.graph.inputs.remove(port)
    feed = {port.name: FEED[port.name] for port in model.graph.inputs}
    (expected,) = run(model, feed)

    def compiled_shape():
        onnx.save(as_proto(model), tmp_path / "model.onnx")
        return compiler.load(tmp_path / "model.onnx").output_shapes["y"]

    with pytest.raises(RunnerError):
        compiled_shape()
    legalize(model, load_profile("myriad"))

    assert compiled_shape() == expected.shape
    np.testing.assert_allclose(run(model, feed)[0], expected, 0, 1e-5, strict=True)
