"""What a runtime accepts: its operators by type and opset, and how it computes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph.constants import operand, setting
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.kinds import VIEWS
from onnxfit.graph.schemas import Schema, Slot, find_schema, schema_of
from onnxfit.graph.shapes import rank

OLDEST_OPSET = 7
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()
RUNNERS = ("onnxruntime", "openvino", "myriad", "tensorrt", "opencv")
PASSES = ("ort-cpu", "uint8-products")
WORKAROUNDS = (
    "negative-indices",
    "bool-outputs",
    "conv-channels",
    "spelled-batch",
    "qdq-groups",
    "uint8-constants",
    "int8-constants",
    "norm-bias",
    "cubes",
    "vectors",
    "moved-weights",
    "float-products",
)

MAIN = ""
"""Stands for an operator's main type parameter, whose name differs between its versions."""

_ELEMENT = re.compile(r"(?:(?:seq|optional)\()*tensor\((\w+)\)+")
_FLOATS = ("tensor(float)", "tensor(float16)", "tensor(bfloat16)", "tensor(double)")
_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING)
_PLAIN_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Kernel:
    """One way in which a target runs an operator, over a range of opsets."""

    types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Element types by type parameter. One that is left out takes all that the schema allows."""
    since: int = 1
    until: int | None = None
    min_rank: int = 0
    """Of its first input."""
    max_rank: int | None = None
    same_type: Sequence[str] = ()
    """Type parameters that have to agree."""
    constant: Sequence[str] = ()
    """Inputs that must not be computed at run time, by their names in the schema."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """What an attribute or a constant input may hold: a list, or a table of ``min`` and ``max``."""

    def covers(self, opset: int) -> bool:
        return self.since <= opset and (self.until is None or opset <= self.until)

    def suits(self, model: ir.Model, node: ir.Node) -> bool:
        """Say whether a node meets all but the types and the opset. An unknown rank does."""
        if self.max_rank is not None and _highest_rank(node) > self.max_rank:
            return False
        if self.min_rank and rank(operand(node, 0)) in range(self.min_rank):
            return False
        schema = schema_of(model, node) if self.constant else None
        fixed = (operand(node, schema.position(name)) for name in self.constant) if schema else ()
        return all(is_fixed(value, "DequantizeLinear") for value in fixed) and all(
            _is_among(setting(model, node, name), choices) for name, choices in self.values.items()
        )


def _is_among(given: Any, choices: Any) -> bool:
    if given is None or isinstance(given, ir.Value):
        return given is None
    items = np.ravel(given).tolist()
    if not isinstance(choices, Mapping):
        return all(item in choices for item in items)
    low, high = choices.get("min", -np.inf), choices.get("max", np.inf)
    return all(not isinstance(item, str) and low <= item <= high for item in items)


def _highest_rank(node: ir.Node) -> int:
    return max(rank(value) or 0 for value in (*node.inputs, *node.outputs))


type Operators = Mapping[tuple[str, str], Sequence[Kernel]]
"""Kernels by domain and operator."""


@dataclass(frozen=True)
class Profile:
    """A target, as data. ``docs/targets.md`` says what each setting means."""

    name: str
    description: str = ""
    # What runs the result.
    runner: str = ""
    runtime: str = ""
    provider: str = ""
    plugin: str = ""
    provider_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    session_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    release: str = ""
    is_verifier: bool = False
    # How it computes.
    narrow_sums: bool = False
    rounds_float32: bool = False
    uses_tf32: bool = False
    prefers_float32: bool = False
    # What is done to a model for it.
    passes: Sequence[str] = ()
    workarounds: Sequence[str] = ()
    # What it takes.
    min_opset: int = OLDEST_OPSET
    max_opset: int = NEWEST_OPSET
    best_opset: int = 0
    max_ir_version: int = 0
    max_rank: int = 0
    static_shapes: bool = False
    falls_back: bool = False
    expands_functions: bool = False
    widens_float16: bool = False
    four_bit_kernels: bool = False
    custom_operators: bool = False
    accepts_unlisted: bool = False
    operators: Operators = field(default_factory=dict, repr=False, hash=False)
    refused: dict[object, str] = field(default_factory=dict, repr=False, hash=False)
    """What the real runtime has said during a job, by the ``likeness`` of the node it refused."""
    _answers: dict[object, Sequence[Kernel]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def is_any_runtime(self) -> bool:
        return not self.runner and self.accepts_unlisted

    def accepts(self, domain: str, op_type: str, opset: int, types: Mapping[str, str]) -> bool:
        """Say whether the device itself runs an operator, at its domain's opset.

        ``types`` maps type parameters to strings such as ``tensor(float16)``, and may be partial.
        """
        return bool(self._kernels(domain, op_type, opset, types))

    def takes(self, model: ir.Model, node: ir.Node, types: Mapping[str, str]) -> bool:
        """As ``accepts``, but for a node with its ranks and settings, were its types these."""
        opset = model.opset_imports.get(node.domain, 1)
        if self.refused and self.is_refused(node, types):
            return False
        # Views of a higher rank vanish once the nodes between them have been lowered.
        if self.max_rank and node.op_type not in VIEWS and _highest_rank(node) > self.max_rank:
            return False
        kernels = self._kernels(node.domain, node.op_type, opset, types)
        return any(kernel.suits(model, node) for kernel in kernels)

    def is_refused(self, node: ir.Node, types: Mapping[str, str]) -> bool:
        """What is refused in float32 counts as refused in every float type."""
        wide = {name: _FLOATS[0] if kind in _FLOATS else kind for name, kind in types.items()}
        return any(likeness(node, each) in self.refused for each in (types, wide))

    def _kernels(
        self, domain: str, op_type: str, opset: int, types: Mapping[str, str]
    ) -> Sequence[Kernel]:
        question = (domain, op_type, opset, *types.items())
        if question not in self._answers:
            self._answers[question] = self._find(domain, op_type, opset, types)
        return self._answers[question]

    def _find(
        self, domain: str, op_type: str, opset: int, types: Mapping[str, str]
    ) -> Sequence[Kernel]:
        schema = find_schema(domain, op_type, opset)
        if schema is not None and not allows(schema, types):
            return []
        kernels = self.operators.get((domain, op_type))
        if kernels is None and self.accepts_unlisted:
            return [Kernel()]
        kernels = [kernel for kernel in kernels or () if kernel.covers(opset)]
        if not kernels and self.expands_functions and schema and has_function_body(schema, opset):
            # A body is mostly arithmetic, in the type of the operator's data.
            kind = types.get(main_parameter(schema))
            fits = kind not in _FLOATS or self.accepts("", "Mul", opset, {"T": kind or ""})
            return [Kernel()] if fits else []
        elements = {parameter: element_name(kind) for parameter, kind in types.items()}
        if schema is not None:
            elements[MAIN] = elements.get(main_parameter(schema))
        return [
            kernel
            for kernel in kernels
            if all(elements.get(key) in (None, *names) for key, names in kernel.types.items())
            if len({types[name] for name in kernel.same_type if name in types}) < 2
        ]


def likeness(node: ir.Node, types: Mapping[str, str]) -> object:
    """Return what the nodes have in common that a runtime would treat alike."""
    plain = (each for each in node.attributes.values() if each.type in _PLAIN_ATTRIBUTES)
    return (
        node.domain,
        node.op_type,
        frozenset(types.items()),
        frozenset((each.name, str(np.ravel(each.value))) for each in plain),
        tuple((rank(value), is_fixed(value)) for value in node.inputs),
    )


def element_name(kind: str) -> str | None:
    """Name the elements of a type as profiles do: ``seq(tensor(float))`` holds ``float32``."""
    match = _ELEMENT.fullmatch(kind)
    return _PLAIN_NAMES.get(match[1], match[1]) if match else None


def element_names(kinds: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(None, map(element_name, kinds)))


def open_slots(schema: Schema) -> dict[str, Slot]:
    """Return the first slot of each type parameter that leaves a choice, inputs first."""
    found: dict[str, Slot] = {}
    for slot in (*schema.inputs, *schema.outputs):
        if len(slot.allowed) > 1:
            found.setdefault(slot.parameter, slot)
    return found


def main_parameter(schema: Schema) -> str:
    """Return the type parameter of an operator's data: the first that leaves a choice."""
    return next(iter(open_slots(schema)), MAIN)


def has_function_body(schema: Schema, opset: int) -> bool:
    """Say whether ONNX defines an operator by others, at this opset."""
    kinds = ("function_opset_versions", "context_dependent_function_opset_versions")
    return any(since <= opset for kind in kinds for since in getattr(schema.standard, kind, ()))


def allows(schema: Schema, types: Mapping[str, str]) -> bool:
    """Say whether a schema takes these types."""
    return all(
        types[slot.parameter] in slot.allowed
        for slot in (*schema.inputs, *schema.outputs)
        if slot.parameter in types
    )
