"""What lies after a decision that no sample moves is still run, and compared."""

import numpy as np
import pytest

import onnxfit
from tests.support import normal, proto, run

KEEPERS = {
    "suppression": """
        picked = NonMaxSuppression(boxes, scores, most, half, half)
        rows = Gather<axis=1>(picked, two)""",
    "threshold": """
        is_sure = Greater(scores, half)
        places = NonZero(is_sure)
        rows = Gather(places, two)""",
}


def detector(keeper, order=(0, 1, 2, 3), gain=1.0, offset=-9.0, prefix=""):
    text = f"""(float[1,200,16] x) => (float[K,4] y) {{
        boxes = MatMul(x, corners)
        raw = MatMul(x, w)
        turned = Transpose<perm=[0,2,1]>(raw)
        low = Add(turned, offset)
        scores = Sigmoid(low)
        {KEEPERS[keeper]}
        all = Squeeze(boxes)
        kept = Gather(all, rows)
        y = Gather<axis=1>(kept, order)
    }}"""
    weights = {"corners": normal(16, 4, std=30), "w": normal(16, 1, std=0.25) * np.float32(gain)}
    weights |= {"offset": np.float32(offset), "half": np.float32([0.5]), "order": np.int64(order)}
    model = proto(text, weights | {"most": np.int64([100]), "two": np.int64(2)})
    for index, node in enumerate(model.graph.node):
        node.name = f"{prefix}{index}"
    return model


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("prefix", ["", "renamed"])
def test_a_fault_on_either_side_of_an_empty_selection_is_caught(keeper, prefix):
    source = detector(keeper)
    assert not run(source, {"x": normal(1, 200, 16)})[0].size
    assert onnxfit.check(detector(keeper, prefix=prefix), source).evidence == "ran"
    after = onnxfit.check(detector(keeper, order=(1, 0, 3, 2), prefix=prefix), source)
    assert (after.ok, "made to fire" in after.outputs[0].measure) == (False, True)
    before = onnxfit.check(detector(keeper, gain=1.2, prefix=prefix), source)
    assert (before.ok, "entering" in before.outputs[0].measure) == (False, True)


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("offset", [-9.0, -0.5])
def test_a_detector_converts_whether_or_not_it_detects(keeper, offset):
    result = onnxfit.convert(detector(keeper, offset=offset), precision="fp16")
    assert result.evidence == "simulated"
    assert result.narrow_share > 0


def test_a_fault_after_a_saturated_activation_is_caught():
    def mask(perm):
        text = f"""(float[8,8] x) => (float[8,8] y) {{
            h = MatMul(x, w) low = Sub(h, far) blank = Relu(low) y = Transpose<perm={perm}>(blank)
        }}"""
        return proto(text, {"w": normal(8, 8), "far": np.float32(100)})

    assert onnxfit.check(mask([1, 0]), mask([1, 0])).evidence == "ran"
    assert not onnxfit.check(mask([0, 1]), mask([1, 0])).ok
