"""Replacing a node that is not accepted by others that are, and give the same result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import is_used, remove_node, replace_node
from onnxfit.graph.names import name_of
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import schema_of, type_string
from onnxfit.graph.scopes import all_nodes, owner, subgraphs
from onnxfit.graph.shapes import infer_outputs
from onnxfit.graph.shapes.sizes import elements
from onnxfit.passes.legalize.functions import expand_function
from onnxfit.passes.legalize.integer_ranges import Ranges
from onnxfit.passes.legalize.lowerings import LOWERINGS
from onnxfit.passes.legalize.lowerings.registry import ERRORS, Lowering
from onnxfit.passes.legalize.retyping import reads_shifted_steps, retype, retypings
from onnxfit.passes.simplify.fold.constants import fold_constants, fold_elements
from onnxfit.targets.profile import allows, element_name, has_function_body

Accepts = Callable[[ir.Node, Mapping[str, str]], bool]
"""Whether a node would do, were its types these."""

_LOWERED = "lowered to "
_DEEPEST = 4
"""How many lowerings may be stacked on each other."""


class Fitter:
    """Tries each way to replace a node in turn, and takes back those that do not fit either."""

    def __init__(self, model: ir.Model, accepts: Accepts, *, rounds_float32: bool = False) -> None:
        self._model, self._accepts, self._rounds_float32 = model, accepts, rounds_float32
        self._ranges = Ranges()
        self._gone: set[ir.Node] = set()
        """What was nested in the nodes that have been replaced."""
        self._under_way: list[tuple[str, dict[str, str]]] = []

    def fits(self, node: ir.Node) -> bool:
        if node in self._gone:
            return True
        return self._accepts(node, types_of(node, schema_of(self._model, node)))

    def body_fits(self, node: ir.Node) -> bool:
        """Say whether a node's function body is accepted just as it is."""
        schema = schema_of(self._model, node)
        if schema is None or not has_function_body(schema, self._model.opset_imports[node.domain]):
            return False
        if not allows(schema, types_of(node, schema)):
            return False
        return self._attempt(node, expand_function, self.fits, keep=False) is not None

    def replace(self, node: ir.Node, *, keep: bool = True) -> str | None:
        """Replace a node and say how, or return None. Without ``keep``, only say how."""
        types = types_of(node, schema_of(self._model, node))
        if (node.op_type, types) in self._under_way or len(self._under_way) >= _DEEPEST:
            return None
        self._under_way.append((node.op_type, types))
        try:
            for how, build in self._candidates(node, types):
                if (made := self._attempt(node, build, self._make_fit, keep=keep)) is not None:
                    return how or _lowered_to(made)
        finally:
            self._under_way.pop()
        return None

    def keep_in_floats(self, node: ir.Node) -> None:
        """Between lowered quantisers, a node that fits would still bring their integers back."""
        if node not in self._gone and reads_shifted_steps(node):
            builds = self._retypings(node, types_of(node, schema_of(self._model, node)))
            any(self._attempt(node, build, self._make_fit, keep=True) for _, build in builds)

    def _make_fit(self, node: ir.Node) -> bool:
        return self._fold(node) or self.fits(node) or self.replace(node) is not None

    def _fold(self, node: ir.Node) -> bool:
        """A lowering's arithmetic on constants and static shapes needs no kernel."""
        if not infer_outputs(self._model, node):
            return False
        numbers = elements(node.outputs[0])
        known = fold_elements(self._model, node, numbers) if numbers else None
        folded = known or fold_constants(self._model, node)
        if folded is not None:
            replace_node(self._model, node, *([folded] if isinstance(folded, ir.Value) else folded))
        return folded is not None

    def _candidates(self, node: ir.Node, types: dict[str, str]) -> Iterator[tuple[str, Lowering]]:
        if node.domain or not all(value is None or value.type for value in node.inputs):
            return
        for lowering in (*LOWERINGS.get(node.op_type, ()), expand_function):
            error = ERRORS.get(lowering)
            yield f"approximated by a polynomial, within {error:g}" if error else "", lowering
        yield from self._retypings(node, types)

    def _retypings(self, node: ir.Node, types: dict[str, str]) -> Iterator[tuple[str, Lowering]]:
        if (schema := schema_of(self._model, node)) is None:
            return
        for retyping in retypings(node, schema, self._ranges, self._rounds_float32):
            changed = {name: type_string(dtype) for name, dtype in retyping.items()}
            if self._accepts(node, types | changed):
                names = " and ".join(
                    dict.fromkeys(filter(None, map(element_name, changed.values())))
                )
                how = f"run in {names}, which holds every value that it can meet"
                yield how, partial(retype, schema=schema, retyping=retyping)

    def _attempt(
        self, node: ir.Node, build: Lowering, settle: Callable[[ir.Node], bool], *, keep: bool
    ) -> list[str] | None:
        """Return the operators that take the node's place, or None if they do not all fit."""
        draft = ir.Graph([], [], nodes=[])
        try:
            built = build(Builder(self._model, draft, prefix=name_of(node)), node)
        except UnsupportedError:  # It needs an operator that this opset lacks.
            built = None
        results = [built] if isinstance(built, ir.Value) else built
        # As a node's inputs, the results stay current while the nodes that make them are replaced.
        holder = ir.Node("", "Results", results or [], num_outputs=0)
        fitted = (
            results is not None
            and not any(map(is_used, node.outputs[len(results) :]))
            and all(map(settle, list(draft)))
        )
        made, results = list(draft), list(holder.inputs)
        holder.resize_inputs(0)
        if fitted and keep:
            _adopt(draft, node)
            self._gone.update(inner for body in subgraphs(node) for inner in all_nodes(body))
            replace_node(self._model, node, *results)
        else:
            for new in reversed(made):
                remove_node(new)
        return sorted({new.op_type for new in made}) if fitted else None


def _lowered_to(op_types: Iterable[str]) -> str:
    return _LOWERED + (", ".join(sorted(op_types)) or "nothing")


def in_one(ways: Collection[str]) -> str:
    """Join what ``replace`` said of several nodes."""
    lists = [how.removeprefix(_LOWERED) for how in ways if how.startswith(_LOWERED)]
    made = {op_type for each in lists for op_type in each.split(", ")} - {"nothing"}
    others = [how for how in ways if not how.startswith(_LOWERED)]
    return ", or ".join([_lowered_to(made)] * bool(lists) + others)


def _adopt(draft: ir.Graph, before: ir.Node) -> None:
    graph, nodes = owner(before), list(draft)
    draft.remove(nodes)
    graph.insert_before(before, nodes)
    for name in list(draft.initializers):
        graph.register_initializer(draft.initializers.pop(name))
