"""Where casts go: each node that is free to choose takes the type that moves the fewest bytes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import VIEWS
from onnxfit.graph.minimum_cut import cheapest_choice
from onnxfit.graph.scopes import subgraphs
from onnxfit.passes.legalize.slots import WIDE, Slots, takes_any_float
from onnxfit.precision.analysis.survey import Survey

_CAST_BYTES, _SAVED_BYTES = 6, 2
"""Memory traffic for each element: of a cast, and what 16 bits save on each read or write."""
_LARGE_TABLE = 1 << 14
_UNBREAKABLE = 1e15


@dataclass(frozen=True)
class Placement:
    survey: Survey
    slots: Mapping[ir.Node, Slots]
    groups: Sequence[Sequence[ir.Node]]
    """The nodes of each pattern that a runtime fuses."""
    narrow_io: Collection[str]
    narrow_pays: bool
    """False on a target where narrow compute is no faster."""

    def choose(self, candidates: Sequence[ir.Node]) -> set[ir.Node]:
        """Return those of the nodes that may be narrow which should be."""
        ranges, graph = self.survey.ranges, self.survey.model.graph
        pinned = {n for n in candidates if n in self.survey.depths or _looks_up(n)}
        free = {node: self._saving(node) for node in candidates if node not in pinned}
        # A value needs a cast unless its maker and all its readers agree on its type.
        ends: dict[ir.Value, list[ir.Node | bool]] = {}
        for node in self.survey.nodes:
            side = node if node in free else node in pinned
            for value, follows_node in self._touched(node):
                ends.setdefault(value, []).append(follows_node and side)
        for each in (*graph.inputs, *graph.outputs):
            ends.setdefault(each, []).append(each.name in self.narrow_io)
        ties = [
            (sides, _CAST_BYTES * ranges[value].size)
            for value, sides in ends.items()
            if value in ranges and constant_tensor(value) is None
        ]
        for group in self.groups:
            if all(node in free or node in pinned for node in group):
                ties.append(([node if node in free else True for node in group], _UNBREAKABLE))
        return pinned | cheapest_choice(free, ties)

    def _touched(self, node: ir.Node) -> Iterator[tuple[ir.Value, bool]]:
        """Yield what a node reads or makes, and whether that is narrow there if the node is."""
        slots = self.slots.get(node, WIDE)
        for index, value in enumerate(() if takes_any_float(node) else node.inputs):
            if value is not None:
                yield value, index in slots.inputs
        bodies = subgraphs(node)
        for results in (node.outputs, *(body.outputs for body in bodies)):
            yield from ((value, index in slots.outputs) for index, value in enumerate(results))
        yield from ((value, False) for body in bodies for value in body.inputs)

    def _saving(self, node: ir.Node) -> float:
        if not self.narrow_pays:
            return 0.0
        if node.op_type in VIEWS or node.op_type == "If":
            return 1e-3  # It moves nothing, and only settles a draw.
        found = map(self.survey.ranges.get, self.slots[node].values(node))
        return _SAVED_BYTES * sum(each.size for each in found if each)


def _looks_up(node: ir.Node) -> bool:
    """Say whether a node picks rows from a large table, all of which a cast would have to read."""
    table = constant_tensor(node.inputs[0]) if node.op_type == "Gather" else None
    return table is not None and table.size > _LARGE_TABLE and tensor_type(node.inputs[0]) == FLOAT
