"""Repairing the type errors that other converters leave, most of all in float16 models.

One walk gives each value the type that its node really makes. Where that is not what the next node
or an output needs, a Cast goes in between. What no cast can fix, such as an integer added to a
float, is left for the runtime to report.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache, partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant
from onnxfit.graph.edit import following, interpose, is_used, replace_value
from onnxfit.graph.floats import tensor_type
from onnxfit.graph.names import name_of
from onnxfit.graph.schemas import Schema, find_schema, parse_type, type_string
from onnxfit.graph.scopes import all_nodes, subgraphs
from onnxfit.graph.shapes import infer_node
from onnxfit.graph.tensors import Array
from onnxfit.importers.source import Repair
from onnxfit.passes.legalize.integer_ranges import capacity
from onnxfit.targets.profile import NEWEST_OPSET, element_name

Dtypes = tuple[DataType | None, ...]

_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16)
_INTEGERS = (DataType.INT32, DataType.INT64)
_LARGEST_DENOMINATOR = 32


def repair(model: ir.Model) -> list[Repair]:
    """Repair a sorted and named model whose values still have the types that its file declares."""
    repairer = _Repairer(model)
    repairer.import_opsets()
    repairer.walk(model.graph)
    return repairer.repairs


class _Repairer:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.repairs = model, list[Repair]()

    def import_opsets(self) -> None:
        imports, missing = self.model.opset_imports, dict[str, list[ir.Node]]()
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
        for node in all_nodes(self.model.graph):
            if node.domain not in imports:
                missing.setdefault(node.domain, []).append(node)
        for domain, nodes in missing.items():
            imports[domain] = opset = _likely_opset(domain, nodes)
            cause = f"the model imports no opset for the domain {domain or 'ai.onnx'}"
            self.repairs.append(Repair(name_of(nodes[0]), cause, f"imported opset {opset}"))

    def walk(self, graph: ir.Graph) -> None:
        promised = [tensor_type(value) for value in graph.outputs]
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._settle(name_of(value), value, value.const_value.dtype)
        for node in list(graph):
            if bodies := subgraphs(node):
                for body in bodies:
                    self.walk(body)
                self._control_flow(node, bodies)
            else:
                self._node(node)
        for index, dtype in enumerate(promised):
            self._give(graph, index, dtype)

    def _node(self, node: ir.Node) -> None:
        operator = node.domain, node.op_type, self.model.opset_imports[node.domain]
        if node.op_type == "SequenceInsert" and len(node.inputs) > 1 and node.inputs[0]:
            self._feed(node, 1, node.inputs[0].dtype, "its tensor", "its sequence holds")
        present = tuple(map(tensor_type, node.inputs))
        needed = _needed_inputs(*operator, present, None)
        if needed != present:
            self._repair_inputs(node, operator, present)
            return
        for value, dtype in zip(node.outputs, self._results(node, operator, present), strict=True):
            self._settle(name_of(node), value, dtype)

    def _repair_inputs(
        self, node: ir.Node, operator: tuple[str, str, int], present: Dtypes
    ) -> None:
        schema, declared = find_schema(*operator), [tensor_type(value) for value in node.outputs]
        assert schema is not None
        needed = _needed_inputs(*operator, present, next(iter(declared), None))
        for index, (has, needs) in enumerate(zip(present, needed, strict=True)):
            if has is not None and needs is not None and has != needs:
                slot = schema.input(index)
                why = "its other inputs are" if type_string(has) in slot.allowed else "it must be"
                self._feed(node, index, needs, f"its input {slot.name}", why)
        # What follows was written for the types that the outputs were meant to have.
        meant = self._results(node, operator, present)
        made = self._results(node, operator, needed)
        for value, dtype, *wanted in zip(node.outputs, made, declared, meant, strict=True):
            value.type = ir.TensorType(dtype) if dtype else value.type
            target = wanted[0] or wanted[1]
            if target and _castable(dtype, target) and is_used(value):
                interpose(value, partial(following(self.model, value).cast, dtype=target))

    def _results(self, node: ir.Node, operator: tuple[str, str, int], inputs: Dtypes) -> Dtypes:
        """Return the types that a node makes from inputs of these types."""
        made = _bound_outputs(*operator, inputs, len(node.outputs))
        if None not in made or node.domain:
            return made
        if node.op_type == "Cast":
            to = attribute(node, "to")
            return (DataType(to) if to in _KNOWN_TYPES else None,) * len(made)
        if node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
            return (tensor.dtype,) * len(made)
        # Attributes decide, which only inference knows how to read. It must leave no trace.
        before = [(value.type, value.shape) for value in node.outputs]
        infer_node(self.model, node)
        inferred = tuple(
            known or tensor_type(v) for known, v in zip(made, node.outputs, strict=True)
        )
        for value, (kind, shape) in zip(node.outputs, before, strict=True):
            if isinstance(kind, ir.SequenceType) and not value.is_graph_output():
                self._redeclared(name_of(node), value, kind.dtype)
            else:
                value.type = kind or value.type
            value.shape = shape
        return inferred

    def _control_flow(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> None:
        if node.domain or node.op_type not in ("If", "Loop", "Scan"):
            return
        body = bodies[0]
        if node.op_type == "If":
            for index, ends in enumerate(zip(*(each.outputs for each in bodies), strict=False)):
                declared = tensor_type(node.outputs[index]) if index < len(node.outputs) else None
                dtype = _common(map(tensor_type, ends), declared)
                for each in bodies:
                    self._give(each, index, dtype)
        else:
            skipped = len(node.inputs) - len(body.inputs)  # Scan-8 starts with sequence lengths.
            for index, formal in enumerate(body.inputs if skipped >= 0 else ()):
                self._feed(
                    node,
                    index + skipped,
                    tensor_type(formal),
                    f"its input {index}",
                    "its body takes",
                )
            scanned = attribute(node, "num_scan_inputs", 0)
            carried = body.inputs[1:] if node.op_type == "Loop" else body.inputs[:-scanned]
            for index, formal in enumerate(carried[: len(body.outputs)]):
                self._give(body, index, tensor_type(formal))
        results = body.outputs[1:] if node.op_type == "Loop" else body.outputs
        for value, result in zip(node.outputs, results, strict=False):
            self._settle(name_of(node), value, tensor_type(result))

    def _settle(self, owner: str, value: ir.Value, dtype: DataType | None) -> None:
        """Give a value the type that it really has. A graph's outputs are reported later."""
        declared = tensor_type(value)
        if dtype is None or dtype == declared or (value.type is not None and declared is None):
            return
        value.type = ir.TensorType(dtype)
        if not value.is_graph_output():
            self._redeclared(owner, value, declared)

    def _redeclared(self, owner: str, value: ir.Value, was: DataType | None) -> None:
        if was not in (None, value.dtype):
            cause = f"it gives {_name(value.dtype)}, but {value.name} is declared as {_name(was)}"
            self.repairs.append(Repair(owner, cause, "corrected the declared type"))

    def _feed(self, node: ir.Node, index: int, dtype: DataType | None, what: str, why: str) -> None:
        value = node.inputs[index]
        if value is None or dtype is None or not _castable(value.dtype, dtype):
            return
        b, done = Builder(self.model, before=node), f"cast it to {_name(dtype)}"
        is_scales = node.op_type in ("Resize", "Upsample") and what.endswith("scales")
        if is_scales and (scales := constant(value)) is not None:
            repaired, done = b.const(_unrounded(scales)), "restored it as float32"
        else:
            repaired = b.Cast(value, to=dtype)
        node.replace_input_with(index, repaired)
        cause = f"{what} is {_name(value.dtype)}, but {why} {_name(dtype)}"
        self.repairs.append(Repair(name_of(node), cause, done))

    def _give(self, graph: ir.Graph, index: int, dtype: DataType | None) -> None:
        """Make an output of a graph have the type that it should."""
        value = graph.outputs[index]
        present = tensor_type(value)
        if dtype is None or present in (None, dtype):
            return
        owner = name_of(value.producer() or value)
        cause = f"it gives {_name(present)}, but the output {value.name} must be {_name(dtype)}"
        readers = list(value.uses())
        result = Builder(self.model, graph, prefix=name_of(value)).Cast(value, to=dtype)
        replace_value(self.model, value, result)
        for reader, position in readers:  # They were checked against the present type.
            reader.replace_input_with(position, value)
        self.repairs.append(Repair(owner, cause, f"cast it to {_name(dtype)}"))


_KNOWN_TYPES = frozenset(DataType) - {DataType.UNDEFINED}


def _name(dtype: DataType | None) -> str | None:
    return element_name(type_string(dtype or DataType.UNDEFINED))


def _castable(present: DataType | None, needed: DataType) -> bool:
    """Floats may change their width. Integers may only grow."""
    if present is None or present == needed:
        return False
    if present.is_integer() and needed.is_integer():
        return capacity(needed).holds(capacity(present))
    return present in _FLOATS and needed in _FLOATS


def _common(dtypes: Iterable[DataType | None], preferred: DataType | None) -> DataType | None:
    """Return the type that values should share: the preferred one among theirs, or a wide one."""
    present = [dtype for dtype in dict.fromkeys(dtypes) if dtype is not None]
    choices = sorted(
        present, key=lambda d: (d != preferred, d not in _FLOATS[:2] and d != DataType.INT64)
    )
    if {DataType.FLOAT16, DataType.BFLOAT16} <= set(present) and preferred not in present:
        choices.insert(0, DataType.FLOAT)
    return next((c for c in choices if all(d == c or _castable(d, c) for d in present)), None)


@cache
def _needed_inputs(
    domain: str, op_type: str, opset: int, present: Dtypes, declared: DataType | None
) -> Dtypes:
    """Return the input types that would satisfy the schema, given its first output's."""
    schema = find_schema(domain, op_type, opset)
    if schema is None or not schema.inputs:
        return present
    groups: dict[str, list[int]] = {}
    for index, dtype in enumerate(present):
        if dtype is not None and schema.input(index).homogeneous:
            groups.setdefault(schema.input(index).parameter, []).append(index)
    needed = list(present)
    for parameter, indices in groups.items():
        gives_it = schema.outputs and schema.output(0).parameter == parameter
        dtype = _common((present[index] for index in indices), declared if gives_it else None)
        allowed = schema.input(indices[0]).allowed
        if dtype is not None and type_string(dtype) not in allowed:
            others = [each for each in _FLOATS + _INTEGERS if type_string(each) in allowed]
            dtype = next((each for each in others if _castable(dtype, each)), None)
        for index in indices:
            needed[index] = dtype or present[index]
    return tuple(needed)


@cache
def _bound_outputs(domain: str, op_type: str, opset: int, inputs: Dtypes, count: int) -> Dtypes:
    """Return the output types that follow from the schema alone."""
    schema = find_schema(domain, op_type, opset)
    if schema is None or not schema.outputs:
        return (None,) * count
    bound: dict[str, DataType] = {}
    for index, dtype in enumerate(inputs if schema.inputs else ()):
        if dtype is not None and schema.input(index).homogeneous:
            bound.setdefault(schema.input(index).parameter, dtype)
    made = []
    for slot in map(schema.output, range(count)):
        only = parse_type(next(iter(slot.allowed))) if len(slot.allowed) == 1 else None
        fixed = only.dtype if isinstance(only, ir.TensorType) else None
        made.append(fixed or (bound.get(slot.parameter) if slot.homogeneous else None))
    return tuple(made)


def _unrounded(scales: Array) -> Array:
    """Undo the rounding of simple fractions: 0.33325 times 9 pixels is 2, and a third is 3."""
    restored = scales.astype(np.float32)
    for index, scale in np.ndenumerate(restored):
        if scales.itemsize == 2 and np.isfinite(scale):
            simple = np.float32(Fraction(float(scale)).limit_denominator(_LARGEST_DENOMINATOR))
            if simple.astype(scales.dtype) == scales[index]:
                restored[index] = simple
    return restored


def _likely_opset(domain: str, nodes: Sequence[ir.Node]) -> int:
    def reads(schema: Schema | None, node: ir.Node) -> bool:
        if schema is None or schema.standard is None:
            return False
        arity = schema.standard.min_input <= len(node.inputs) <= schema.standard.max_input
        return arity and node.attributes.keys() <= schema.attributes.keys()

    # For ONNX's own domain, the opsets that exporters use most come first.
    choices = range(1, 6) if domain else [*range(18, NEWEST_OPSET), *range(17, 6, -1)]
    for opset in choices:
        if all(reads(find_schema(domain, node.op_type, opset), node) for node in nodes):
            return opset
    return choices[0]
