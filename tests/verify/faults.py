"""A small classifier with several heads, and the faults that converters put into models."""

import numpy as np
import onnx_ir as ir

from tests.support import normal, proto

HEADS = {
    "scores": ("float[N,10] y", "y = Identity(scores)"),
    "label": ("int64[N] y", "y = ArgMax<axis=1, keepdims=0>(scores)"),
    "ranking": ("float[N,3,4] y", "best, ids = TopK(scores, three) y = Gather(table, ids)"),
    "threshold": ("bool[N,10] y", "y = Greater(scores, zero)"),
}


def pictures(count, seed):
    """Each has a colour of its own, so that the classes differ."""
    return {"x": normal(count, 3, 8, 8, seed=seed) + normal(count, 3, 1, 1, std=2, seed=seed)}


def classifier(head, quantized):
    weights = {
        "w1": normal(8, 3, 3, 3, std=0.3),
        "w2": normal(8, 8, 3, 3, std=0.15),
        "w3": normal(128, 10, std=0.15),
        "b1": normal(8, seed=1),
        "b2": normal(8, seed=2),
        "b3": normal(10, seed=3),
    }
    constants = {"three": np.int64([3]), "zero": np.float32(0), "table": normal(10, 4)}
    lines = []

    def stored(name):
        if quantized and name.startswith("w"):
            constants[f"{name}_scale"] = scale = np.abs(weights[name]).max() / np.float32(127)
            weights[name] = np.rint(weights[name] / scale).astype(np.int8)
            lines.append(f"{name}_real = DequantizeLinear({name}, {name}_scale)")
            return f"{name}_real"
        return name

    def layer(result, call):
        if not quantized:
            return lines.append(f"{result} = {call}")
        lines.append(f"{result}_exact = {call}")
        lines.append(f"{result}_steps = QuantizeLinear({result}_exact, step, middle)")
        return lines.append(f"{result} = DequantizeLinear({result}_steps, step, middle)")

    constants |= {"step": np.float32(0.125), "middle": np.uint8(128)}
    layer("pixels", "Identity(x)")
    lines.append(f"c1 = Conv<pads=[0,0,1,1], strides=[2,2]>(pixels, {stored('w1')}, b1)")
    layer("h1", "Relu(c1)")
    lines.append(f"c2 = Conv<pads=[1,1,1,1]>(h1, {stored('w2')}, b2)")
    layer("h2", "Relu(c2)")
    lines.append("flat = Flatten(h2)")
    layer("scores", f"Gemm(flat, {stored('w3')}, b3)")
    port, last = HEADS[head]
    text = f"(float[N,3,8,8] x) => ({port}) {{ {' '.join(lines)} {last} }}"
    return proto(text, weights | {k: v for k, v in constants.items() if k in text}, opset=22)


def _nodes(model, *kinds):
    return [node for node in model.graph if node.op_type in kinds]


def _reweigh(kind, slot, change):
    def fault(model):
        value = _nodes(model, kind)[0].inputs[slot]
        while value.const_value is None:
            value = value.producer().inputs[0]
        changed = np.ascontiguousarray(change(value.const_value.numpy()))
        value.const_value = ir.Tensor(changed.astype(value.dtype.numpy()), name=value.name)

    return fault


def _pad_other_side(model):
    _nodes(model, "Conv")[0].attributes["pads"] = ir.AttrInt64s("pads", [1, 1, 0, 0])


def _lose_activation(model):
    _nodes(model, "Relu")[-1].op_type = "Identity"


def _choose_otherwise(model):
    (node,) = _nodes(model, "ArgMax", "TopK", "Greater")
    if node.op_type == "TopK":
        node.attributes["largest"] = ir.AttrInt64("largest", 0)
    else:
        node.op_type = {"ArgMax": "ArgMin", "Greater": "Less"}[node.op_type]


FAULTS = {
    "channels reversed": _reweigh("Conv", 1, lambda w: w[:, ::-1]),
    "bias lost": _reweigh("Conv", 2, np.zeros_like),
    "classes shifted": _reweigh("Gemm", 1, lambda w: np.roll(w, 1, 1)),
    "a NaN": _reweigh("Gemm", 2, lambda b: np.where(np.arange(10) < 4, np.nan, b)),
    "padding on the other side": _pad_other_side,
    "activation lost": _lose_activation,
    "another choice": _choose_otherwise,
    "rows of a table shifted": _reweigh("Gather", 0, lambda table: np.roll(table, 1, 0)),
}


def applies(fault, head):
    needs = {"another choice": head != "scores", "rows of a table shifted": head == "ranking"}
    return needs.get(fault, True)
