"""ONNX Runtime's transformer optimiser finds in a result what it finds in the source."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.optimizer import optimize_by_fusion

import onnxfit
from tests.precision.rounding import run_rounded
from tests.support import normal, proto, relative_error, run

F32 = np.float32
WAYS = [{}, {"precision": "fp16"}, {"precision": "fp16", "target": "cuda"}]


def fused(model, kind):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    found = Counter(node.op_type for node in optimize_by_fusion(copy, kind, 4, 32).model.graph.node)
    return {
        k: n
        for k, n in found.items()
        if any(w in k for w in ("Norm", "Attention", "Rotary", "Gelu"))
    }


def layer_norm(x, y):
    return f"""{y}m = ReduceMean<axes=[-1]>({x}) {y}c = Sub({x}, {y}m) {y}p = Pow({y}c, two)
        {y}v = ReduceMean<axes=[-1]>({y}p) {y}e = Add({y}v, epsilon) {y}d = Sqrt({y}e)
        {y}u = Div({y}c, {y}d) {y}g = Mul({y}u, gain) {y} = Add({y}g, bias)"""


def bert():
    heads = " ".join(
        f"""{n}1 = MatMul(x, w{n}) {n}2 = Add(b{n}, {n}1) {n}3 = Reshape({n}2, split)
        {n} = Transpose<perm=[{perm}]>({n}3)"""
        for n, perm in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3"))
    )
    text = f"""(int64[B,L] input_ids, int64[B,L] attention_mask) => (float[B,L,32] y) {{
        m1 = Unsqueeze<axes=[1]>(attention_mask) m2 = Unsqueeze<axes=[2]>(m1) m3 = Cast<to=1>(m2)
        m4 = Sub(one, m3) mask = Mul(m4, lowest)
        words = Gather(table, input_ids) {layer_norm("words", "x")} {heads}
        s1 = MatMul(q, k) s2 = Div(s1, root) s3 = Add(s2, mask) p = Softmax<axis=3>(s3)
        c1 = MatMul(p, v) c2 = Transpose<perm=[0,2,1,3]>(c1) c3 = Reshape(c2, merge)
        o1 = MatMul(c3, wo) o2 = Add(bo, o1) o3 = Add(o2, x) {layer_norm("o3", "h")}
        g1 = MatMul(h, wg) g2 = Add(bg, g1) g3 = Div(g2, sqrt2) g4 = Erf(g3) g5 = Add(g4, one)
        g6 = Mul(g2, g5) g7 = Mul(g6, half) y = MatMul(g7, wy)
    }}"""
    numbers = {"one": 1, "two": 2, "half": 0.5, "sqrt2": 2**0.5, "root": 8**0.5, "epsilon": 1e-12}
    weights = {name: F32(number) for name, number in numbers.items()}
    weights |= {f"w{n}": normal(32, 32, std=0.3, seed=ord(n)) for n in "qkvogy"}
    weights |= {f"b{n}": normal(32, std=0.1, seed=ord(n)) for n in "qkvog"}
    weights |= {"gain": 1 + normal(32, std=0.1), "bias": normal(32, std=0.1, seed=1)}
    weights |= {"split": [0, 0, 4, 8], "merge": [0, 0, 32], "table": normal(99, 32)}
    return proto(text, weights | {"lowest": np.finfo(F32).min}, opset=11)


def rotary():
    text = """(float[B,L,32] x, int64[B,L] position_ids) => (float[B,4,L,8] y) {
        p1 = Unsqueeze(position_ids, at1) p2 = Cast<to=1>(p1) rates = Expand(inverse, ones)
        a1 = MatMul(rates, p2) a2 = Transpose<perm=[0,2,1]>(a1) a3 = Concat<axis=-1>(a2, a2)
        c1 = Cos(a3) c2 = Mul(c1, one) c3 = Cast<to=1>(c2) cos = Unsqueeze(c3, at1)
        s1 = Sin(a3) s2 = Mul(s1, one) s3 = Cast<to=1>(s2) sin = Unsqueeze(s3, at1)
        t = Tanh(x) q1 = MatMul(t, w) q2 = Reshape(q1, split) q = Transpose<perm=[0,2,1,3]>(q2)
        n1 = Shape(q) n2 = Gather(n1, three) n3 = Div(n2, two) n4 = Cast<to=7>(n3)
        n5 = Cast<to=7>(n4) end = Unsqueeze(n5, at0) start = Unsqueeze(n5, at0)
        low = Slice(q, at0, end, at3, at1) high = Slice(q, start, far, at3, at1) minus = Neg(high)
        turned = Concat<axis=-1>(minus, low) y1 = Mul(q, cos) y2 = Mul(turned, sin) y = Add(y1, y2)
    }"""
    weights = {f"at{n}": [n] for n in (0, 1, 3)} | {"three": 3, "two": 2, "far": [2**62]}
    weights |= {"ones": [1, 1, 1], "split": [0, 0, 4, 8], "one": F32(1), "w": normal(32, 32)}
    return proto(text, weights | {"inverse": F32([1, 0.1, 0.01, 0.001]).reshape(1, 4, 1)})


@pytest.mark.parametrize("options", WAYS)
def test_bert_keeps_its_fusions_and_its_rows_of_padding(options):
    source = bert()
    result = onnxfit.convert(source, **options).model
    assert fused(source, "bert")["Attention"] == 1
    assert fused(result, "bert") == fused(source, "bert")
    mask = np.int64([[1] * 33, [0] * 33, [0] * 30 + [1] * 3])
    feed = {"input_ids": np.arange(99).reshape(3, 33), "attention_mask": mask}
    for (got,) in (run_rounded(result, feed), run(result, feed, optimise=True)):
        assert max(map(relative_error, got, run(source, feed)[0], strict=True)) < 5e-3


@pytest.mark.parametrize("options", WAYS)
def test_a_rotary_embedding_keeps_its_fusion(options):
    source = rotary()
    assert fused(source, "gpt2") == {"RotaryEmbedding": 1}
    assert fused(onnxfit.convert(source, **options).model, "gpt2") == {"RotaryEmbedding": 1}
