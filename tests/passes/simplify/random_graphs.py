"""Random graphs that are rich in Transposes and shape arithmetic, and run at any input size."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.shapes import dims, infer_shapes, rank
from onnxfit.graph.shapes.sizes import sizes


class RandomGraph:
    """Each ``step_`` method adds a few nodes after a value, or returns None if they do not fit."""

    def __init__(self, seed, opset):
        self.rng = np.random.default_rng(seed)
        shape = [self.pick([1, 2, 3, 4, 4, f"d{axis}"]) for axis in range(self.pick([3, 4, 4]))]
        x = ir.val("x", ir.DataType.FLOAT, shape)
        graph = ir.Graph([x], [], nodes=[], opset_imports={"": opset}, name="random")
        self.model = ir.Model(graph, ir_version=10)
        self.b, self.values = Builder(self.model), [x]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_transpose] * 8 + [self.step_binary] * 3 + [self.step_conv] * 2
        for _ in range(self.rng.integers(4, 24)):
            source = self.values[-1] if self.rng.random() < 0.75 else self.pick(self.values)
            result = self.pick(steps)(source)
            if result is not None and 2 <= rank(result) <= 5:
                self.values.append(result)
        outputs = [self.values[-1], *(v for v in self.values if self.rng.random() < 0.1)]
        graph.outputs.extend(self.b.Identity(v) if v is x else v for v in dict.fromkeys(outputs))
        infer_shapes(self.model)

    def feed(self):
        shape = [size or self.pick([1, 2, 3, 5]) for size in dims(self.model.graph.inputs[0])]
        return {"x": self.numbers(*shape)}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def axis(self, x):
        return int(self.rng.integers(-rank(x) if self.b.opset >= 11 else 0, rank(x)))

    def weights(self, *shape):
        if self.rng.random() < 0.25:
            return self.b.Cast(self.numbers(*shape).astype(np.float16), to=ir.DataType.FLOAT)
        return self.b.const(self.numbers(*shape))

    def operand(self, x):
        shape = [self.pick([size or 1, 1]) for size in dims(x)]
        return self.weights(*shape[self.rng.integers(rank(x) + 1) :])

    def size(self, x, axis):
        return self.b.Unsqueeze(self.b.Gather(self.b.Shape(x), np.int64(axis)), axes=[0])

    def step_transpose(self, x):
        usual = [[0, 3, 1, 2], [0, 2, 3, 1]] if rank(x) == 4 else []
        return self.b.Transpose(x, perm=self.pick([*usual, self.rng.permutation(rank(x))]))

    def step_unary(self, x):
        return self.b.op(self.pick(["Relu", "Tanh", "Neg", "Sigmoid", "Identity"]), x)

    def step_constant_operand(self, x):
        operands = [x, self.operand(x)][:: self.pick([1, -1])]
        return self.b.op(self.pick(["Add", "Sub", "Mul"]), *operands)

    def step_prelu(self, x):
        return self.b.PRelu(x, self.operand(x))

    def step_binary(self, x):
        """Join another value, transposed to fit if need be."""
        other = self.pick(self.values)
        for _ in range(8):
            perm = self.pick([np.arange(rank(other)), self.rng.permutation(rank(other))])
            pairs = zip(sizes(x)[::-1], [sizes(other)[axis] for axis in perm[::-1]], strict=False)
            if all(a == b or 1 in (a, b) for a, b in pairs):
                fitted = other if (np.diff(perm) > 0).all() else self.b.Transpose(other, perm=perm)
                return self.b.op(self.pick(["Add", "Sub"]), x, fitted)
        return None

    def step_reduce(self, x):
        axes = sorted({self.axis(x) % rank(x) for _ in range(2)})
        op_type = self.pick(["ReduceMean", "ReduceMax", "ReduceSum"])
        return self.b.op(op_type, x, axes=axes, keepdims=self.pick([0, 1]))

    def step_argmax(self, x):
        if x is not self.values[0] and x.producer().op_type != "Transpose":
            return None
        # Coarse values, so that rounding cannot change the winner.
        index = self.b.ArgMax(self.b.Floor(x), axis=self.axis(x), keepdims=self.pick([0, 1]))
        return self.b.Cast(index, to=ir.DataType.FLOAT)

    def step_concat(self, x):
        return self.b.Concat(x, self.b.Tanh(x), axis=self.axis(x))

    def step_split(self, x):
        axis = self.axis(x)
        if (dims(x)[axis] or 0) < 2:
            return None
        parts = self.b.node("Split", x, split=[1, dims(x)[axis] - 1], axis=axis, outputs=2).outputs
        self.values.append(parts[0])
        return parts[1]

    def step_slice(self, x):
        if self.b.opset < 10:
            return self.b.Slice(x, starts=[0], ends=[2], axes=[self.axis(x)])
        start, end, step = self.pick([(0, 2**62, 1), (-1, -(2**62), -1), (0, 2, 1), (0, 9, 2)])
        return self.b.Slice(x, [start], [end], [self.axis(x)], [step])

    def step_pad(self, x):
        pads = self.rng.integers(2, size=(2, rank(x)))
        pads[:, : self.pick([0, 2])] = 0
        return self.b.Pad(x, pads=pads.ravel().tolist())

    def step_computed_pad(self, x):
        """Pad to an even size, then perhaps cut back to the old one."""
        if self.b.opset < 11:
            return None
        axis = self.axis(x) % rank(x)
        size = self.size(x, axis)
        even = self.b.Mul(self.b.Div(self.b.Add(size, 1), 2), 2)
        pads = [np.array([0])] * (2 * rank(x))
        pads[rank(x) + axis] = self.b.Sub(even, size)
        padded = self.b.Pad(x, self.b.Concat(*pads, axis=0))
        return self.b.Slice(padded, [0], self.pick([size, even]), [axis])

    def step_softmax(self, x):
        return self.b.Softmax(x, axis=self.axis(x))

    def step_unsqueeze(self, x):
        return self.b.Unsqueeze(x, axes=[self.axis(x)])

    def step_squeeze(self, x):
        units = [axis for axis, size in enumerate(dims(x)) if size == 1]
        return self.b.Squeeze(x, axes=[self.pick(units)]) if units else None

    def step_reshape(self, x):
        parts, axis = [self.size(x, axis) for axis in range(rank(x))], self.axis(x) % rank(x)
        match self.pick(["merge", "solve", "insert", "swap"]):
            case "merge" if axis:
                parts[axis - 1 : axis + 1] = [self.b.Mul(parts[axis - 1], parts[axis])]
            case "solve":
                parts[axis:] = [np.array([-1])]
            case "insert":
                parts.insert(axis, np.array([1]))
            case _:
                parts.reverse()
        return self.b.Reshape(x, self.b.Concat(*parts, axis=0))

    def step_tile(self, x):
        return self.b.Tile(x, [self.pick([1, 1, 2]) for _ in range(rank(x))])

    def step_expand(self, x):
        mean = self.b.ReduceMean(x, axes=[self.axis(x)])
        return self.b.Expand(mean, self.b.Shape(x)) if self.b.opset >= 8 else None

    def step_gather(self, x):
        return self.b.Gather(x, np.array(self.pick([0, [0], [-1, 0]])), axis=self.axis(x))

    def step_quantize(self, x):
        if self.b.opset < 13:
            return None
        axis = self.axis(x)
        shape = self.pick([(), (dims(x)[axis] or 1,)])
        scale = self.rng.uniform(0.05, 0.2, shape).astype(np.float32)
        zero = self.rng.integers(100, 150, shape).astype(np.uint8)
        quantized = self.b.QuantizeLinear(x, np.asarray(scale), np.asarray(zero), axis=axis)
        return self.b.DequantizeLinear(quantized, np.asarray(scale), np.asarray(zero), axis=axis)

    def step_conv(self, x):
        if rank(x) not in (3, 4) or (channels := dims(x)[1]) is None:
            return None
        size, count = self.pick([1, 3]), rank(x) - 2
        weights = self.weights(channels, channels, *[size] * count)
        bias = self.pick([None, self.numbers(channels)])
        op_type = self.pick(["Conv", "Conv", "ConvTranspose"])
        y = self.b.op(op_type, x, weights, bias, pads=[size // 2] * 2 * count)
        if self.rng.random() < 0.3:
            gain, shift, mean, spread = (self.numbers(channels) for _ in range(4))
            return self.b.BatchNormalization(y, gain, shift, mean, spread**2 + np.float32(0.1))
        return y

    def step_dense(self, x):
        if None in dims(x)[1:]:
            return None
        flat = self.b.Flatten(x)
        return self.b.MatMul(flat, self.weights(dims(flat)[1], 3))

    def step_resize(self, x):
        if self.b.opset < 13 or rank(x) != 4:
            return None
        doubled = self.b.Mul(self.b.Slice(self.b.Shape(x), [2], [4]), 2)
        spatial = self.pick([doubled, np.array([3, 6]), np.array([4, 4])])
        target = self.b.Concat(self.size(x, 0), self.size(x, 1), spatial, axis=0)
        return self.b.Resize(x, sizes=target, mode=self.pick(["nearest", "linear"]))
