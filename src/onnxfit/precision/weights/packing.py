"""The nodes that read a rounded weight, in the float type that each of its readers computes in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor, operand
from onnxfit.graph.edit import remove_unused, replace_node
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.ir_version import lowest_ir_version
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_values, owner
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.graph.tensors import Array, RecastTensor, derived
from onnxfit.passes.rewrite import first, take_name
from onnxfit.precision.weights.find import Reader, Use, readers_of
from onnxfit.precision.weights.formats import Layout, Rounded, RoundedTensor

VENDOR = "com.microsoft"

_UINT8 = ir.DataType.UINT8
_STEP_TYPES = {
    (8, False): ir.DataType.INT8,
    (4, False): ir.DataType.INT4,
    (4, True): ir.DataType.UINT4,
}


def rounded_values(model: ir.Model) -> dict[ir.Value, tuple[RoundedTensor, float]]:
    """Return each rounded weight, with the factor that a rescaling gave it."""
    found = {}
    for value in all_values(model.graph):
        tensor, factor = constant_tensor(value), 1.0
        while isinstance(tensor, RecastTensor):
            factor *= tensor.factor
            tensor = tensor.source
        if isinstance(tensor, RoundedTensor):
            found[value] = tensor, factor
    return found


def needing_float32(model: ir.Model) -> list[ir.Node]:
    """Return the products in branches and loops that ONNX Runtime's CPU provider gets wrong.

    There it casts 16-bit scales as the model runs, after its 8-bit kernel has packed them as zeros.
    """
    return [
        reader.node
        for value, (tensor, _) in rounded_values(model).items()
        if tensor.format.layout is not Layout.VENDOR or tensor.format.rounds_inputs
        for reader in filter(None, readers_of(value))
        if reader.use is Use.PRODUCT and reader.node.graph is not model.graph
    ]


def pack(model: ir.Model) -> None:
    """Edit a model, so that it stores the codes of its rounded weights."""
    copies: dict[int, list[tuple[ir.Value, RoundedTensor, float]]] = {}
    for value, (tensor, factor) in rounded_values(model).items():
        copies.setdefault(id(tensor), []).append((value, tensor, factor))
    for (value, tensor, _), *others in copies.values():
        alike = copies[id(tensor)]
        readers = [(r, factor) for v, _, factor in alike for r in filter(None, readers_of(v))]
        home = Builder(model, model.graph if others else owner(value))
        store = _Store(home, name_of(value), tensor, [reader for reader, _ in readers])
        for reader, factor in readers:
            store.read(reader, factor)
    if copies:
        remove_unused(model)
        model.ir_version = max(model.ir_version, lowest_ir_version(model))


class _Scale(NamedTuple):
    """How one reader wants the scales."""

    factor: float
    dtype: ir.DataType


class _Store:
    """One weight's initializers, which all its readers share."""

    def __init__(
        self, home: Builder, name: str, tensor: RoundedTensor, readers: Sequence[Reader]
    ) -> None:
        self._home, self._name, self._tensor, self._format = home, name, tensor, tensor.format
        self._rows, self._depth = tensor.matrix_shape
        format, (reader, *others) = tensor.format, readers
        self._is_copied = format.is_copied and bool(others or reader.node.graph is not home.graph)
        """ONNX Runtime fuses only constants of the same graph that nothing else reads."""
        # MatMul wants a column for each output. Four bits can be copied only by turning them.
        self._is_turned = (
            any(each.use is Use.PRODUCT for each in readers)
            and format.layout is not Layout.VENDOR
            and not (self._is_copied and format.block)
        )
        self._parts: dict[object, ir.Value] = {}

    def read(self, reader: Reader, factor: float) -> None:
        node, use, layout = reader.node, reader.use, self._format.layout
        b, result = Builder(self._home.model, before=node), node.outputs[0]
        dtype = tensor_type(result) or FLOAT
        is_computed = layout is Layout.ARITHMETIC and use is not Use.PRODUCT
        # Only float32 arithmetic is sure to be folded as the model loads.
        is_narrow = dtype == self._format.scale_type and not is_computed
        scale = _Scale(factor, dtype if is_narrow else FLOAT)
        if layout is Layout.VENDOR:
            new = (
                self._multiplied(b, node, scale)
                if use is Use.PRODUCT
                else self._gathered(b, node, scale)
            )
        elif layout is Layout.ARITHMETIC and use is Use.LOOKUP:
            new = self._computed(b, node.inputs[1], scale)
        else:
            real = (
                self._computed(b, None, scale) if is_computed else self._dequantized(b, use, scale)
            )
            if use is Use.PRODUCT:
                node.attributes.pop("transB", None)
            elif self._is_turned and not is_computed:
                real = b.Transpose(real)
            elif static_shape(real) != (shape := self._tensor.shape.numpy()):
                real = b.Reshape(real, list(shape))
            node.replace_input_with(reader.slot, b.cast(real, dtype))
            return
        new = b.cast(new, dtype)
        new.shape = result.shape
        replace_node(b.model, node, take_name(b.model, new, result))

    def _dequantized(self, b: Builder, use: Use, scale: _Scale) -> ir.Value:
        format, block = self._format, self._format.block or None
        parts = [self._steps(), self._scales(b, scale)]
        if format.has_zero_point:
            parts.append(
                self._part("zero_points", ir.DataType.UINT4, self._laid(lambda r: r.zeros))
            )
        is_turned = self._is_turned
        if self._is_copied and is_turned:
            parts = [b.Reshape(part, list(static_shape(part) or ())) for part in parts]
        elif self._is_copied and use is Use.PRODUCT:
            parts, is_turned = [b.Transpose(part, perm=[1, 0]) for part in parts], True
        axis = int(is_turned != bool(block))
        return b.DequantizeLinear(*parts, axis=axis, block_size=block)

    def _computed(self, b: Builder, ids: ir.Value | None, scale: _Scale) -> ir.Value:
        """Return the rows with these ids, or all of them."""

        def floats(part: ir.Value, axis: int = 0) -> ir.Value:
            return b.cast(b.Gather(part, ids, axis=axis) if ids else part, FLOAT)

        scales, leading = (
            floats(self._scales(b, scale, as_stored=True)),
            rank(ids) or 0 if ids else 1,
        )
        if self._is_turned:
            real = b.Mul(floats(self._steps(), 1), scales)
            return b.Transpose(real, perm=[*range(1, leading + 1), 0])
        if not self._format.block:
            within_rows = list(range(1 - self._span(), 0))
            return b.Mul(floats(self._steps()), b.Unsqueeze(scales, axes=within_rows))
        # Gather takes no 4-bit type, so two codes share a byte: one from each half of a block.
        pairs = floats(self._part("quantized", _UINT8, _halves))
        high = b.Floor(b.Mul(pairs, 1 / 16))
        codes = b.Concat(b.Sub(pairs, b.Mul(high, 16.0)), high, axis=-1)
        zeros = floats(self._part("zero_points", _UINT8, lambda r: r.zeros))
        real = b.Mul(b.Sub(codes, b.Unsqueeze(zeros, axes=[-1])), b.Unsqueeze(scales, axes=[-1]))
        return b.Reshape(real, [*[0] * leading, self._depth])

    def _multiplied(self, b: Builder, node: ir.Node, scale: _Scale) -> ir.Value:
        format, x = self._format, first(node)
        sizes = {
            "K": self._depth,
            "N": self._rows,
            "accuracy_level": 4 * format.rounds_inputs or None,
        }
        product = self._vendor(
            b, scale, "MatMulNBits", b.cast(x, scale.dtype), self._blobs(), **sizes
        )
        if (alpha := attribute(node, "alpha", 1.0)) != 1:
            product = b.Mul(product, alpha)
        if (bias := operand(node, 2)) is None:
            return product
        bias, beta = b.cast(bias, scale.dtype), attribute(node, "beta", 1.0)
        return b.Add(product, bias if beta == 1 else b.Mul(bias, beta))

    def _gathered(self, b: Builder, node: ir.Node, scale: _Scale) -> ir.Value:
        table = b.Reshape(self._blobs(), [self._rows, -1])
        axes = {"gather_axis": 0, "quantize_axis": 1}
        return self._vendor(b, scale, "GatherBlockQuantized", table, node.inputs[1], **axes)

    def _vendor(
        self, b: Builder, scale: _Scale, kind: str, *inputs: ir.Value | None, **settings: Any
    ) -> ir.Value:
        format, zeros = self._format, None
        if format.has_zero_point:
            zeros = self._part("zero_points", _UINT8, lambda r: _nibbles(r.zeros))
        settings |= {"bits": format.bits, "block_size": format.block}
        result = b.node(
            kind, *inputs, self._scales(b, scale), zeros, domain=VENDOR, **settings
        ).outputs[0]
        result.type, result.shape = ir.TensorType(scale.dtype), None
        return result

    def _blobs(self) -> ir.Value:
        def blobs(rounded: Rounded) -> Array:
            codes = rounded.codes if rounded.format.bits == 8 else _nibbles(rounded.codes)
            return codes.reshape(*rounded.scales.shape, -1)

        return self._part("quantized", _UINT8, blobs)

    def _steps(self) -> ir.Value:
        format = self._format
        origin = np.uint8(0 if format.has_zero_point else format.middle)
        shape = [-1, *self._tensor.shape.numpy()[1:]] if self._span() > 2 else [-1, self._depth]
        steps = self._laid(lambda r: (r.codes - origin).view(np.int8).reshape(shape))
        return self._part("quantized", _STEP_TYPES[format.bits, format.has_zero_point], steps)

    def _span(self) -> int:
        """Return the codes' rank. A convolution's keep their shape, where each row is one block."""
        shape = self._tensor.shape.numpy()
        return len(shape) if shape[0] == self._rows and not self._format.block else 2

    def _scales(self, b: Builder, scale: _Scale, *, as_stored: bool = False) -> ir.Value:
        (factor, wanted), format = scale, self._format
        dtype = FLOAT if factor != 1 and wanted == FLOAT else format.scale_type

        def scales(rounded: Rounded) -> Array:
            values: Array = (rounded.scales * np.float32(factor)).astype(dtype.numpy())
            return values if format.block else values[:, 0]

        stored = self._part("scales", dtype, self._laid(scales), factor)
        return stored if as_stored else b.cast(stored, wanted)

    def _laid(self, make: Callable[[Rounded], Array]) -> Callable[[Rounded], Array]:
        return (lambda rounded: make(rounded).T) if self._is_turned else make

    def _part(
        self, role: str, dtype: ir.DataType, make: Callable[[Rounded], Array], factor: float = 1.0
    ) -> ir.Value:
        tensor, key = self._tensor, (role, dtype, factor, self._is_turned)
        if key not in tensor.packed:

            def compute() -> Array:
                return np.ascontiguousarray(make(tensor.load())).view(dtype.numpy())

            shape = list(make(tensor.first_row).shape)
            shape[-1 if self._is_turned else 0] = self._rows
            tensor.packed[key] = derived(compute, dtype, shape)
        if key not in self._parts:
            self._parts[key] = self._home.const(tensor.packed[key], name=f"{self._name}/{role}")
        return self._parts[key]


def _nibbles(codes: Array) -> Array:
    """Put each two codes of a row in one byte, the first in its low bits."""
    even = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    packed: Array = even[:, ::2] | even[:, 1::2] << 4
    return packed


def _halves(rounded: Rounded) -> Array:
    low, high = np.split(rounded.codes.reshape(*rounded.scales.shape, -1), 2, axis=-1)
    packed: Array = low | high << 4
    return packed
