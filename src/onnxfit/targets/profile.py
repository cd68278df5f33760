"""What a runtime accepts: its operators by type and opset, and how it computes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from onnxfit.graph.schemas import Schema, Slot, find_schema

OLDEST_OPSET = 7
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()
CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
RUNNERS = ("onnxruntime", "openvino", "myriad")
PASSES = ("ort-cpu", "uint8-products")
WORKAROUNDS = ("negative-indices", "bool-outputs", "conv-channels", "spelled-batch")

MAIN = ""
"""Stands for an operator's main type parameter, whose name differs between its versions."""

_ELEMENT = re.compile(r"(?:(?:seq|optional)\()*tensor\((\w+)\)+")
_FLOATS = ("tensor(float)", "tensor(float16)", "tensor(bfloat16)", "tensor(double)")
_PLAIN_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Kernel:
    """One way in which a target runs an operator, over a range of opsets."""

    types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Element types by type parameter. One that is left out takes all that the schema allows."""
    since: int = 1
    until: int | None = None

    def covers(self, opset: int) -> bool:
        return self.since <= opset and (self.until is None or opset <= self.until)


Operators = Mapping[tuple[str, str], Sequence[Kernel]]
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
    is_verifier: bool = False
    # How it computes.
    narrow_sums: bool = False
    rounds_float32: bool = False
    prefers_float32: bool = False
    fuses_patterns: bool = False
    # What is done to a model for it.
    passes: Sequence[str] = ()
    workarounds: Sequence[str] = ()
    # What it takes.
    min_opset: int = OLDEST_OPSET
    max_opset: int = NEWEST_OPSET
    static_shapes: bool = False
    falls_back: bool = False
    expands_functions: bool = False
    widens_float16: bool = False
    custom_operators: bool = False
    accepts_unlisted: bool = False
    operators: Operators = field(default_factory=dict, repr=False, hash=False)
    _answers: dict[object, bool] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def is_any_runtime(self) -> bool:
        return not self.runner and self.accepts_unlisted

    def accepts(self, domain: str, op_type: str, opset: int, types: Mapping[str, str]) -> bool:
        """Say whether the device itself runs an operator, at its domain's opset.

        ``types`` maps type parameters to strings such as ``tensor(float16)``, and may be partial.
        """
        question = (domain, op_type, opset, *types.items())
        if question not in self._answers:
            self._answers[question] = self._accepts(domain, op_type, opset, types)
        return self._answers[question]

    def _accepts(self, domain: str, op_type: str, opset: int, types: Mapping[str, str]) -> bool:
        schema = find_schema(domain, op_type, opset)
        if schema is not None and not allows(schema, types):
            return False
        kernels = self.operators.get((domain, op_type))
        if kernels is None and self.accepts_unlisted:
            return True
        kernels = [kernel for kernel in kernels or () if kernel.covers(opset)]
        if not kernels and self.expands_functions and schema and has_function_body(schema, opset):
            # A body is mostly arithmetic, in the type of the operator's data.
            kind = types.get(main_parameter(schema))
            return kind not in _FLOATS or self.accepts("", "Mul", opset, {"T": kind or ""})
        elements = {parameter: element_name(kind) for parameter, kind in types.items()}
        if schema is not None:
            elements[MAIN] = elements.get(main_parameter(schema))
        return any(
            all(elements.get(key) in (None, *names) for key, names in kernel.types.items())
            for kernel in kernels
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
