"""What an operator's function builds with."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant, constant_tensor
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.shapes import dims, rank, static_shape
from onnxfit.graph.tensors import INLINE_BYTES, Array, derived
from onnxfit.importers.tflite.schema.model import Model, Operator, Quantization, Tensor
from onnxfit.importers.tflite.state import State

Value = ir.Value
FLOAT, INT32, INT64, BOOL = (ir.DataType[name] for name in ("FLOAT", "INT32", "INT64", "BOOL"))

_RARELY_SUPPORTED = (BOOL, ir.DataType.INT16, ir.DataType.UINT16)

ACTIVATION_RANGES = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def settings_of(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes as a builder takes them."""
    return {name: given.value for name, given in node.attributes.items()}


class Shared(Protocol):
    """What the operators of one model have in common, which its translator keeps."""

    source: Model
    model: ir.Model
    state: State
    constants: dict[Hashable, Value]
    memory: dict[Hashable, Any]

    def call(
        self, graph: ir.Graph, index: int, arguments: Sequence[Any], wanted: Sequence[Tensor] = ()
    ) -> list[Any]: ...

    def stored(self, b: Context, scope: dict[Tensor, Any], tensor: Tensor) -> Any: ...


class Context(Builder):
    """A builder for one operator, which ``operator`` describes."""

    def __init__(self, translator: Shared, graph: ir.Graph, operator: Operator, prefix: str):
        super().__init__(translator.model, graph, prefix=prefix)
        self.translator, self.operator, self.state = translator, operator, translator.state

    def unsupported(self, what: str) -> UnsupportedError:
        """Return the error for a variant of this operator, as in "with a dynamic axis"."""
        return UnsupportedError(f"{self.operator.title} {what} is not supported (at {self.prefix})")

    def input(self, index: int) -> Tensor:
        """Return the description of an input that is present."""
        tensor = self.operator.inputs[index]
        if tensor is None:
            raise ValueError(f"input {index} is omitted")
        return tensor

    @property
    def output(self) -> Tensor:
        """The description of the first output."""
        return self.operator.outputs[0]

    # Shapes and constants

    def dims(self, value: Value) -> list[int | None]:
        """Return a value's sizes, None for each dynamic one. Its rank has to be known."""
        if (sizes := dims(value)) is None:
            raise self.unsupported("on a tensor of unknown rank")
        return sizes

    def fixed_dims(self, value: Value, start: int = 0) -> list[int]:
        """Return ``value.shape[start:]``, which has to be known."""
        sizes = self.dims(value)[start:]
        if None in sizes:
            raise self.unsupported(f"with a dynamic shape for {name_of(value)}")
        return [size for size in sizes if size is not None]

    def rank(self, value: Value) -> int:
        return len(self.dims(value))

    def sizes(self, value: Value, start: int = 0, end: int | None = None) -> Value:
        """Return ``value.shape[start:end]`` as int64, constant where those sizes are."""
        known = dims(value)
        if known is not None and None not in known[start:end]:
            return self.const(known[start:end], INT64)
        return self.Shape(value, start=start or None, end=end)

    def size(self, value: Value, axis: int) -> Value:
        """Return the size of one axis, as a scalar."""
        return self.reshape(self.sizes(value, axis, axis + 1 or None), [])

    def positions(self, value: Value, axis: int = 0) -> Value:
        """Count along an axis from 0."""
        if (size := self.dims(value)[axis]) is not None:
            return self.const(np.arange(size, dtype=np.int64))
        return self.Range(0, self.size(value, axis), 1)

    def column(self, value: Value, index: int, axis: int = -1) -> Value:
        """Take one entry along an axis, which goes."""
        return self.Gather(value, np.int64(index), axis=axis)

    def vector(self, *parts: Value | int | Sequence[int]) -> Value:
        """Join integers, and scalars or vectors of them, into one int64 vector."""
        known = [constant(part) if isinstance(part, Value) else part for part in parts]
        if all(part is not None for part in known):
            return self.const([n for part in known for n in np.ravel(np.asarray(part))], INT64)
        pieces = []
        for part, array in zip(parts, known, strict=True):
            if isinstance(part, Value) and array is None:
                pieces.append(self.int64(part if rank(part) == 1 else self.Reshape(part, [-1])))
            else:
                pieces.append(self.const(np.ravel(np.asarray(array)), INT64))
        return self.Concat(*pieces, axis=0) if len(pieces) > 1 else pieces[0]

    def pack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        """Stack values along a new axis."""
        slices = [self.Unsqueeze(part, [axis]) for part in parts]
        return self.Concat(*slices, axis=axis) if len(slices) > 1 else slices[0]

    def int64(self, value: Value) -> Value:
        """Widen indices or sizes. A constant stays one."""
        if value.dtype != INT64 and (array := constant(value)) is not None:
            return self.const(array, INT64)
        return self.cast(value, INT64)

    def array(self, value: Value | None) -> Array | None:
        """Return a constant's real contents, even if it is stored as float16 or quantised."""
        node = None if value is None else value.producer()
        if value is None or node is None:
            return constant(value)
        if node.op_type not in ("Cast", "DequantizeLinear") or value.dtype is None:
            return None
        if (stored := self.array(node.inputs[0])) is None:
            return None
        real = stored.astype(value.dtype.numpy())
        if node.op_type == "Cast":
            return real
        axis, block = attribute(node, "axis", 0), attribute(node, "block_size")

        def spread(parameter: Value | None) -> Array:
            values = np.asarray(self.array(parameter), real.dtype)
            if block:
                return np.asarray(values.take(np.arange(real.shape[axis]) // block, axis))
            trailing = (1,) * (real.ndim - axis - 1) if values.ndim else ()
            return values.reshape(values.shape + trailing)

        scale, *zero_point = map(spread, node.inputs[1:])
        return np.asarray((real - sum(zero_point)) * scale)

    def static(self, value: Value, what: str) -> Any:
        """Return an input that has to be constant, as a Python number or list."""
        if (array := self.array(value)) is None:
            raise self.unsupported(f"with {what} computed at run time")
        return array.tolist()

    def axis(self, value: Value) -> int:
        """Return an axis that is given as an input."""
        return int(np.ravel(self.static(value, "an axis"))[0])

    def shared(self, key: Hashable, name: str, make: Callable[[], Any]) -> Value:
        """Return a constant of the main graph, which is made once for each key."""
        constants = self.translator.constants
        if key not in constants:
            constants[key] = Builder(self.model).const(make(), name=name or "constant")
        return constants[key]

    def widened(self, value: Value) -> Value:
        """Cast booleans and 16-bit integers to int32, for operators that runtimes lack them in."""
        return self.cast(value, INT32) if value.dtype in _RARELY_SUPPORTED else value

    # Layout

    def transpose(self, value: Value, perm: Sequence[int]) -> Value:
        """Transpose a value. Weights are transposed as stored, and only when they are written."""
        perm = tuple(perm)
        if perm == tuple(range(len(perm))):
            return value
        if (tensor := constant_tensor(value)) is not None and tensor.dtype != ir.DataType.STRING:
            shape = [tensor.shape.numpy()[axis] for axis in perm]
            return self._rearranged(value, perm, lambda array: array.transpose(perm), shape)
        node = value.producer()
        if node is None or not self._is_decoding(node):
            return self.Transpose(value, perm=perm)
        stored, *parameters = filter(None, node.inputs)
        settings = settings_of(node)
        if "axis" in settings:
            settings["axis"] = perm.index(settings["axis"])
        if "block_size" in settings:
            parameters = [self.transpose(parameter, perm) for parameter in parameters]
        return self.op(node.op_type, self.transpose(stored, perm), *parameters, **settings)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Reshape to sizes that are known but for one -1. Weights are reshaped as stored."""
        if static_shape(value) == tuple(shape):
            return value
        if (tensor := constant_tensor(value)) is not None and tensor.dtype != ir.DataType.STRING:
            sizes = np.broadcast_to(0, tensor.shape.numpy()).reshape(shape).shape
            return self._rearranged(value, ("to", sizes), lambda array: array.reshape(sizes), sizes)
        node = value.producer()
        if node is None or not self._is_decoding(node) or "axis" in node.attributes:
            return self.Reshape(value, list(shape), allowzero=1 if 0 in shape else None)
        stored, *parameters = filter(None, node.inputs)
        settings = settings_of(node)
        return self.op(node.op_type, self.reshape(stored, shape), *parameters, **settings)

    def channels_first(self, value: Value) -> Value:
        last = self.rank(value) - 1
        return self.transpose(value, [0, last, *range(1, last)])

    def channels_last(self, value: Value) -> Value:
        return self.Transpose(value, perm=[0, *range(2, self.rank(value)), 1])

    def _is_decoding(self, node: ir.Node) -> bool:
        """Runtimes fuse a DequantizeLinear only into the node that directly follows it."""
        is_weight = node.op_type == "Cast" and constant_tensor(node.inputs[0]) is not None
        return is_weight or node.op_type == "DequantizeLinear"

    def _rearranged(
        self, value: Value, key: Hashable, move: Callable[[Array], Array], shape: Sequence[int]
    ) -> Value:
        tensor = value.const_value
        assert tensor is not None

        def compute() -> Array:
            return np.array(move(tensor.numpy()), order="C", copy=None)

        return self.shared(
            (value, key), name_of(value), lambda: derived(compute, tensor.dtype, shape)
        )

    # Quantisation and activations

    def dequantize(self, value: Value, quantization: Quantization | None) -> Value:
        """Turn stored integers into the float32 numbers that they stand for."""
        if quantization is None or value.dtype is None:
            return value
        if value.dtype == INT64:  # The bias beside 16-bit activations, which ONNX has no type for.
            return self.Mul(self.cast(value, FLOAT), quantization.scale)
        if value.dtype == INT32 and quantization.zero_point.any():  # ONNX allows it none.
            steps = self.Sub(value, quantization.zero_point.astype(np.int32))
            return self.Mul(self.cast(steps, FLOAT), quantization.scale)
        return self._quantizing("DequantizeLinear", value, quantization, value.dtype)

    def quantize(self, value: Value, tensor: Tensor) -> Value:
        """Turn real numbers into the stored form of a quantised tensor."""
        assert tensor.quantization is not None
        if tensor.dtype == INT32:  # QuantizeLinear stops at 16 bits.
            steps = self.cast(self.Round(self.Div(value, tensor.quantization.scale)), INT32)
            return self.Add(steps, tensor.quantization.zero_point.astype(np.int32))
        return self._quantizing("QuantizeLinear", value, tensor.quantization, tensor.dtype)

    def real(self, value: Value, tensor: Tensor) -> Value:
        """Dequantise a stored value if its tensor is quantised."""
        return self.dequantize(value, tensor.quantization) if tensor.is_quantized else value

    def rounded(self, value: Value, tensor: Tensor) -> Value:
        """Round real numbers to those that a tensor can hold."""
        return self.real(self.quantize(value, tensor), tensor) if tensor.is_quantized else value

    def _quantizing(
        self, op_type: str, value: Value, quantization: Quantization, dtype: ir.DataType
    ) -> Value:
        def parameter(name: str, array: Array) -> Value:
            is_small = array.nbytes <= INLINE_BYTES
            key = (array.dtype, array.shape, array.tobytes() if is_small else (quantization, name))
            return self.shared(key, f"{self.prefix}/{name}", lambda: array)

        scale = self.cast(parameter("scale", quantization.scale), FLOAT)
        zero_point = None
        # Runtimes want the zero points of an integer kernel spelled out, but for its bias.
        if not (quantization.block_size or dtype == INT32) or quantization.zero_point.any():
            zero_point = parameter("zero_point", quantization.zero_point.astype(dtype.numpy()))
        axis = quantization.axis if quantization.scale.ndim else None
        block_size = quantization.block_size or None
        return self.op(op_type, value, scale, zero_point, axis=axis, block_size=block_size)

    def activation(self, value: Value, name: str) -> Value:
        """Apply a member of the schema's ``ActivationFunctionType``."""
        if name == "NONE":
            return value
        if name == "TANH":
            return self.Tanh(value)
        if name == "SIGN_BIT":
            return self.Cast(self.Less(value, 0), to=value.dtype)
        if name == "RELU" and value.dtype == FLOAT:
            return self.Relu(value)
        return self.Clip(self.widened(value), *ACTIVATION_RANGES[name])

    # Other subgraphs

    def call(self, subgraph: int, arguments: Sequence[Any]) -> list[Any]:
        """Translate another subgraph into this graph. Values go in and come out as stored."""
        return self.translator.call(self.graph, subgraph, arguments)

    def nested(self, name: str) -> Context:
        """Start the body of an If or a Loop. Add ``parameter``s and nodes, then ``close`` it."""
        name = fresh_name(self.model, f"{self.prefix}/{name}")
        return Context(self.translator, ir.Graph([], [], nodes=[], name=name), self.operator, name)

    def parameter(self, kind: ir.TypeProtocol | None, shape: Sequence[int | None] | None) -> Value:
        """Add an input to a nested graph."""
        value = Value(
            name=fresh_name(self.model, f"{self.prefix}/input"),
            type=kind,
            shape=None if shape is None else ir.Shape(shape),
        )
        self.graph.inputs.append(value)
        return value

    def close(self, results: Sequence[Value]) -> ir.Graph:
        """Give a nested graph its outputs, and return it."""
        for value in results:
            is_own = value.producer() is not None and value.graph is self.graph
            fresh = is_own and not value.is_graph_output()
            self.graph.outputs.append(value if fresh else self.Identity(value))
        return self.graph
