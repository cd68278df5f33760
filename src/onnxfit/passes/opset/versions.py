"""Restating one node for another opset, with its meaning kept.

What the schemas show is handled here: a setting that moves between an attribute and an input, and
one that the other version lacks. Changes of meaning are in ``adapters``.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import is_used, replace_node
from onnxfit.graph.schemas import Schema, find_schema
from onnxfit.graph.shapes import rank
from onnxfit.passes.opset.adapters import ADAPTERS
from onnxfit.passes.opset.change import CannotMove, OpsetChange

_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
_INPUT_NAMES = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}
_ATTRIBUTE_NAMES = {(op_type, new): old for (op_type, old), new in _INPUT_NAMES.items()}
# These affect only the types that came with them, or leave the runtime a freedom.
_DISPENSABLE = {"saturate", "round_mode", "stash_type", "sorted", "seed"}
_NEGATIVE_AXES = 11


def counterpart(op_type: str, opset: int) -> tuple[str, Schema] | None:
    """Return the operator that does another's job at an opset, with its schema."""
    for name in (op_type, _SUCCESSORS.get(op_type), "Upsample" if op_type == "Resize" else None):
        schema = find_schema("", name, opset) if name else None
        if name and schema and not (schema.standard and schema.standard.deprecated):
            return name, schema
    return None


def restate(model: ir.Model, node: ir.Node, written_for: int) -> Sequence[ir.Value | None]:
    """Make a node that was written for one opset mean the same at the model's.

    Return the values that now stand for its outputs.
    """
    opset = model.opset_imports[""]
    old = None if node.domain else find_schema("", node.op_type, written_for)
    if old is None or old is find_schema("", node.op_type, opset):
        return node.outputs
    found = counterpart(node.op_type, opset)
    if found is None:
        if old.standard and old.standard.deprecated and opset > written_for:
            return node.outputs  # It is no more out of date than it was.
        raise CannotMove(f"it does not exist below opset {old.since}")
    op_type, new = found
    if (op_type, new.since) == (node.op_type, old.since):
        return node.outputs
    change = OpsetChange(Builder(model, before=node), node, written_for, old, new)
    adapter = ADAPTERS.get(node.op_type)
    if adapter and (results := adapter(change)) is not None:
        replace_node(model, node, *results)
        return results
    if change.falls_below(_NEGATIVE_AXES):
        _count_axes_from_front(change)
    _inputs_to_attributes(change)
    _attributes_to_inputs(change)
    _drop_outputs(change)
    while node.inputs and node.inputs[-1] is None:  # Old readers trip over these.
        node.resize_inputs(len(node.inputs) - 1)
    node.op_type = op_type
    return node.outputs


def _count_axes_from_front(change: OpsetChange) -> None:
    node = change.node
    for name in ("axis", "axes"):
        axes = change.setting(name)
        if not isinstance(axes, int | list) or min(np.ravel(axes), default=0) >= 0:
            continue
        if axes == -1 and change.new_default(name) == -1:
            continue
        count = rank(node.inputs[0])
        if count is None:
            raise CannotMove("a negative axis needs a known rank; give --shape")
        if node.op_type in ("Unsqueeze", "OneHot"):  # These count along their output.
            count += np.size(axes)
        change.set(name, np.where(np.less(axes, 0), np.add(axes, count), axes).tolist())


def _inputs_to_attributes(change: OpsetChange) -> None:
    node, kept = change.node, len(change.new.inputs)
    if len(change.old.inputs) <= kept:
        return
    for index, value in list(enumerate(node.inputs))[kept:]:
        if value is None:
            continue
        formal = change.old.input(index).name
        name = _ATTRIBUTE_NAMES.get((node.op_type, formal), formal)
        kind = change.new.attributes.get(name)
        if kind is None:
            raise CannotMove(f"its input {formal} has no equivalent")
        numbers = np.ravel(change.constant(formal)).tolist()
        if kind in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            numbers = [float(number) for number in numbers]
        if numbers:
            single = kind in (ir.AttributeType.INT, ir.AttributeType.FLOAT)
            node.attributes[name] = ir.Attr(name, kind, numbers[0] if single else numbers)
    node.resize_inputs(min(kept, len(node.inputs)))


def _attributes_to_inputs(change: OpsetChange) -> None:
    node = change.node
    for name, given in list(node.attributes.items()):
        if name in change.new.attributes or name not in change.old.attributes:
            continue
        del node.attributes[name]
        formal = _INPUT_NAMES.get((node.op_type, name), name)
        if (position := change.new.position(formal)) is not None:
            change.set_input(position, _as_input(change, given))
        elif name not in _DISPENSABLE and not _changes_nothing(change, given):
            raise CannotMove(f"{name}={given.value!r} has no equivalent")


def _as_input(change: OpsetChange, given: ir.Attr) -> ir.Value:
    if given.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
        return change.b.const(
            [given.value] if given.name == "k" else given.value, ir.DataType.INT64
        )
    like_data = change.node.op_type in ("Clip", "Pad")
    with np.errstate(over="ignore"):  # Past the type's range, a bound is no bound.
        return change.b.const(given.value, change.data.dtype if like_data else ir.DataType.FLOAT)


def _changes_nothing(change: OpsetChange, given: ir.Attr) -> bool:
    if given.name == "dilations":
        return all(step == 1 for step in given.value)
    return bool(given.value == change.setting(given.name))  # With it gone, this is the default.


def _drop_outputs(change: OpsetChange) -> None:
    node, kept = change.node, len(change.new.outputs)
    if len(change.old.outputs) > kept and len(node.outputs) > kept:
        if any(map(is_used, node.outputs[kept:])):
            raise CannotMove(f"its output {change.old.output(kept).name} has no equivalent")
        node.resize_outputs(kept)
