"""Write a small float32 model with two things that break naive float16 converters.

Its Resize needs float32 scales, and its norm squares values past 65504.

    python examples/make_model.py example.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
example (float[batch,3,32,32] image) => (float[batch,64,64,64] features) {
    hidden = Conv<pads=[1,1,1,1]>(image, first)
    squares = Mul(hidden, hidden)
    energy = ReduceMean<axes=[1]>(squares)
    guarded = Add(energy, epsilon)
    level = Sqrt(guarded)
    unit = Div(hidden, level)
    large = Resize<mode="linear">(unit, "", scales)
    features = Conv<pads=[1,1,1,1]>(large, second)
}
"""


def main(path: Path) -> None:
    random = np.random.default_rng(0)
    weights = {
        "first": random.normal(0, 100, (64, 3, 3, 3)),
        "second": random.normal(0, 0.04, (64, 64, 3, 3)),
        "epsilon": np.array(1e-12),
        "scales": np.array([1, 1, 2, 2]),
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("float32"), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
