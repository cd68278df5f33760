"""What each operator takes and gives at a given opset, from ONNX's and ONNX Runtime's schemas."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import onnx
import onnx_ir as ir

_VENDOR_DOMAINS = ("", "com.microsoft")  # ONNX Runtime also puts operators in the default domain.
_TENSOR_TYPES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType}


@dataclass(frozen=True)
class Slot:
    """A formal input or output.

    ``parameter`` is a type parameter such as ``T``, or a fixed type such as ``tensor(float)``.
    """

    name: str
    parameter: str
    allowed: frozenset[str]
    homogeneous: bool


@dataclass(frozen=True)
class Schema:
    """One version of an operator."""

    since: int
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    attributes: Mapping[str, ir.AttributeType]
    standard: onnx.defs.OpSchema | None
    """ONNX's own object, for the operators that it defines."""

    def input(self, index: int) -> Slot:
        """Return the slot of an actual input. The last one repeats."""
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Slot:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def position(self, name: str) -> int | None:
        """Return the index of the input with this formal name."""
        return self._positions.get(name)

    @cached_property
    def _positions(self) -> Mapping[str, int]:
        return {slot.name: index for index, slot in enumerate(self.inputs)}


def schema_of(model: ir.Model, node: ir.Node) -> Schema | None:
    """Return a node's schema at the model's opset, or None for an unknown operator."""
    return find_schema(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))


@cache
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return an operator's schema at an opset, or None if it has none there."""
    if onnx.defs.has(op_type, opset, domain):
        standard = onnx.defs.get_schema(op_type, opset, domain)
        return _describe(standard, standard)
    if domain not in _VENDOR_DOMAINS or onnx.defs.has(op_type, domain):
        return None
    known = [s for s in _vendor_schemas().get((domain, op_type), []) if s.since_version <= opset]
    return _describe(max(known, key=lambda s: s.since_version), None) if known else None


def type_string(kind: ir.TypeProtocol | ir.DataType) -> str:
    """Spell a type as the schemas do, such as ``seq(tensor(float16))``."""
    if isinstance(kind, ir.DataType):
        return _TENSOR_TYPES[kind]
    if type(kind) is ir.TensorType:
        return _TENSOR_TYPES[kind.dtype]
    if isinstance(kind, ir.SequenceType):
        return f"seq({type_string(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({type_string(kind.elem_type)})"
    return type_string(kind.dtype or ir.DataType.UNDEFINED)


def parse_type(spelling: str) -> ir.TypeProtocol | None:
    """Undo ``type_string``. Maps and opaque types give None."""
    kind, _, rest = spelling.partition("(")
    if kind == "tensor":
        return ir.TensorType(ir.DataType[rest[:-1].upper()])
    if kind in ("seq", "optional") and (inner := parse_type(rest[:-1])):
        return ir.SequenceType(inner) if kind == "seq" else ir.OptionalType(inner)
    return None


def _describe(source: Any, standard: onnx.defs.OpSchema | None) -> Schema:
    allowed = {c.type_param_str: frozenset(c.allowed_type_strs) for c in source.type_constraints}

    def slot(formal: Any) -> Slot:
        parameter = formal.type_str if standard else formal.typeStr
        homogeneous = formal.is_homogeneous if standard else formal.isHomogeneous
        return Slot(
            formal.name, parameter, allowed.get(parameter, frozenset([parameter])), homogeneous
        )

    return Schema(
        source.since_version,
        [slot(formal) for formal in source.inputs],
        [slot(formal) for formal in source.outputs],
        {name: ir.AttributeType(int(a.type)) for name, a in source.attributes.items()},
        standard,
    )


@cache
def _vendor_schemas() -> dict[tuple[str, str], list[Any]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    found: dict[tuple[str, str], list[Any]] = {}
    for schema in get_all_operator_schema():
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found
