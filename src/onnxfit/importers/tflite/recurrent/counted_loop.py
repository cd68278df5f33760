"""Seeing through the WHILE loops that TensorFlow writes for a walk over a sequence.

Such a loop counts from 0 to a limit, and fills a list by rebuilding all of it in each round.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import scalar
from onnxfit.graph.shapes import rank
from onnxfit.graph.shapes.sizes import elements, is_size, sizes
from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.schema.model import Operator, Subgraph, Tensor

Pattern = str | tuple[Any, ...]
"""A name, which stands for one tensor; or an operator's name followed by its inputs' patterns."""

Bindings = dict[str, Tensor]

ROUND = 1j
"""Index arithmetic is evaluated in complex numbers, with this for the number of the round."""

_COMMUTATIVE = ("ADD", "MUL")
_DEEPEST_INDEX = 6


class CountedLoop:
    """What is known of one WHILE, given the values that enter it."""

    def __init__(self, body: Subgraph, condition: Subgraph, arguments: Sequence[Any]) -> None:
        self.body, self._condition, self._arguments = body, condition, arguments
        self._makers = {t: op for op in (*body.operators, *condition.operators) for t in op.outputs}
        self.fixed: dict[Tensor, Any] = {}
        """The argument behind each input of the two subgraphs that no round changes."""
        self.counters: set[Tensor] = set()
        for position, argument in enumerate(arguments):
            given, result = body.inputs[position], body.outputs[position]
            copies = given, condition.inputs[position]
            if given is result:
                self.fixed.update(dict.fromkeys(copies, argument))
            elif isinstance(argument, Value) and scalar(argument) == 0:
                steps = self.matches(result, ("ADD", "count", "step"), {"count": given})
                if any(self.index(found["step"]) == [1] for found in steps):
                    self.counters.update(copies)

    def maker(self, tensor: Tensor | None, *names: str) -> Operator | None:
        """Return the operator behind a tensor, if it is one of these with no fused activation."""
        operator = self._makers.get(tensor) if tensor else None
        if operator is None or operator.name not in names:
            return None
        is_plain = operator.options.get("fused_activation_function", "NONE") == "NONE"
        return operator if is_plain else None

    def matches(
        self, tensor: Tensor | None, pattern: Pattern, known: Mapping[str, Tensor]
    ) -> Iterator[Bindings]:
        """Yield each way to bind a pattern's names so that it computes a tensor."""
        if isinstance(pattern, str):
            if tensor and known.get(pattern, tensor) is tensor:
                yield {**known, pattern: tensor}
            return
        name, *parts = pattern
        if (operator := self.maker(tensor, name)) and len(operator.inputs) == len(parts):
            for inputs in [operator.inputs, operator.inputs[::-1]][: 1 + (name in _COMMUTATIVE)]:
                ways = [dict(known)]
                for operand, part in zip(inputs, parts, strict=True):
                    ways = [way for so_far in ways for way in self.matches(operand, part, so_far)]
                yield from ways

    def index(self, tensor: Tensor | None) -> list[complex] | None:
        """Return a short vector's elements, if they are constants or counters plus constants."""
        array = self._evaluate(tensor, _DEEPEST_INDEX)
        return None if array is None else list(array)

    def _evaluate(self, tensor: Tensor | None, depth: int) -> Array | None:
        if tensor in self.counters:
            return np.array([ROUND])
        if tensor and tensor.data is not None and len(tensor.shape) < 2 and not tensor.quantization:
            is_short = tensor.data.size <= 8 and tensor.type != "STRING"
            return np.ravel(tensor.data.numpy()) if is_short else None
        operator = self.maker(tensor, "ADD", "CONCATENATION", "PACK", "RESHAPE", "EXPAND_DIMS")
        if operator is None or not depth or len(operator.inputs) > 8:
            return None
        inputs = operator.inputs[: 1 if operator.name in ("RESHAPE", "EXPAND_DIMS") else None]
        parts = []
        for operand in inputs:
            if (part := self._evaluate(operand, depth - 1)) is None:
                return None
            parts.append(part)
        return np.add(*parts) if operator.name == "ADD" else np.concatenate(parts)

    def rounds(self, b: Context) -> Value | None:
        """Return the number of rounds as a vector, if the condition only bounds counters."""
        limits, pending = [], list[Tensor | None](self._condition.outputs)
        for _ in range(len(self._condition.operators)):
            if not pending or not (operator := self.maker(pending.pop(), "LESS", "LOGICAL_AND")):
                break
            if operator.name == "LOGICAL_AND":
                pending.extend(operator.inputs)
                continue
            count, limit = operator.inputs
            if count not in self.counters or (value := self.outer(b, limit)) is None:
                return None
            limits.append(b.vector(value))
        else:
            if limits and not pending:
                known = [number for limit in limits for number in elements(limit) or [None]]
                if all(isinstance(number, int) for number in known):
                    return b.vector(max(min(n for n in known if isinstance(n, int)), 0))
                if len(set(known)) == 1 and is_size(known[0]):
                    return limits[0]
                return b.Max(b.Min(*limits) if len(limits) > 1 else limits[0], 0)
        return None

    def outer(self, b: Context, tensor: Tensor | None) -> Value | None:
        """Return a tensor's stored value outside the loop, if it is the same in every round."""
        if tensor is None or (tensor.data is None and tensor not in self.fixed):
            return None
        value: Value = b.translator.stored(b, self.fixed, tensor)
        return value

    def lists(self) -> dict[int, Tensor]:
        """Find the carried lists whose item ``i`` round ``i`` sets, and that nothing else reads.

        Each comes with the tensor that holds its new item, under a leading axis of 1 unless the
        list is one of TensorFlow's own.
        """
        found = {}
        for position, old in enumerate(self.body.inputs):
            if isinstance(getattr(self._arguments[position], "type", None), ir.SequenceType):
                continue
            readers = [op for op in self.body.operators if old in op.inputs]
            new = self.body.outputs[position]
            if (cast := self.maker(new, "CAST")) and cast.inputs[0]:
                new = cast.inputs[0]
            item, writers = self._written_item(old, new)
            kinds = {tensor.type for tensor in (item, old, self.body.outputs[position]) if tensor}
            if item is None or len(kinds - {"VARIANT"}) > 1:
                continue
            inner = {new, *(tensor for op in writers for tensor in op.outputs)}
            others = [op for op in self.body.operators if op not in (*writers, cast)]
            is_read = any(op in others for op in readers) or old in self.body.outputs
            is_read |= any(inner.intersection(op.inputs) for op in others)
            tested = self._condition.inputs[position]
            is_read |= any(tested in op.inputs for op in self._condition.operators)
            if not is_read and item.has_scale_of(old):
                found[position] = item
        return found

    def _written_item(self, old: Tensor, new: Tensor) -> tuple[Tensor | None, list[Operator]]:
        """Match ``old[:i] + [item] + old[i + 1:]``, in either of the converter's spellings."""

        def starts_with(tensor: Tensor, first: complex, rest: complex) -> bool:
            entries = self.index(tensor) or []
            return entries[:1] == [first] and all(entry == rest for entry in entries[1:])

        for found in self.matches(
            new, ("FlexTensorListSetItem", "old", "at", "item"), {"old": old}
        ):
            if found["at"] in self.counters:
                return found["item"], [self._makers[new]]
        head, tail = ("SLICE", "old", "start", "before"), ("SLICE", "old", "after", "all")
        for found in self.matches(new, ("CONCATENATION", head, "item", tail), {"old": old}):
            join, item = self._makers[new], found["item"]
            bounds = [
                ("start", 0, 0),
                ("before", ROUND, -1),
                ("after", ROUND + 1, 0),
                ("all", -1, -1),
            ]
            is_in_place = all(starts_with(found[name], *entries) for name, *entries in bounds)
            if is_in_place and join.options.get("axis", 0) == 0 and self.unstacked(item):
                return item, [join, *(self._makers[t] for t in join.inputs[::2] if t)]
        for found in self.matches(new, ("DYNAMIC_UPDATE_SLICE", "old", "item", "at"), {"old": old}):
            item = found["item"]
            is_whole = None not in (old.dims or [None])[1:] and item.dims == (1, *old.shape[1:])
            if starts_with(found["at"], ROUND, 0) and is_whole:
                return item, [self._makers[new]]
        return None, []

    def unstacked(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor that this one is, but for a new leading axis of 1."""
        operator = self.maker(tensor, "EXPAND_DIMS", "RESHAPE")
        if operator is None or len(operator.inputs) != 2 or not (inner := operator.inputs[0]):
            return None
        wanted = [0] if operator.name == "EXPAND_DIMS" else [1, *inner.shape]
        is_static = operator.name == "EXPAND_DIMS" or None not in inner.signature
        return inner if is_static and self.index(operator.inputs[1]) == wanted else None


def with_item_axes(b: Context, items: Value, count: int | None) -> Value:
    """Give a list in which nothing is set yet as many axes as one with items has."""
    if rank(items) != 1 or not count or count == 1 or isinstance(items.type, ir.SequenceType):
        return items
    return b.Unsqueeze(items, list(range(1, count)))


def with_unset_items(b: Context, items: Value, first: Value, rounds: Value | None) -> Value:
    """Complete the items that a loop set with the rest of the list that entered it."""
    if elements(rounds) == (sizes(first) or ())[:1]:
        return items
    count, filler = b.sizes(items, 0, 1), first.producer()
    unset = b.array(filler.inputs[0] if filler and filler.op_type == "Expand" else first)
    # A list of zeros may have been made for a batch of 1, whatever the batch is.
    if first.dtype and unset is not None and not unset.any():
        missing = b.Max(b.Sub(b.sizes(first, 0, 1), count), 0)  # A list may also grow.
        return b.cast(b.Pad(b.widened(items), b.vector(0, missing), axes=b.vector(0)), first.dtype)
    return b.Concat(items, b.Slice(first, count, [np.iinfo(np.int64).max], [0]), axis=0)
