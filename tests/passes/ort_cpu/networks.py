"""Small convolutional networks, float or quantised, and what the runtime makes of them."""

import platform
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from onnxfit.graph.builder import Builder
from onnxfit.graph.scopes import all_nodes, all_values
from tests.passes.running import simplify, tune
from tests.support import as_proto, assert_valid, normal, op_counts, parse, run

ERRORS = ort.capi.onnxruntime_pybind11_state
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Network:
    """Writes ONNX text one layer at a time. With a ``dtype``, each layer is a QDQ group."""

    def __init__(self, channels, size=(8, 8), dtype=None, seed=0):
        self.dtype, self.rng = dtype and np.dtype(dtype), np.random.default_rng(seed)
        self.lines, self.weights, self.shape = [], {}, (2, channels, *size)
        self.channels = {"x": channels}

    def const(self, array):
        self.weights[name := f"c{len(self.weights)}"] = array
        return name

    def node(self, op, *inputs):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {op}({', '.join(inputs)})")
        return name

    def parameters(self):
        zero = np.iinfo(self.dtype).min + 100
        return self.const(np.float32(1 / 32)), self.const(self.dtype.type(zero))

    def layer(self, op, images, *others, channels=None):
        count = channels or self.channels[images[0]]
        if self.dtype:
            images = [self.node("DequantizeLinear", x, *self.parameters()) for x in images]
        result = self.node(op, *images, *others)
        if self.dtype:
            result = self.node("QuantizeLinear", result, *self.parameters())
        self.channels[result] = count
        return result

    def conv(self, x, outputs=None, kernel=(1, 1), stride=1, pads=None, integers=None):
        """Without ``outputs`` it is depthwise."""
        count = self.channels[x]
        shape = (outputs, count, *kernel) if outputs else (count, 1, *kernel)
        pads = pads or [size // 2 for size in kernel] * 2
        op = f"Conv<group={1 if outputs else count}, strides={[stride] * 2}, pads={list(pads)}>"
        weights = self._integers(shape, integers) if self.dtype else self._floats(shape)
        return self.layer(op, [x], *weights, channels=shape[0])

    def _floats(self, shape):
        weights = self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        return self.const(weights), self.const(self.rng.normal(size=shape[0]).astype(np.float32))

    def _integers(self, shape, given):
        """As TFLite has them: int8 with a scale for each channel, or uint8 with a zero point."""
        is_signed = self.dtype == np.int8
        zero = 0 if is_signed else 90
        drawn = np.clip(self.rng.normal(0, 45, shape), *((-127, 127) if is_signed else (-90, 165)))
        stored = (np.round(drawn if given is None else given) + zero).astype(self.dtype)
        # Powers of two keep float arithmetic exact, so that every kernel gives the same integers.
        exponent = np.round(np.log2(45 * np.prod(shape[1:]) ** 0.5))
        exponents = exponent + self.rng.integers(0, 2, shape[0] if is_signed else ())
        scale = np.asarray(2.0**-exponents, np.float32)
        zeros = np.full(scale.shape, zero, self.dtype)
        bias = self.rng.integers(-2000, 2000, shape[0]).astype(np.int32)
        return (
            self.node("DequantizeLinear<axis=0>", *map(self.const, (stored, scale, zeros))),
            self.node("DequantizeLinear<axis=0>", *map(self.const, (bias, scale / 32))),
        )

    def model(self, *outputs, opset=18):
        kind = self.dtype.name if self.dtype else "float"
        ports = ", ".join(f"{kind}[?, ?, ?, ?] {name}" for name in outputs)
        body = "\n".join(self.lines)
        text = f"({kind}[n, {str(self.shape[1:])[1:-1]}] x) => ({ports}) {{ {body} }}"
        return parse(text, self.weights, opset)

    def feed(self):
        if not self.dtype:
            return {"x": normal(*self.shape)}
        limits = np.iinfo(self.dtype)
        return {"x": self.rng.integers(limits.min, limits.max + 1, self.shape).astype(self.dtype)}


def tuned(model, feed, steps=0):
    """Tune a model, hold it to its former results, fused and not, and return the note."""
    source, expected = as_proto(model), run(model, feed)
    ports = [(value.name, value.type) for value in (*model.graph.inputs, *model.graph.outputs)]
    simplify(model)
    notes = tune(model)
    assert_valid(model)
    assert [(v.name, v.type) for v in (*model.graph.inputs, *model.graph.outputs)] == ports
    for named in (all_nodes(model.graph), list(all_values(model.graph))):
        assert len({each.name for each in named}) == len(named)
    for optimise in (False, True):
        for actual, wanted in zip(run(model, feed, optimise), expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            limit = 2e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps
            np.testing.assert_allclose(actual.astype(float), wanted, rtol=0, atol=limit)
    for other in _unseen(source, feed):
        for optimise in (False, True):
            _assert_same(source, as_proto(model), other, optimise, steps)
    return " ".join(notes)


def _unseen(source, feed):
    """Yield an empty batch, other sizes, and inputs with one value that is not finite."""
    port = source.graph.input[0]
    x, sizes = feed[port.name], port.type.tensor_type.shape.dim
    if not all(size.dim_value for size in sizes):
        larger = [
            size.dim_value or 2 * given + 1 for size, given in zip(sizes, x.shape, strict=True)
        ]
        yield feed | {port.name: np.resize(x, larger)}
        yield feed | {port.name: x[:0]}
    # Whether MaxPool drops a NaN depends on the runtime's choice of kernel.
    odd_values = [np.inf, -np.inf] + [np.nan] * ("MaxPool" not in op_counts(source))
    for odd in odd_values if x.dtype.kind == "f" else ():
        (spoilt := x.copy()).flat[x.size // 3] = odd
        yield feed | {port.name: spoilt}


def _assert_same(source, result, feed, optimise, steps):
    try:
        plain, same_way = run(source, feed), run(source, feed, optimise)
    except ERRORS.Fail, ERRORS.InvalidArgument, ERRORS.RuntimeException:
        assert next(iter(feed.values())).size == 0
        return
    for actual, wanted, fused in zip(run(result, feed, optimise), plain, same_way, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        # The runtime's kernels differ among themselves on what follows a NaN.
        settled = np.isclose(wanted, fused, 1e-3, 1e-3) & ~np.isnan(wanted)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        limit = 2e-5 * largest if wanted.dtype.kind == "f" else steps
        np.testing.assert_allclose(actual[settled].astype(float), wanted[settled], 0, limit)


def answer_trial(model, is_exact):
    """Make a tuned model act as on a processor whose int8 products are exact, or are not."""
    answer = Builder(model).const(np.array(is_exact), name="exact_int8")
    for node in model.graph:
        if node.op_type == "If" and node.inputs[0].name.startswith("exact_int8"):
            node.replace_input_with(0, answer)


def as_run(model):
    """Return the graph that ONNX Runtime runs by default."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        ort.InferenceSession(as_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath).graph


def kernels(model):
    return Counter(node.op_type for node in as_run(model).node)
