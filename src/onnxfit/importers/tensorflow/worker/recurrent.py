"""Replacing the loop of an LSTM or GRU layer by one operator, which the importer lowers.

A loop is replaced only if all of it is understood: its trip count, its cell, its mask, and each
result that the graph reads. Any other stays as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from .cells import Cell, Mismatch, Reader, read_cell, require
from .lite import register
from .scopes import LOOPS, SHAPES, Node, Scope, make_node, needed, operands

_OPERATOR = "OnnxfitRecurrent"
_DEFINITION = f"""
    name: '{_OPERATOR}'
    input_arg {{ name: 'inputs' type_list_attr: 'Tin' }}
    output_arg {{ name: 'outputs' type_list_attr: 'Tout' }}
    attr {{ name: 'Tin' type: 'list(type)' }}
    attr {{ name: 'Tout' type: 'list(type)' }}
    attr {{ name: 'kind' type: 'string' }}
    attr {{ name: 'activations' type: 'list(string)' }}
    attr {{ name: 'slopes' type: 'list(float)' }}
    attr {{ name: 'linear_before_reset' type: 'bool' }}
    attr {{ name: 'every_step' type: 'bool' }}
    attr {{ name: 'masked_steps' type: 'string' }}
"""
"""Inputs: x [time, batch, features], W, R and B as in ONNX, a mask [time, batch, 1] if there are
``masked_steps``, and each direction's first states unless all are zero. Outputs, for each
direction: [time or 1, batch, units], then its last states. A masked step gives ``zeros``, or the
``previous`` output."""


@dataclass(frozen=True)
class _Layer:
    loop: Node
    cell: Cell
    sequence: str
    mask: str | None
    masked_steps: str
    every_step: bool
    first_states: Sequence[str]
    results: Sequence[Sequence[str]]
    """The tensors that hold the outputs, and then those that hold each last state."""

    @property
    def settings(self) -> tuple[object, ...]:
        cell = self.cell
        form = cell.kind, cell.w.shape, cell.linear_before_reset
        return *form, self.masked_steps, self.every_step


def fuse_recurrent_loops(graph: Scope) -> None:
    for scope in graph.nested():
        reader, readers = Reader(scope), scope.readers()
        layers = []
        for loop in (node for node in scope.nodes.values() if node.op in LOOPS):
            with contextlib.suppress(Mismatch):
                layers.append(_Loop(reader, loop).layer(readers))
        if not layers:
            continue
        replaced: dict[str, str] = {}
        for group in _directions(reader, layers):
            replaced.update(_add_operator(reader, group))
        scope.rewire(lambda tensor: replaced.get(tensor, tensor))  # noqa: B023
        _cancel_reversals(Reader(scope))
        scope.prune()


class _Loop:
    def __init__(self, parent: Reader, node: Node) -> None:
        self.parent, self.node = parent, node
        self.body, self.condition = parent.scope.bodies[node.name]
        self.first = dict(zip(self.body.inputs, operands(node), strict=False))
        self.next = dict(zip(self.body.inputs, self.body.outputs, strict=False))
        fixed = {name: self.first[name] for name, after in self.next.items() if name == after}
        self.reader = Reader(self.body, parent, fixed)
        self.counters = {
            name
            for name, after in self.next.items()
            for old, step in self.reader.pairs(after, "Add", "AddV2")
            if old == name and self.reader.is_all(step, 1) and parent.is_all(self.first[name], 0)
        }

    def layer(self, readers: dict[str, list[Node]]) -> _Layer:
        body, scope = self.body, self.parent.scope
        writes = [(n, body.made_by(after, "TensorListSetItem")) for n, after in self.next.items()]
        writes = [(name, given) for name, given in writes if given]
        require(len(writes) == 1)
        ((written, (target, index, output)),) = writes
        reserved = scope.made_by(self.first[written], "TensorListReserve")
        require(target == written and reserved and body.dtype(output) == tf.float32)
        mask, masked_steps, output, updates = self._unmasked(output)
        steps = [
            f"{node.name}:0"
            for node in needed(body.nodes, [output])
            if node.op == "TensorListGetItem"
        ]
        require(len(steps) == 1)
        cell = read_cell(self.reader, steps[0], output, updates)
        sequence = self._unstacked(steps[0])
        self._require_length(sequence)
        if every_step := index in self.counters:
            require(_is_length(self.parent, reserved[1], sequence))
        else:
            require(self.reader.is_all(index, 0) and self.parent.is_all(reserved[1], 1))
        port = {name: f"{self.node.name}:{i}" for i, name in enumerate(body.inputs)}
        stacks = readers.get(port[written], [])
        require(all(stack.op == "TensorListStack" for stack in stacks))
        states = [old for old, _ in cell.states]
        for name, tensor in port.items():
            require(name in states or tensor not in scope.outputs)
            require(name in (written, *states) or tensor not in readers)
        results = [[f"{stack.name}:0" for stack in stacks], *([port[name]] for name in states)]
        first = [self.first[name] for name in states]
        return _Layer(self.node, cell, sequence, mask, masked_steps, every_step, first, results)

    def _unstacked(self, item: str) -> str:
        """Return the tensor outside the loop of which the body reads one row on each trip."""
        given = self.body.made_by(item, "TensorListGetItem")
        require(given and given[0] in self.reader.outer and given[1] in self.counters)
        source = self.parent.scope.made_by(self.first[given[0]], "TensorListFromTensor")
        require(source)
        return source[0]

    def _unmasked(self, output: str) -> tuple[str | None, str, str, dict[str, str]]:
        """Return the mask, what masked steps give, and the output and new states without it."""
        choices = {
            name: given
            for name, after in self.next.items()
            if (given := self.body.made_by(after, "Select", "SelectV2"))
        }
        chosen = self.body.made_by(output, "Select", "SelectV2")
        if not chosen:
            return None, "", output, self.next
        masks = {self._mask(given[0]) for given in (chosen, *choices.values())}
        require(len(masks) == 1)
        previous = chosen[2] if self.next.get(chosen[2]) == output else None
        if previous:
            require(self.parent.is_all(self.first[previous], 0))
            del choices[previous]
        else:
            require(self.reader.is_all(chosen[2], 0))
        updates = {name: given[1] for name, given in choices.items() if given[2] == name}
        return masks.pop(), "previous" if previous else "zeros", chosen[1], updates

    def _mask(self, condition: str) -> str:
        if tiled := self.body.made_by(condition, "Tile"):
            require(self.reader.is_all(tiled[1], 1))
            condition = tiled[0]
        mask = self._unstacked(condition)
        shape = self.parent.scope.shape(mask)
        require(shape.rank == 3 and shape[2] == 1)
        return mask

    def _require_length(self, sequence: str) -> None:
        """Require that the loop runs once for each row of the sequence."""
        names = dict(zip(self.condition.inputs, self.body.inputs, strict=False))
        fixed = {name: self.first[n] for name, n in names.items() if n in self.reader.outer}
        reader = Reader(self.condition, self.parent, fixed)
        (test,) = self.condition.outputs
        for comparison in self.condition.made_by(test, "LogicalAnd") or [test]:
            given = self.condition.made_by(comparison, "Less")
            require(given and names.get(given[0]) in self.counters)
            if given[1] in fixed:
                require(_is_length(self.parent, fixed[given[1]], sequence))
            else:
                require(_is_size(reader.constant(given[1]), self.parent.scope, sequence))


def _is_size(size: object, scope: Scope, sequence: str) -> bool:
    shape = scope.shape(sequence)
    return size is not None and shape.rank == 3 and bool(shape[0] == size)


def _is_length(reader: Reader, tensor: str, sequence: str) -> bool:
    scope = reader.scope
    if (given := scope.made_by(tensor, "Max")) and scope.shape(given[0]).rank == 0:
        tensor = given[0]
    if (size := reader.constant(tensor)) is not None:
        return _is_size(size, scope, sequence)
    given = scope.made_by(tensor, "StridedSlice")
    if not given or scope.producer(tensor).attr["shrink_axis_mask"].i != 1:
        return False
    measured = scope.made_by(given[0], "Shape")
    unreversed = scope.made_by(sequence, "ReverseV2")[:1]
    return reader.is_all(given[1], 0) and measured in ([sequence], unreversed) and bool(measured)


def _reversal(reader: Reader, tensor: str, axis: int) -> str | None:
    given = reader.scope.made_by(tensor, "ReverseV2")
    return given[0] if given and np.array_equal(reader.constant(given[1]), [axis]) else None


def _swap(reader: Reader, tensor: str) -> str | None:
    """Return the tensor whose batch and time axes this one swaps."""
    given = reader.scope.made_by(tensor, "Transpose")
    return given[0] if given and np.array_equal(reader.constant(given[1]), [1, 0, 2]) else None


def _same(reader: Reader, first: str, second: str) -> bool:
    """Say whether two tensors are one, or made from one in the same way."""
    if first == second:
        return True
    one, other = reader.scope.producer(first), reader.scope.producer(second)
    if one.op == other.op == "Const":
        return bool(np.array_equal(reader.constant(first), reader.constant(second)))
    if one.op != other.op or one.op not in ("Transpose", "ExpandDims", "Squeeze"):
        return False
    alike = one.op != "Squeeze" or one.attr["squeeze_dims"] == other.attr["squeeze_dims"]
    return alike and all(_same(reader, a, b) for a, b in zip(one.input, other.input, strict=False))


def _directions(reader: Reader, layers: list[_Layer]) -> list[list[_Layer]]:
    """Group the layers, pairing each with one that reads the same sequence backwards."""

    def mirrors(forward: str | None, backward: str | None) -> bool:
        if forward is None or backward is None:
            return forward is backward
        source = _reversal(reader, backward, 0)
        return source is not None and _same(reader, forward, source)

    def pair(forward: _Layer, backward: _Layer) -> bool:
        if forward.settings != backward.settings or not mirrors(forward.mask, backward.mask):
            return False
        if not mirrors(forward.sequence, backward.sequence):
            return False
        earlier = needed(reader.scope.nodes, [*forward.first_states, *backward.first_states])
        return not {forward.loop.name, backward.loop.name} & {node.name for node in earlier}

    groups = {layer.loop.name: [layer] for layer in layers}
    for forward in layers:
        for backward in layers:
            single = all(len(groups.get(x.loop.name, ())) == 1 for x in (forward, backward))
            if single and pair(forward, backward):
                groups[forward.loop.name] += groups.pop(backward.loop.name)
    return list(groups.values())


def _add_operator(reader: Reader, group: Sequence[_Layer]) -> dict[str, str]:
    """Add the operator for one or two directions, and return what its outputs replace."""
    register(_DEFINITION)
    scope, layer = reader.scope, group[0]
    name, cells = scope.fresh(f"{layer.loop.name}/fused"), [each.cell for each in group]
    inputs = [layer.sequence]
    for weight in "wrb":
        stacked = np.stack([getattr(cell, weight) for cell in cells]).astype(np.float32)
        inputs.append(scope.add_constant(f"{name}/{weight}", stacked))
    inputs += [layer.mask] if layer.mask else []
    first = [state for each in group for state in each.first_states]
    if not all(reader.is_all(state, 0) for state in first):
        inputs += first
    node = make_node(
        _OPERATOR,
        name,
        inputs,
        kind=layer.cell.kind,
        linear_before_reset=layer.cell.linear_before_reset,
        every_step=layer.every_step,
        masked_steps=layer.masked_steps,
    )
    activations = [activation for cell in cells for activation in cell.activations]
    node.attr["activations"].list.s[:] = [each.name.encode() for each in activations]
    node.attr["slopes"].list.f[:] = [each.slope for each in activations if each.slope]
    node.attr["Tin"].list.type[:] = map(scope.dtype, inputs)
    length, batch, _ = scope.shape(layer.sequence).with_rank(3)
    state = [batch, layer.cell.r.shape[1]]
    shapes = [[length if layer.every_step else 1, *state], *[state] * len(layer.first_states)]
    node.attr[SHAPES].list.shape.extend(tf.TensorShape(s).as_proto() for s in shapes * len(group))
    node.attr["Tout"].list.type[:] = [tf.float32.as_datatype_enum] * len(shapes) * len(group)
    scope.put(node)
    replaced = {}
    for index, tensors in enumerate(result for each in group for result in each.results):
        output = f"{name}:{index}"
        if index == len(shapes) and layer.every_step:  # The backward loop wrote in its own order.
            axis = scope.add_constant(f"{name}/time", np.array([0], np.int32))
            output = scope.add(
                "ReverseV2", f"{name}/backward", [output, axis], T=tf.float32, Tidx=tf.int32
            )
        replaced.update(dict.fromkeys(tensors, output))
    return replaced


def _cancel_reversals(reader: Reader) -> None:
    """Keras turns a backward layer's outputs round again, after moving the batch to the front."""
    scope = reader.scope
    for name in list(scope.nodes):
        swapped = _reversal(reader, f"{name}:0", 1)
        inner = swapped and _swap(reader, swapped)
        if swapped and inner and (source := _reversal(reader, inner, 0)):
            transpose = scope.producer(swapped)
            given = [source, transpose.input[1]]
            types = {key: transpose.attr[key] for key in ("T", "Tperm")}
            scope.put(make_node("Transpose", name, given, **types))
