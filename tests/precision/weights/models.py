"""A small model with every kind of weight, and one of a decoder's shape."""

import numpy as np
import onnx

from tests.support import normal, save

WIDTH, WORDS = 96, 160

EVERY_READER = f"""(int64[batch,length] input_ids, float[batch,32,height,width] pixels)
    => (float[batch,length,{WORDS}] scores, float[batch,40] classes) {{
    [lookup] words = Gather(table, input_ids)
    [types] kinds = Gather(other_table, input_ids)
    length = Shape<start=1>(input_ids)
    [place] places = Slice(positions, zero, length, zero)
    both = Sum(words, kinds, places)
    [up] h = MatMul(both, up_weights)
    a = Tanh(h)
    [down] back = MatMul(a, down_weights)
    turned = Transpose(table)
    [head] scores = MatMul(back, turned)
    [conv] maps = Conv<pads=[1,1,1,1]>(pixels, kernel)
    active = Relu(maps)
    pooled = ReduceMean<keepdims=0>(active, plane)
    [classify] classes = Gemm<transB=1, alpha=0.5, beta=2.0>(pooled, class_weights, bias)
}}"""


def every_reader(folder):
    weights = {
        "table": normal(WORDS, WIDTH),
        "other_table": normal(WORDS, WIDTH, seed=1),
        "positions": normal(600, WIDTH, std=0.3),
        "up_weights": normal(WIDTH, 200, std=0.03),
        "down_weights": normal(200, WIDTH, std=0.07),  # Its last block is not whole.
        "kernel": normal(64, 32, 3, 3, std=0.06),
        "class_weights": normal(40, 64, std=0.1),
        "bias": normal(40),
        "zero": np.array([0]),
        "plane": np.array([2, 3]),
    }
    return save(folder, EVERY_READER, weights)


def feed(batch, length, height, width, seed=7):
    ids = np.random.default_rng(seed).integers(0, WORDS, (batch, length))
    return {"input_ids": ids, "pixels": normal(batch, 32, height, width, seed=seed)}


def branches(folder, name="model.onnx"):
    """Three layers side by side, of which the second carries nearly all of the answer."""
    text = """(float[N,128] x) => (float[N,128] y) {
        [first] a = MatMul(x, faint)
        [second] b = MatMul(x, strong)
        [third] c = MatMul(x, fainter)
        ta = Tanh(a)
        tb = Tanh(b)
        tc = Tanh(c)
        sa = Mul(ta, little)
        sc = Mul(tc, little)
        y = Sum(sa, tb, sc)
    }"""
    names = ("faint", "strong", "fainter")
    weights = {k: normal(128, 128, std=0.05, seed=n) for n, k in enumerate(names)}
    return save(folder, text, weights | {"little": np.float32(0.02)}, name)


def formats(result):
    return {record.name: record.format for record in result.weights}


def stored_types(path):
    large = (t for t in onnx.load(path).graph.initializer if np.prod(t.dims) >= 1024)
    return {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in large}
