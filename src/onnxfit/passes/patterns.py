"""Matching a few connected nodes against an expression."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import scalar
from onnxfit.passes.rewrite import REJECTED, is_sound, kind

_COMMUTATIVE = ("Add", "Mul")
_ROUNDING = {ir.DataType.FLOAT: 2.0**-22, ir.DataType.FLOAT16: 2.0**-11}


class Op:
    """An operator and its leading inputs. Used twice in a pattern, it is the same node twice."""

    def __init__(self, op_type: str, *inputs: Pattern) -> None:
        self.op_type, self.inputs = op_type, inputs


class Either:
    """Any of some patterns, tried in order."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


Pattern = Op | Either | str | float
"""A string is any value, the same wherever it recurs. A number is a constant that rounds to it."""

_Bound = dict[Op | str, ir.Value]


@dataclass(frozen=True)
class Match:
    """The value of each named part and operator of a pattern."""

    values: _Bound

    def node(self, part: Op) -> ir.Node | None:
        return self.values[part].producer() if part in self.values else None

    def nodes(self) -> list[ir.Node]:
        found = (self.node(part) for part in self.values if isinstance(part, Op))
        return [node for node in found if node is not None]


def matches_shared(pattern: Pattern, value: ir.Value) -> Iterator[Match]:
    """Yield the ways in which a pattern makes a value, whoever else reads its inner values."""
    return map(Match, _match(pattern, value, {}))


def matches(pattern: Pattern, value: ir.Value) -> Iterator[Match]:
    """Yield the ways in which a pattern makes a value, with no other use for its inner values."""
    for match in matches_shared(pattern, value):
        nodes = match.nodes()
        inner = [node.outputs[0] for node in nodes if node.outputs[0] is not value]
        if all(map(is_sound, nodes)) and not any(
            each.is_graph_output() or any(user not in nodes for user in each.consumers())
            for each in inner
        ):
            yield match


def _match(pattern: Pattern, value: ir.Value | None, bound: _Bound) -> Iterator[_Bound]:
    if value is None:
        return
    if isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _match(choice, value, bound)
    elif isinstance(pattern, float | int):
        if _is_number(value, pattern):
            yield bound
    elif pattern in bound:
        if bound[pattern] is value:
            yield bound
    elif isinstance(pattern, str):
        yield {**bound, pattern: value}
    elif (
        (node := value.producer()) and kind(node) == pattern.op_type and not node.meta.get(REJECTED)
    ):
        bound = {**bound, pattern: value}
        yield from _match_all(pattern.inputs, node.inputs, bound)
        if pattern.op_type in _COMMUTATIVE:
            yield from _match_all(pattern.inputs, node.inputs[::-1], bound)


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[ir.Value | None], bound: _Bound
) -> Iterator[_Bound]:
    if not patterns:
        yield bound
    elif values:
        for partial in _match(patterns[0], values[0], bound):
            yield from _match_all(patterns[1:], values[1:], partial)


def _is_number(value: ir.Value, number: float) -> bool:
    given = scalar(value)
    if given is None or value.dtype is None:
        return False
    tolerance = 0 if float(number).is_integer() else _ROUNDING.get(value.dtype, 0)
    return math.isclose(given, number, rel_tol=tolerance)
