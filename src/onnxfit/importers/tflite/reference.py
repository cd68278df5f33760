"""LiteRT as the reference for an imported model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxfit.graph.tensors import Array
from onnxfit.importers.source import Workspace
from onnxfit.importers.tflite.layers import LayerCheck, why_incomparable
from onnxfit.importers.tflite.model import Model, Tensor
from onnxfit.importers.tflite.ops.detection import clear_unwritten
from onnxfit.importers.tflite.part import Part, called_operators
from onnxfit.importers.tflite.translation import Translation
from onnxfit.runtimes.litert import LiteRt, Tensors
from onnxfit.runtimes.session import Feed
from onnxfit.verify.compare import measure
from onnxfit.verify.reference import Expected

QUANTIZED_FLOOR = 2e-2
SPREAD_MARGIN = 2.0

Errors = dict[str, float]


class LiteRtReference:
    """A float model is held to the first kernel set that runs it.

    A quantised one is checked layer by layer on the first sample. What rounding then does to its
    outputs is measured on each sample, and sets the tolerance: the spread among LiteRT's kernel
    sets, or, where the import lies outside that and its layers match there too, its own distance.
    """

    def __init__(
        self, litert: LiteRt, model: Model, part: Part, imported: Translation, workspace: Workspace
    ) -> None:
        self._litert, self._imported = litert, imported
        subgraph = model.subgraphs[part.subgraph]
        index = {tensor: position for position, tensor in enumerate(subgraph.tensors)}
        self._operators, self._index = part.operators, index
        self._inputs = {name: index[tensor] for name, tensor in part.inputs.items()}
        ports = {name: index[tensor] for name, tensor in part.outputs.items()}
        if not part.is_all_of(model):
            kept = set(part.operators)
            operators = [at for at, operator in enumerate(subgraph.operators) if operator in kept]
            inputs, outputs = list(self._inputs.values()), list(ports.values())
            litert.cut(workspace.scratch / "part.tflite", part.subgraph, inputs, outputs, operators)
        reasons = _incomparable(model, part)
        self._tensors = {name: t for name, t in part.outputs.items() if t not in reasons}
        self.notes = [
            f"The output {name} was not compared, because {reasons[tensor]}."
            for name, tensor in part.outputs.items()
            if tensor in reasons
        ]
        self._outputs = {name: ports[name] for name in self._tensors}
        self._layers = LayerCheck(model, part, litert, workspace.runtime)
        self._proven: bool | None = None
        self._first: Feed = {}
        self._moved: set[str] = set()
        operators_used = called_operators(model, part.operators)
        is_quantized = any(t and t.is_quantized for op in operators_used for t in op.inputs)
        # Loaded now, before later steps edit the model.
        self._session = (
            workspace.runtime.load(imported.model, title="the import") if is_quantized else None
        )

    def run(self, steps: Sequence[Feed]) -> Expected:
        fed = [{index: step[name] for name, index in self._inputs.items()} for step in steps]
        named = self._runs(fed)
        answers = next(named)
        if self._session is not None:
            with self._session:  # Its memory is freed, and the next sample loads it again.
                ours = list(self._imported.play(self._session, steps))
            return self._with_tolerance(fed, ours, answers, named)
        if self._stands_still(answers) and not self._proven:
            self._proven = self._layers.run(fed)
        return Expected(answers, proven=bool(self._proven))

    def versions(self) -> Mapping[str, str]:
        return {"ai-edge-litert": self._litert.version()}

    def _runs(self, fed: Sequence[Tensors]) -> Iterator[list[Feed]]:
        stateful = bool(self._imported.state)
        runs = self._litert.runs(fed, list(self._outputs.values()), stateful=stateful)
        return ([self._named(step) for step in run] for run in runs)

    def _named(self, tensors: Tensors) -> Feed:
        clear_unwritten(self._operators, self._index, tensors)
        return {name: tensors[index] for name, index in self._outputs.items()}

    def _stands_still(self, answers: Sequence[Feed]) -> bool:
        """Say whether some output has given the same answer twice, and never another."""
        later = answers if self._first else answers[1:]
        self._first = self._first or answers[0]
        for step in later:
            self._moved.update(n for n in step if not np.array_equal(step[n], self._first[n]))
        return bool(later) and len(self._moved) < len(self._outputs)

    def _with_tolerance(
        self,
        fed: list[Tensors],
        ours: list[Feed],
        answers: list[Feed],
        others: Iterator[list[Feed]],
    ) -> Expected:
        is_checked = not self._proven
        if is_checked:
            self._proven = self._layers.run(fed)
        errors = self._errors(ours, answers)
        tolerance = {name: self._floor(name, answers) for name in errors}
        alternatives = []
        # Even an exact match says little: a fused kernel may round one value the other way.
        if other := next(others, None):
            alternatives.append(other)
            tolerance = _widened(tolerance, self._errors(other, answers))
        if not is_checked and any(errors[name] > tolerance[name] for name in errors):
            self._layers.run(fed)
        return Expected(answers, _widened(tolerance, errors), alternatives, bool(self._proven))

    def _errors(self, actual: Sequence[Feed], expected: Sequence[Feed]) -> Errors:
        """Return each output's error at its worst step."""
        return {
            name: max(
                measure(_centred(got[name], tensor), _centred(wanted[name], tensor)).error
                for got, wanted in zip(actual, expected, strict=True)
            )
            for name, tensor in self._tensors.items()
        }

    def _floor(self, name: str, answers: Sequence[Feed]) -> float:
        """In a faint output, a single step is a large share."""
        tensor = self._tensors[name]
        if not tensor.is_quantized:
            return QUANTIZED_FLOOR
        faintest = min(float(np.linalg.norm(_centred(step[name], tensor))) for step in answers)
        return max(QUANTIZED_FLOOR, SPREAD_MARGIN / max(faintest, 1))


def _widened(tolerance: Errors, errors: Errors) -> Errors:
    finite = {name: error for name, error in errors.items() if np.isfinite(error)}
    return {name: max(old, SPREAD_MARGIN * finite.get(name, 0)) for name, old in tolerance.items()}


def _centred(array: Array, tensor: Tensor) -> Array:
    if not tensor.is_quantized or tensor.quantization is None:
        return array
    return np.asarray(array - np.float32(tensor.quantization.zero_point.flat[0]), np.float32)


def _incomparable(model: Model, part: Part) -> dict[Tensor, str]:
    """Return the tensors that depend on an operator for which LiteRT is no reference, and why."""
    found: dict[Tensor, str] = {}
    for operator in part.operators:
        inherited = next((found[tensor] for tensor in operator.inputs if tensor in found), None)
        if reason := inherited or why_incomparable(model, operator):
            found.update(dict.fromkeys(operator.outputs, reason))
    return found
