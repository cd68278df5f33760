"""LiteRT as the reference for an imported model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxfit.importers.source import Workspace
from onnxfit.importers.tflite.ops.detection import clear_unwritten
from onnxfit.importers.tflite.part import Part
from onnxfit.importers.tflite.reference.layers import LayerCheck, why_miscomputed
from onnxfit.importers.tflite.schema.model import Model, Tensor
from onnxfit.importers.tflite.translation import Translation
from onnxfit.runtimes.litert import LiteRt, Tensors
from onnxfit.runtimes.session import Feed
from onnxfit.verify.reference import Expected


class LiteRtReference:
    """The first of LiteRT's kernel sets that runs the model, which is what applications get."""

    def __init__(
        self, litert: LiteRt, model: Model, part: Part, imported: Translation, workspace: Workspace
    ) -> None:
        self._litert, self._is_stateful = litert, bool(imported.state)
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
        self.notes = [
            f"LiteRT is no reference for the output {name}, because {reasons[tensor]}."
            for name, tensor in part.outputs.items()
            if tensor in reasons
        ]
        self._outputs = {name: ports[name] for name, t in part.outputs.items() if t not in reasons}
        self._layers = LayerCheck(model, part, litert, workspace.runtime)

    def run(self, steps: Sequence[Feed]) -> Expected:
        outputs = list(self._outputs.values())
        runs = self._litert.runs(self._fed(steps), outputs, stateful=self._is_stateful)
        return Expected([self._named(step) for step in next(runs)])

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        return self._layers.run(self._fed(steps))

    def versions(self) -> Mapping[str, str]:
        return {"ai-edge-litert": self._litert.version()}

    def _fed(self, steps: Sequence[Feed]) -> list[Tensors]:
        return [{index: step[name] for name, index in self._inputs.items()} for step in steps]

    def _named(self, tensors: Tensors) -> Feed:
        clear_unwritten(self._operators, self._index, tensors)
        return {name: tensors[index] for name, index in self._outputs.items()}


def _incomparable(model: Model, part: Part) -> dict[Tensor, str]:
    """Return the tensors that depend on an operator for which LiteRT is no reference, and why."""
    found: dict[Tensor, str] = {}
    for operator in part.operators:
        inherited = next((found[tensor] for tensor in operator.inputs if tensor in found), None)
        if reason := inherited or why_miscomputed(model, operator):
            found.update(dict.fromkeys(operator.outputs, reason))
    return found
