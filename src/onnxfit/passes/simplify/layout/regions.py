"""Decide which nodes of a region should work on transposed data. Nothing here edits the graph.

A region is a connected set of nodes that could work in any layout. For one permutation, each of
them either turns or stays, and a value costs one Transpose for every further layout in which it
is read. That is a minimum cut, so a choice that pays only as a whole, as across a residual or a
squeeze-and-excite block, is found where moving one Transpose at a time gets stuck.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, setting
from onnxfit.graph.kinds import CONVOLUTIONS, QUANTIZERS
from onnxfit.graph.minimum_cut import cheapest_choice
from onnxfit.graph.shapes import dims, rank
from onnxfit.passes.rewrite import first, kind, made_by
from onnxfit.passes.simplify.layout.handlers import (
    SOFTMAXES,
    Move,
    added_axes,
    data_inputs,
    is_data,
    movable_rank,
    plan_move,
    without,
)
from onnxfit.passes.simplify.layout.transposes import (
    Perm,
    compose,
    inverse,
    is_ordered,
    moves_data,
    permutation,
    untransposed,
)
from onnxfit.passes.weights import expander, replaceable

_TRANSPOSE = 2**24
"""The price of a Transpose. Its size adds a few hundred, which only settles draws."""
_RESHAPE = _TRANSPOSE // 8
_TYPICAL_SIZE = 32
_MAX_CANDIDATES = 4
_MAX_READERS = 64  # A mask may have a reader in every region, and each region would list them all.

_Tie = tuple[Sequence[ir.Node | bool], float]
"""A price that is paid unless all members agree. True is what turns, False what stays."""


@dataclass(frozen=True)
class Plan:
    """Nodes that are to read their inputs transposed, in order."""

    perm: Perm
    moves: dict[ir.Node, Move]


def find_regions(nodes: Sequence[ir.Node], fixed: Collection[ir.Node]) -> Iterator[list[ir.Node]]:
    """Yield each region beside a Transpose, in the order of the nodes given."""
    order = {node: index for index, node in enumerate(nodes)}
    seen = set(fixed)
    for transpose in filter(permutation, nodes):
        if transpose.graph is None:
            continue
        for start in (first(transpose).producer(), *transpose.outputs[0].consumers()):
            if start is None or start in seen or start not in order:
                continue
            if not (count := _member_rank(start)):
                continue
            region = [start]
            seen.add(start)
            for node in region:
                for other in _neighbours(node, count):
                    if other in order and other not in seen and _member_rank(other) == count:
                        seen.add(other)
                        region.append(other)
            yield sorted(region, key=order.__getitem__)


def best_plan(model: ir.Model, region: list[ir.Node]) -> Plan | None:
    """Return the turn that saves most, if any is worth making."""
    best, least = None, (0.0, 0)
    members = set(region)
    free = [node for node in region if _is_free(node, members)]
    for perm, seeds in list(_candidates(model, region).items())[:_MAX_CANDIDATES]:
        moves = {n: move for n in free if (move := plan_move(model, n, perm))}
        ties = _Pricing(model, perm, moves).ties()
        turned = _cheapest(list(moves), ties, seeds)
        change = _cost(ties, turned) - _cost(ties, set()), -len(turned)
        if change < least:
            best, least = Plan(perm, {n: moves[n] for n in moves if n in turned}), change
    return best


def is_broadcast_scalar(value: ir.Value, count: int) -> bool:
    """Say whether an operand of lower rank reads the same in every layout."""
    shape = dims(value) or []
    return len(shape) < count and all(size == 1 for size in shape)


def _member_rank(node: ir.Node) -> int:
    """Return the rank of a node that can turn, or 0. A weight's widening follows by itself."""
    count = movable_rank(node) if node.graph is not None else 0
    return 0 if count < 2 or expander(node.outputs[0]) else count


def _neighbours(node: ir.Node, count: int) -> Iterator[ir.Node]:
    for value in data_inputs(node):
        if rank(value) == count and (producer := value.producer()):
            yield producer
    for value in node.outputs:
        if rank(value) == count:
            yield from (user for user, index in value.uses() if is_data(user, index))


def _candidates(model: ir.Model, region: list[ir.Node]) -> dict[Perm, list[ir.Node]]:
    """Return the turns that would cancel a Transpose, and the nodes next to a convolution then."""
    found: dict[Perm, list[ir.Node]] = {}
    count = movable_rank(region[0])

    def offer(perm: Perm, node: ir.Node, neighbour: ir.Node | None) -> None:
        if len(perm) == count and not is_ordered(perm):
            seeds = found.setdefault(perm, [])
            if kind(neighbour) in CONVOLUTIONS:
                seeds.append(node)

    for node in region:
        for value in data_inputs(node):
            source, perm = untransposed(value)
            if perm is not None:
                offer(inverse(perm), node, source.producer())
        for value in node.outputs:
            for user in value.consumers():
                if perm := permutation(user):
                    offer(without(perm, added_axes(model, node)), *_around(node, user))
    return found


def _around(node: ir.Node, transpose: ir.Node) -> tuple[ir.Node, ir.Node | None]:
    """Return the operators before and after a Transpose, looking past their quantisation."""
    reader = next(iter(transpose.outputs[0].consumers()), None)
    if reader is not None and kind(reader) in QUANTIZERS:
        reader = next(iter(reader.outputs[0].consumers()), None)
    if node.op_type in QUANTIZERS:
        node = made_by(node.inputs[0], "Pad") or node
    return node, reader


def _is_free(node: ir.Node, region: set[ir.Node]) -> bool:
    for value in data_inputs(node):
        if constant_tensor(value) is not None and replaceable(value) is None:
            return False  # It would be stored twice.
        source, perm = untransposed(value)
        if perm is not None and source.producer() in region:
            return False  # As in x + Transpose(x), whose price no cut can express.
    return True


def _cheapest(nodes: list[ir.Node], ties: list[_Tie], seeds: list[ir.Node]) -> set[ir.Node]:
    """Turn as few nodes as is cheapest, or as many if that frees the way to a convolution.

    Runtimes fuse a convolution with its neighbours, and later passes here do too.
    """
    nothing = dict.fromkeys(nodes, 0.0)
    if seeds:
        opposite = [
            ([not m if isinstance(m, bool) else m for m in members], price)
            for members, price in ties
        ]
        most = set(nodes) - cheapest_choice(nothing, opposite)
        if not most.isdisjoint(seeds):
            return most
    return cheapest_choice(nothing, ties)


def _cost(ties: list[_Tie], turned: set[ir.Node]) -> float:
    return sum(
        price
        for members, price in ties
        if len({m if isinstance(m, bool) else m in turned for m in members}) > 1
    )


def _price(value: ir.Value, perm: Perm) -> int:
    """Return the price of one Transpose of a value, which may lack leading axes."""
    if is_ordered(perm) or constant_tensor(value) is not None or expander(value):
        return 0
    shape = dims(value) or []
    missing = len(perm) - len(shape)
    if not moves_data(value, [axis - missing for axis in perm if axis >= missing]):
        return _RESHAPE
    bits = (value.dtype.bitwidth if value.dtype and value.dtype != ir.DataType.STRING else 32) + 1
    size = bits * math.prod(size or _TYPICAL_SIZE for size in shape)
    return _TRANSPOSE + round(8 * math.log2(size))


class _Pricing:
    """The prices of the Transposes around the nodes that can turn by one permutation."""

    def __init__(self, model: ir.Model, perm: Perm, moves: dict[ir.Node, Move]) -> None:
        self.model, self.perm, self.moves = model, perm, moves
        self.plain = tuple(range(len(perm)))

    def ties(self) -> list[_Tie]:
        found: list[_Tie] = []
        outside: dict[ir.Value, list[tuple[ir.Node, Perm]]] = {}
        for node, move in self.moves.items():
            for value in node.outputs:
                found += self._output_ties(node, value, move.outputs)
            for value in data_inputs(node):
                if is_broadcast_scalar(value, len(self.perm)) or self._is_inner(value):
                    continue
                full = rank(value) == len(self.perm)
                source, layout = untransposed(value) if full else (value, None)
                outside.setdefault(source, []).append((node, layout or self.plain))
            if node.op_type in SOFTMAXES:
                found.append(self._softmax_tie(node, move))
        for source, readers in outside.items():
            if constant_tensor(source) is None:
                found += self._input_ties(source, readers)
        return [tie for tie in found if tie[1]]

    def _is_inner(self, value: ir.Value) -> bool:
        """Say whether a value would be turned just as its readers want it."""
        producer = value.producer()
        move = None if producer is None else self.moves.get(producer)
        return move is not None and move.outputs == self.perm

    def _readers(self, value: ir.Value) -> Iterator[tuple[ir.Node | None, Perm]]:
        """Yield each reader that can turn, or None for one that cannot, and the layout it reads."""
        plain = tuple(range(rank(value) or 0))
        views = [(value, plain)]
        for view, layout in views:
            if view.is_graph_output():
                yield None, layout
            for user, index in view.uses():
                perm = permutation(user)
                if perm is not None and view is value:
                    views.append((user.outputs[0], perm))
                elif user in self.moves and is_data(user, index):
                    yield user, layout
                elif kind(user) != "Shape":
                    yield None, layout

    def _output_ties(self, node: ir.Node, value: ir.Value, turned: Perm) -> Iterator[_Tie]:
        if is_ordered(turned):
            return
        members: list[ir.Node | bool] = [node]
        others: dict[Perm, None] = {}
        for reader, layout in self._readers(value):
            if is_ordered(layout):
                members.append(reader if reader and self._is_inner(value) else False)
            elif layout == turned:
                members.append(True)
            else:
                others[layout] = None
        yield members, _price(value, turned)
        for layout in others:  # These are paid either way, but perhaps only as a Reshape.
            shape = dims(value) or []
            stays = [axis for axis in layout if shape[axis] != 1]
            turns = [turned.index(axis) for axis in stays]
            yield [node, True], _RESHAPE if is_ordered(stays) else _TRANSPOSE
            yield [node, False], _RESHAPE if is_ordered(turns) else _TRANSPOSE

    def _input_ties(self, source: ir.Value, readers: list[tuple[ir.Node, Perm]]) -> Iterator[_Tie]:
        source.meta["crowded"] = source.meta.get("crowded") or len(source.uses()) > _MAX_READERS
        others = () if source.meta["crowded"] else self._readers(source)
        paid_anyway = {layout for reader, layout in others if reader is None}
        needs: dict[tuple[Perm, bool], list[ir.Node | bool]] = {}
        for reader, layout in readers:
            needs.setdefault((layout, False), [True]).append(reader)
            needs.setdefault((compose(layout, self.perm), True), [False]).append(reader)
        for (layout, _), members in needs.items():
            if layout not in paid_anyway:
                yield members, _price(source, layout)

    def _softmax_tie(self, node: ir.Node, move: Move) -> _Tie:
        """Along any axis but the last, a runtime transposes inside the kernel."""
        last = len(self.perm) - 1
        was_last = setting(self.model, node, "axis") in (-1, last)
        changes = was_last != (move.settings["axis"] == last)
        return [node, not was_last], _TRANSPOSE // 2 if changes else 0
