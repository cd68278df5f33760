from dataclasses import astuple

import numpy as np
import pytest

import onnxfit
from onnxfit.commands import drafts
from onnxfit.graph.memory import most_elements
from onnxfit.graph.normalize import normalize
from tests.support import normal, parse, proto

TEXT = """(float[N,8] x) => (float[N,N] y) {
    h = MatMul(x, w) t = Transpose(h) s = MatMul(h, t) y = Softmax(s)
    places = NonZero(x) f = Cast<to=1>(places)
}"""


def test_values_that_are_kept_whole_get_the_ranges_that_taps_give(monkeypatch):
    seen, observe = [], drafts.observe
    monkeypatch.setattr(drafts, "observe", lambda *given: seen.append(observe(*given)) or seen[-1])
    for small in (0, 1 << 20):
        monkeypatch.setattr("onnxfit.precision.analysis.observe._SMALL", small)
        model = proto(TEXT, {"w": normal(8, 8, std=0.1)})
        onnxfit.convert(model, precision="fp16", data={"x": normal(3, 8)})
    tapped, kept = ({k: astuple(v) for k, v in each.ranges.items()} for each in seen)
    assert {"h", "t", "s", "y"} < tapped.keys() == kept.keys()
    for name, found in tapped.items():
        assert kept[name] == pytest.approx(found, rel=1e-5)


def test_a_size_is_bounded_only_where_the_inputs_decide_it():
    normalize(model := parse(TEXT, {"w": normal(8, 8)}))
    size = most_elements(model.graph, {("x", 0): 100})
    sizes = {node.outputs[0].name: size(node.outputs[0]) for node in model.graph}
    assert [sizes[name] for name in "hsf"] == [800, 10_000, np.inf]
