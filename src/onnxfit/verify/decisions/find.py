"""Where a graph decides something from computed floats, and which outputs lie behind that."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.floats import FLOATS, tensor_type
from onnxfit.graph.kinds import (
    COMPARISONS,
    MEASURERS,
    MOVERS,
    MULTIPLIERS,
    REARRANGERS,
    ROUNDERS,
    VIEWS,
)
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import fed_inputs, read_values, subgraphs, with_nested
from onnxfit.graph.tensors import INLINE_BYTES, Array


class Kind(Enum):
    RANKING = auto()
    """The best one or few along an axis."""
    THRESHOLD = auto()
    ROUNDING = auto()
    SELECTION = auto()
    """Any other choice, such as which boxes are kept, or a loop that holds one."""
    SATURATION = auto()
    """An output's last activation, which can hide what enters it."""


_KINDS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK", "Hardmax"), Kind.RANKING),
    **dict.fromkeys((*COMPARISONS, "Sign"), Kind.THRESHOLD),
    **dict.fromkeys(ROUNDERS, Kind.ROUNDING),
    **dict.fromkeys(("NonMaxSuppression", "NonZero", "Unique"), Kind.SELECTION),
    **dict.fromkeys(("Multinomial", "Bernoulli", "Binarizer"), Kind.SELECTION),
}
_LIMITS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0, 1)),
    "Tanh": (-1, 1),
    **dict.fromkeys(("Relu", "Exp"), (0,)),
    **dict.fromkeys(("Clip", "Max", "Min"), ()),
}
_SATURATION = 0.01
_SHAPED = MEASURERS | {"ConstantOfShape", "EyeLike"}
"""Their results say nothing of what an input holds."""


@dataclass(frozen=True, eq=False)
class Decision:
    node: ir.Node
    kind: Kind
    operands: Sequence[ir.Value]
    """The floats that it reads, but for the weights that its bodies read."""
    outputs: frozenset[str]
    """The model's outputs that depend on it."""
    shown_by: str | None = None
    """The output that is its choice and nothing else."""
    shows_ranks: bool = False
    """Whether the order of its choices reaches the user as ids."""

    @property
    def choices(self) -> list[int]:
        """Which of the node's outputs hold its choice."""
        named = [index for index, value in enumerate(self.node.outputs) if value.name]
        others = [i for i in named if tensor_type(self.node.outputs[i]) not in FLOATS]
        return named if subgraphs(self.node) else others or named

    def is_saturated(self, output: object) -> bool:
        """Say whether all of an output lies at the limits of this activation."""
        limits = _LIMITS[self.node.op_type]
        if not (limits and isinstance(output, np.ndarray) and output.size):
            return False
        gaps: Array = np.minimum.reduce([np.abs(output.astype(np.float32) - at) for at in limits])
        if self.node.op_type == "Sigmoid":  # A blank mask still has a few faint specks.
            return bool(np.sqrt(np.mean(np.square(gaps))) <= _SATURATION)
        # Small values out of Relu or Exp are a small signal, not a saturated one.
        return bool(gaps.max() <= (_SATURATION if len(limits) > 1 else 1e-6))


@dataclass
class Decisions:
    """A graph's decisions in order, and what they make of its outputs."""

    model: ir.Model
    found: list[Decision] = field(default_factory=list)
    activations: dict[str, Decision] = field(default_factory=dict)
    """By output."""
    discrete: set[str] = field(default_factory=set)
    """Outputs that can match while what enters a decision before them is wrong."""
    ids: set[str] = field(default_factory=set)
    """Float outputs that carry integers."""
    constant: set[str] = field(default_factory=set)
    """Outputs that depend on what no input holds."""

    @property
    def decided(self) -> set[str]:
        """The outputs behind any decision but an activation."""
        return {k for each in self.found if each.kind is not Kind.SATURATION for k in each.outputs}


def find_decisions(model: ir.Model) -> Decisions:
    graph, result = model.graph, Decisions(model)
    varying = set(fed_inputs(graph))
    signal = {value for value in varying if tensor_type(value) in FLOATS}
    smooth, selected, ids = set(signal), set[ir.Value](), set[ir.Value]()
    deciding: dict[ir.Node, Kind] = {}
    for node in graph:
        reads = read_values(node)
        if not selected.isdisjoint(reads):
            selected.update(node.outputs)
        if node.op_type in _SHAPED and selected.isdisjoint(reads):
            continue
        if varying.isdisjoint(reads) and not node.op_type.startswith("Random"):
            continue
        varying.update(node.outputs)
        floats = [value for value in node.outputs if value.dtype in FLOATS]
        if _carries_ids(node, ids):
            ids.update(floats)
        is_learned = node.op_type in MULTIPLIERS or any(map(_is_table, reads))
        if not (is_learned or not signal.isdisjoint(reads)):
            continue
        kinds = [kind for kind in map(_kind, with_nested(node)) if kind]
        if kinds:
            deciding[node] = Kind.SELECTION if subgraphs(node) else kinds[0]
        if Kind.RANKING in kinds or Kind.SELECTION in kinds:
            selected.update(node.outputs)
        if not kinds or node.op_type == "TopK" or subgraphs(node):
            signal.update(floats)
            smooth.update(floats if is_learned or not smooth.isdisjoint(reads) else ())
    behind = _outputs_behind(graph, deciding)
    result.found = [_decision(node, kind, behind[node]) for node, kind in deciding.items()]
    decided = result.decided
    for output in graph.outputs:
        name = name_of(output)
        if (last := last_activation(output)) is not None and last.outputs[0] in signal:
            result.activations[name] = _decision(last, Kind.SATURATION, frozenset([name]))
        if name in decided and (output in selected or output not in smooth):
            result.discrete.add(name)
        result.ids.update([name] if output in ids else ())
        result.constant.update([name] if output not in varying else ())
    result.found += result.activations.values()
    return result


def last_activation(value: ir.Value | None) -> ir.Node | None:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in _LIMITS:
            return node
        passes = node.op_type in REARRANGERS or (node.op_type == "Cast" and not _kind(node))
        value = node.inputs[0] if passes else None
    return None


def float_operands(node: ir.Node) -> list[ir.Value]:
    """Return the floats that a node decides by."""
    reads = dict.fromkeys(read_values(node)) if subgraphs(node) else node.inputs
    floats = [value for value in reads if value and tensor_type(value) in FLOATS]
    return [value for value in floats if value in node.inputs or not _is_weight(value)]


def _decision(node: ir.Node, kind: Kind, outputs: frozenset[str]) -> Decision:
    choice = node.outputs[1 if node.op_type == "TopK" else 0]
    shown = None
    if kind in (Kind.RANKING, Kind.THRESHOLD, Kind.ROUNDING) and node.op_type != "Hardmax":
        shown = next(_outputs_reached(choice, VIEWS | {"Cast"}), None)
    shows_ranks = node.op_type == "TopK" and any(_outputs_reached(choice, MOVERS | {"Cast"}))
    return Decision(node, kind, float_operands(node), outputs, shown, shows_ranks)


def _kind(node: ir.Node) -> Kind | None:
    if not node.inputs or tensor_type(node.inputs[0]) not in FLOATS:
        return None
    if node.op_type == "Cast":
        result = tensor_type(node.outputs[0])
        if result == ir.DataType.BOOL:
            return Kind.THRESHOLD
        return Kind.ROUNDING if result is not None and result.is_integer() else None
    if node.domain == "ai.onnx.ml" and node.op_type.endswith("Classifier"):
        return Kind.SELECTION
    return _KINDS.get(node.op_type)


def _is_table(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype in FLOATS and tensor.size > 1


def _is_weight(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.nbytes > INLINE_BYTES


def _carries_ids(node: ir.Node, ids: Collection[ir.Value]) -> bool:
    if node.op_type == "Cast" and tensor_type(node.inputs[0]) not in (*FLOATS, ir.DataType.DOUBLE):
        return True
    return (node.op_type in MOVERS or node.op_type == "Cast") and any(v in ids for v in node.inputs)


def _outputs_reached(value: ir.Value, through: Collection[str]) -> Iterator[str]:
    """Yield the outputs that hold a value's elements, or what a constant table has for them."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current.is_graph_output() and current.graph is value.graph:
            yield name_of(current)
        for user, index in current.uses():
            is_data = index == 0 or user.op_type == "Concat" or constant_tensor(user.inputs[0])
            if user.op_type in through and is_data:
                pending += [each for each in user.outputs if each not in seen]
                seen.update(user.outputs)


def _outputs_behind(graph: ir.Graph, nodes: Collection[ir.Node]) -> dict[ir.Node, frozenset[str]]:
    outputs = list(graph.outputs)
    reach = {output: 1 << index for index, output in enumerate(outputs)}
    found = {}
    for node in reversed(graph) if nodes else ():
        bits = 0
        for value in node.outputs:
            bits |= reach.get(value, 0)
        for value in read_values(node):
            reach[value] = reach.get(value, 0) | bits
        if node in nodes:
            found[node] = frozenset(name_of(p) for i, p in enumerate(outputs) if bits >> i & 1)
    return found
