"""TensorFlow as the reference, for a whole import and for each of its nodes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.errors import RunnerError, VerificationError
from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import redirect, remove_unused, replace_node
from onnxfit.graph.floats import tensor_type
from onnxfit.graph.kinds import CONVOLUTIONS, MULTIPLIERS, RANDOM
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import all_nodes, read_values
from onnxfit.graph.tensors import Array
from onnxfit.importers.onnx.reference import for_cpu
from onnxfit.importers.tensorflow.ops.sampling import DRAWS, PINNABLE
from onnxfit.importers.tensorflow.runner import Facts, TensorFlow
from onnxfit.importers.tensorflow.translator import SOURCE
from onnxfit.importers.tflite.part import called_operators
from onnxfit.importers.tflite.reference.layers import FLOAT_TOLERANCE, difference, is_varied
from onnxfit.importers.tflite.schema.model import Model
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.runtimes.session import Feed
from onnxfit.verify.answers import as_type, play
from onnxfit.verify.compare import is_float
from onnxfit.verify.reference import Expected

_PIN = 0.625
"""What both sides draw inside a loop or a branch, where no values can be handed over."""
_SUMS = MULTIPLIERS | {"ReduceSum", "ReduceMean", "AveragePool", "GlobalAveragePool", "CumSum"}
_LAST_BITS = 2.0**-20
_GROUP_BYTES = 64 << 20


class TensorFlowReference:
    def __init__(
        self, tensorflow: TensorFlow, packages: Mapping[str, str], facts: Facts, nodes: NodeCheck
    ) -> None:
        self._tensorflow, self._packages = tensorflow, packages
        self._defaults, self._nodes = facts.defaults, nodes

    def run(self, steps: Sequence[Feed]) -> Expected:
        answers = self._tensorflow.ask("run", "running the source", steps=self._fed(steps))
        if self._nodes.convolves and _has_no_rows(steps[0]) and _has_no_rows(answers[0]):
            # Its oneDNN kernels then give a result the shape of their input.
            raise RunnerError("TensorFlow does not convolve an empty batch to the right shape")
        return Expected(answers)

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        return self._nodes.run(self._tensorflow, self._fed(steps))

    def versions(self) -> Mapping[str, str]:
        return self._packages

    def _fed(self, steps: Sequence[Feed]) -> list[Feed]:
        return [{**self._defaults, **step} for step in steps]


class NodeCheck:
    """Cuts the import wherever TensorFlow has the same tensor, and feeds it TensorFlow's values.

    So no error is handed on, and what follows a random node gets TensorFlow's own draws.
    """

    def __init__(
        self,
        model: ir.Model,
        records: Model,
        state: Mapping[str, str],
        runtime: OnnxRuntime,
        tolerance: float,
    ) -> None:
        self._model, self._state, self._runtime = clone(model), state, runtime
        self.convolves = any(node.op_type in CONVOLUTIONS for node in all_nodes(model.graph))
        self._tolerance = max(tolerance, FLOAT_TOLERANCE)
        self._tensors: dict[str, str] = {}
        """TensorFlow's name for each value that it has too, in order."""
        self._kinds: dict[str, str] = {}
        """The operator behind each value that can be compared."""
        main = set(records.subgraphs[0].operators)
        self._draws = [op.outputs[0].name for op in main if op.name in DRAWS]
        makers = {tensor: operator for operator in main for tensor in operator.outputs}
        # Joining a loop into one node, and the folding before it, leave values with no source.
        for value, tensor in zip(model.graph.outputs, records.subgraphs[0].outputs, strict=True):
            if SOURCE not in value.meta and tensor in makers:
                value.meta[SOURCE] = makers[tensor], tensor
        for value in (value for node in model.graph for value in node.outputs):
            operator, tensor = value.meta.get(SOURCE, (None, None))
            if operator not in main or tensor.type == "VARIANT" or not tensor_type(value):
                continue
            name = name_of(value)
            self._tensors[name] = tensor.name if ":" in tensor.name else f"{tensor.name}:0"
            inner = {each.name for each in called_operators(records, [operator])}
            if inner.isdisjoint(DRAWS - PINNABLE):
                self._kinds[name] = operator.name.removeprefix("Flex")

    def run(self, tensorflow: TensorFlow, steps: Sequence[Feed]) -> bool:
        """Raise for the first node that differs. Say whether any values moved."""
        wanted = {"tensors": list(self._tensors.values()), "free": self._draws, "pin": _PIN}
        sizes = tensorflow.ask("trace", "running the source", steps=steps, **wanted)
        shown = [name for name, tensor in self._tensors.items() if tensor in sizes]
        groups, moved = list(self._groups(shown, sizes)), False
        for group in groups:
            model, cuts = self._cut(shown, group)
            compared = {*group} - _drawn(model.graph)
            names = [self._tensors[name] for name in {*group, *cuts}]
            values = tensorflow.ask("traced", "reading", tensors=names, is_last=group is groups[-1])
            theirs = [{n: step[self._tensors[n]] for n in {*group, *cuts}} for step in values]
            feeds = [
                {**step, **{fed: known[name] for name, fed in cuts.items()}}
                for step, known in zip(steps, theirs, strict=True)
            ]
            for ours, known in zip(self._play(model, feeds), theirs, strict=True):
                for value in (v for v in model.graph.outputs if v.name in compared):
                    self._compare(value, ours[name_of(value)], known, cuts)
                    moved = moved or is_varied(known[name_of(value)])
        return moved

    def _groups(self, shown: Sequence[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
        """Split the values so that few are in memory at once."""
        group, size = list[str](), 0
        for name in (name for name in shown if name in self._kinds):
            if size > _GROUP_BYTES:
                yield group
                group, size = [], 0
            group.append(name)
            size += sizes[self._tensors[name]]
        yield from filter(None, [group])

    def _cut(self, shown: Sequence[str], group: Sequence[str]) -> tuple[ir.Model, dict[str, str]]:
        """Return the nodes that make some values, and the new input for each that they read."""
        model = for_cpu(clone(self._model))
        graph, inputs = model.graph, {}
        values = {name_of(value): value for node in graph for value in node.outputs}
        for name in (name for name in shown if values[name].uses()):
            inputs[name] = ir.Value(name=fresh_name(model, f"{name}/fed"), type=values[name].type)
            redirect(values[name], inputs[name])
        ends = [values[name] for name in dict.fromkeys([*group, *self._state])]
        graph.outputs.clear()
        graph.outputs.extend(ends)
        for node in all_nodes(graph):
            if node.graph is not graph and node.op_type in RANDOM and node.op_type != "Multinomial":
                b, dtype = Builder(model, before=node), node.outputs[0].dtype
                shape = b.Shape(node.inputs[0]) if node.inputs else list(attribute(node, "shape"))
                replace_node(model, node, b.Expand(b.const(_PIN, dtype), shape))
        remove_unused(model)
        for value in (value for node in all_nodes(graph) for value in node.outputs):
            value.shape = None  # A wrong one would stop the run before the node is known.
        graph.inputs.extend(value for value in inputs.values() if value.uses())
        return model, {name: name_of(value) for name, value in inputs.items() if value.uses()}

    def _play(self, model: ir.Model, feeds: list[Feed]) -> list[Feed]:
        inputs = list(model.graph.inputs)
        for value in (value for value in inputs if value.name in self._state.values()):
            zeros = np.zeros(value.shape.numpy() if value.shape else (), np.float32)
            feeds[0][name_of(value)] = zeros.astype(value.dtype.numpy() if value.dtype else None)
        try:
            with self._runtime.load(model, title="the imported nodes") as session:
                return list(play(session, inputs, iter(feeds), self._state))
        except RunnerError as error:  # The sample is not to blame, so no other is tried.
            raise VerificationError(f"TensorFlow accepts the inputs, but {error}") from None

    def _compare(self, value: ir.Value, got: Array, known: Feed, cuts: Mapping[str, str]) -> None:
        name, node = name_of(value), value.producer()
        wanted, floor = as_type(known[name], value.dtype), 0.0
        if node and node.op_type in _SUMS and is_float(wanted):
            # Terms that cancel leave a result that is only as exact as the terms are large.
            fed = {given.name for given in node.inputs if given}
            terms = [known[source] for source, own in cuts.items() if own in fed]
            for term in (term for term in terms if term.size and wanted.size):
                count = max(term.size / wanted.size, 1)
                floor = max(floor, _LAST_BITS * float(np.abs(term).max()) * count**0.5)
        if fault := difference(got, wanted, self._tolerance, floor):
            raise VerificationError(
                f"the import differs from TensorFlow, first at the node {self._tensors[name]!r}"
                f" ({self._kinds[name]}): on TensorFlow's own inputs to it, its result {fault}."
                " --outputs can take the part before it"
            )


def _has_no_rows(values: Feed) -> bool:
    return any(np.shape(value)[:1] == (0,) for value in values.values())


def _drawn(graph: ir.Graph) -> set[str]:
    """Return the values that a random node of the main graph moves."""
    found = set[str]()
    for node in graph:
        if node.op_type in RANDOM or any(value.name in found for value in read_values(node)):
            found.update(map(name_of, node.outputs))
    return found
