"""Dynamic sizes that can be compared, and what is known of the small vectors that hold them."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeGuard

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.tensors import Array

_MAX_ELEMENTS = 64
"""A longer vector is data, not a shape."""

_EXACT_BELOW = {
    ir.DataType.BOOL: 2,
    ir.DataType.INT32: 2**31,
    ir.DataType.INT64: 2**63,
    ir.DataType.FLOAT: 2**24,
    ir.DataType.DOUBLE: 2**53,
}
"""The types that shapes are computed in, and the whole numbers that each holds exactly."""

_MAX_TERMS = 8  # Forgetting longer histories keeps inference linear.
_serials = itertools.count()
_Unknown = tuple[int, str | None]
"""A serial number and a name."""


class Size(ir.SymbolicDim):
    """A size known only at run time: a whole factor times a product of unknowns.

    Two are equal only if they provably are. The name is just what gets written: exporters give
    one name, such as ``?`` or ``sequence``, to axes that differ.
    """

    def __init__(
        self, name: str | None = None, factor: int = 1, unknowns: tuple[_Unknown, ...] = ()
    ) -> None:
        self.factor, self.unknowns = factor, unknowns or ((next(_serials), name),)
        super().__init__(self.unknowns[0][1] if factor == 1 == len(self.unknowns) else None)
        self.broadcast_from: frozenset[Size] = frozenset()

    def __eq__(self, other: object) -> bool:
        if type(other) is Size:
            return self.factor == other.factor and self.unknowns == other.unknowns
        return other is not None and type(other) is not int and super().__eq__(other)

    def __hash__(self) -> int:
        return self.unknowns[0][0]


Dim = int | Size
Element = Dim | float | None
"""One number in a vector: a float only if it is not whole. None is any number, but a ``Size`` is
never negative."""


class Literal(NamedTuple):
    """A small constant in a form that can be hashed."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    content: bytes

    def array(self) -> Array:
        return np.frombuffer(self.content, self.dtype.numpy()).reshape(self.shape)


def sizes(value: ir.Value | None) -> tuple[Dim, ...] | None:
    """Return a value's shape in comparable form, or None if its rank is unknown."""
    if value is None or (shape := value.shape) is None:
        return None
    found = shape.dims
    for size in found:
        if type(size) is not Size and (type(size) is not int or size < 0):
            renew_sizes(value)
            return sizes(value)
    return found  # type: ignore[return-value]


def renew_sizes(value: ir.Value) -> None:
    """Make each dynamic axis of a value an unknown of its own, under the name that it has."""
    if (shape := value.shape) is not None:
        renewed = [
            (size if size >= 0 else Size()) if isinstance(size, int) else Size(size.value)
            for size in shape
        ]
        value.shape = ir.Shape(renewed, [shape.get_denotation(i) for i in range(len(shape))])


def is_negative(number: Element) -> bool:
    return isinstance(number, int | float) and number < 0


def is_size(number: Element) -> TypeGuard[Dim]:
    return type(number) is Size or (type(number) is int and number >= 0)


def product(factors: Iterable[Dim]) -> Dim:
    """Multiply sizes."""
    whole, dynamic = 1, []
    for each in factors:
        if isinstance(each, int):
            whole *= each
        else:
            dynamic.append(each)
    if not dynamic or whole == 0:
        return whole
    if whole == 1 and len(dynamic) == 1:
        return dynamic[0]
    unknowns = sorted(unknown for each in dynamic for unknown in each.unknowns)
    for each in dynamic:
        whole *= each.factor
    return Size(None, whole, tuple(unknowns)) if len(unknowns) <= _MAX_TERMS else Size()


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Divide sizes, or return None if there may be a remainder."""
    top, unknowns = _terms(dividend)
    bottom, cancelled = _terms(divisor)
    if bottom == 0 or top % bottom:
        return None
    for unknown in cancelled:
        if unknown not in unknowns:
            return None
        unknowns.remove(unknown)
    return Size(None, top // bottom, tuple(unknowns)) if unknowns else top // bottom


def _terms(size: Dim) -> tuple[int, list[_Unknown]]:
    return (size, []) if isinstance(size, int) else (size.factor, list(size.unknowns))


def broadcast(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """Return the shape that compatible shapes broadcast to."""
    longest = max(shapes, key=len)
    result = list(longest)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size is not result[axis]:
                result[axis] = _broadcast_pair(result[axis], size)
    return result


def _broadcast_pair(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int):
        return b if a == 1 else a
    if isinstance(b, int):
        return a if b == 1 else b
    if a == b or b in a.broadcast_from:
        return a
    if a in b.broadcast_from:
        return b
    either = Size(a.value if a.value == b.value else None)
    history = a.broadcast_from | b.broadcast_from
    either.broadcast_from = frozenset((a, b, *(history if len(history) <= _MAX_TERMS else ())))
    return either


def literal(value: ir.Value) -> Literal | None:
    """Return a constant of a few whole-byte numbers, or None for any other value."""
    if (tensor := constant_tensor(value)) is None:
        return None
    source, found = value.meta.get("literal", (None, None))
    if source is not tensor:
        dtype, found = tensor.dtype, None
        if tensor.size <= _MAX_ELEMENTS and dtype != ir.DataType.STRING and dtype.bitwidth >= 8:
            found = Literal(dtype, tuple(tensor.shape.numpy()), tensor.tobytes())
        value.meta["literal"] = tensor, found
    return found  # type: ignore[no-any-return]


def length(value: ir.Value) -> int | None:
    """Return the number of elements in a scalar or short vector that could hold a shape."""
    shape = value.shape
    if shape is None or len(shape) > 1 or type(value.type) is not ir.TensorType:
        return None
    count = shape[0] if len(shape) else 1
    short = isinstance(count, int) and 0 <= count <= _MAX_ELEMENTS
    return count if short and value.dtype in _EXACT_BELOW else None  # type: ignore[return-value]


def elements(value: ir.Value | None) -> tuple[Element, ...] | None:
    """Return what is known of each number in a scalar or short vector; None for other values."""
    if value is None or (count := length(value)) is None:
        return None
    if (given := literal(value)) is not None:
        return _literal_elements(given)
    return value.meta.get("elements") or (None,) * count


@lru_cache(maxsize=1024)
def _literal_elements(given: Literal) -> tuple[Element, ...]:
    return tuple(as_element(number, given.dtype) for number in given.array().ravel().tolist())


def as_element(number: Element, dtype: ir.DataType) -> Element:
    """Return a number as a type holds it, or None if it is out of the range that is tracked."""
    if number is None or type(number) is Size:
        return number
    assert isinstance(number, int | float)
    if not -_EXACT_BELOW[dtype] <= number < _EXACT_BELOW[dtype]:
        return None
    if dtype == ir.DataType.FLOAT:
        number = float(np.float32(number))
    whole = dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or number == int(number)
    return int(number) if whole else number
