"""Tensor lists whose items may differ in shape, as ONNX sequences.

Few runtimes have sequences, so a list is one only where nothing makes its items agree: they are
set one by one, with no declared shape, and are joined or read singly instead of being stacked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfit.graph.shapes import dims
from onnxfit.importers.tflite.context import BOOL, INT64, Context, Value
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor

_WRITERS = {"FlexTensorListSetItem", "FlexTensorListPushBack"}
_JOINERS = {"FlexTensorListConcat", "FlexTensorListConcatV2"}
_SINGLE_READERS = {"FlexTensorListGetItem", "FlexTensorListPopBack"}
_STACKERS = {"FlexTensorListStack", "FlexTensorListGather"}


@dataclass(eq=False)
class Family:
    """The tensors that are one list at different times, and the operators on them."""

    operators: list[Operator] = field(default_factory=list)
    item: list[int | None] | None = None
    """The sizes that the items so far have in common."""

    def needs_sequence(self, declared: Sequence[int] | None) -> bool:
        names = {operator.name for operator in self.operators}
        if "FlexRaggedTensorFromVariant" in names or "FlexTensorListSplit" in names:
            return True
        if names & _STACKERS or not names & _WRITERS:
            return False
        sizes = declared or [-1] * (declared is None)
        return bool(
            (names & _JOINERS and -1 in sizes[:1]) or (names & _SINGLE_READERS and -1 in sizes)
        )

    def ragged_type(self) -> ir.DataType | None:
        encoders = (op for op in self.operators if op.name == "FlexRaggedTensorFromVariant")
        return next((operator.outputs[-1].dtype for operator in encoders), None)


def family_of(b: Context, tensor: Tensor) -> Family:
    if "lists" not in b.translator.memory:
        b.translator.memory["lists"] = _families(b.translator.source)
    families: dict[Tensor, Family] = b.translator.memory["lists"]
    return families.setdefault(tensor, Family())


def _families(source: Model) -> dict[Tensor, Family]:
    leaders: dict[Tensor, Tensor] = {}

    def leader(tensor: Tensor) -> Tensor:
        while leaders.setdefault(tensor, tensor) is not tensor:
            leaders[tensor] = tensor = leaders[leaders[tensor]]
        return tensor

    def lists(tensors: Sequence[Tensor | None]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor and tensor.type == "VARIANT"]

    operators = [operator for subgraph in source.subgraphs for operator in subgraph.operators]
    for operator in operators:
        groups = [] if operator.subgraphs else [lists([*operator.inputs, *operator.outputs])]
        for body in (source.subgraphs[index] for index in operator.subgraphs):
            # Arguments are matched from the end, since a branch keeps its first input to itself.
            groups += map(lists, zip(operator.inputs[::-1], body.inputs[::-1], strict=False))
            groups += map(lists, zip(operator.outputs, body.outputs, strict=False))
        if operator.name == "WHILE":
            groups += map(lists, zip(operator.inputs, operator.outputs, strict=True))
        for first, *others in filter(None, groups):
            for other in others:
                leaders[leader(other)] = leader(first)
    families: dict[Tensor, Family] = {}
    for operator in operators:
        for tensor in lists([*operator.inputs, *operator.outputs]):
            families[tensor] = families.setdefault(leader(tensor), Family())
            families[tensor].operators.append(operator)
    return families


def is_sequence(value: Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def unset_sequence(b: Context, count: Value, dtype: ir.DataType) -> Value:
    """An item of another rank comes and goes, so that inference supposes no rank for the others."""
    items = b.SplitToSequence(b.Expand(zero := b.const(0, dtype), count))
    return _described(b.SequenceErase(_described(b.SequenceInsert(items, zero), None)), None)


def with_item(b: Context, items: Value, item: Value, index: Value | None = None) -> Value:
    """Set an item, which may be the one after the last. With no index, append it."""
    family, sizes = family_of(b, b.output), dims(item)
    if family.item is not None and sizes is not None and len(sizes) == len(family.item):
        sizes = [
            ours if ours == theirs else None
            for ours, theirs in zip(sizes, family.item, strict=True)
        ]
    family.item = sizes
    if index is not None:
        index, erase, keep = b.int64(index), b.nested("replace"), b.nested("append")
        ends = [
            _described(erase.SequenceErase(items, index), None),
            _described(keep.Identity(items), None),
        ]
        is_set = b.Less(index, b.SequenceLength(items))
        items = b.If(is_set, then_branch=erase.close(ends[:1]), else_branch=keep.close(ends[1:]))
    return _described(b.SequenceInsert(items, item, index), None)


def item_at(b: Context, items: Value, index: Value) -> Value:
    return _described(b.SequenceAt(items, index), _item_sizes(b, items))


def joined(b: Context, items: Value) -> tuple[Value, Value]:
    """Return the items along their first axis, and how long each is."""
    sizes, body = _item_sizes(b, items), b.nested("length")
    index, goes_on = (body.parameter(ir.TensorType(dtype), []) for dtype in (INT64, BOOL))
    length = body.Gather(body.Shape(body.SequenceAt(items, index)), np.int64(0))
    lengths = b.Loop(
        b.SequenceLength(items), np.True_, body=body.close([goes_on, _described(length, [])])
    )
    return _described(
        b.ConcatFromSequence(items, axis=0), sizes and [None, *sizes[1:]]
    ), _described(lengths, [None])


def _item_sizes(b: Context, items: Value) -> list[int | None] | None:
    """The first size is the one that differs, even if no item so far shows that."""
    sizes = family_of(b, b.input(0)).item or dims(items)
    return sizes and [None, *sizes[1:]]


def _described(value: Value, sizes: Sequence[int | None] | None) -> Value:
    value.shape = None if sizes is None else ir.Shape(sizes)
    return value
