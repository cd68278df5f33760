"""Translating a TensorFlow graph, which no converter has folded first."""

import itertools
import math
from functools import cached_property

import onnx_ir as ir

from onnxfit.graph.edit import redirect
from onnxfit.graph.names import fresh_name
from onnxfit.graph.shapes import static_shape
from onnxfit.graph.shapes.sizes import elements
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.schema.model import Tensor
from onnxfit.importers.tflite.translator import Scope, Translator
from onnxfit.passes.simplify.fold.constants import fold_constants, fold_elements

SOURCE = "tensorflow"
"""The key in a value's ``meta`` for the operator and the tensor of which it is the import."""

_MOST_FOLDED = 256


class GraphTranslator(Translator):
    """Axes, permutations and sizes are often computed from ranks and static shapes.

    Those are folded as they are made, since the operators that read them need constants.
    """

    @cached_property
    def _read(self) -> set[Tensor | None]:
        main = self.source.subgraphs[0]
        return {*main.outputs, *(tensor for each in main.operators for tensor in each.inputs)}

    def translate(self, b: Context, scope: Scope) -> None:
        last = next(reversed(b.graph), None)
        super().translate(b, scope)
        added = list(itertools.takewhile(lambda node: node is not last, reversed(b.graph)))
        folded: dict[Value, Value] = {}
        for node in reversed(added):
            for old, new in zip(node.outputs, self._folded(node) or (), strict=False):
                redirect(old, folded.setdefault(old, new))
                old.name = fresh_name(self.model, f"{old.name}/folded")  # The constant took it.
        for tensor in b.operator.outputs:
            if isinstance(value := scope[tensor], Value):
                value = scope[tensor] = folded.get(value, value)
                maker, held = value.meta.get(SOURCE, (None, tensor))
                if value.producer() in added:
                    maker = b.operator
                elif held.type != "VARIANT":  # A stacked list is the value that its loop made.
                    continue
                if maker and tensor in self._read:  # Some unread results are scratch space.
                    value.name = fresh_name(self.model, tensor.name)
                    value.meta[SOURCE] = maker, tensor

    def _folded(self, node: ir.Node) -> list[Value] | None:
        shapes = [static_shape(value) for value in node.outputs]
        if node.domain or any(s is None or math.prod(s) > _MOST_FOLDED for s in shapes):
            return None
        numbers = elements(node.outputs[0])
        known = numbers and fold_elements(self.model, node, numbers)
        return [known] if known else fold_constants(self.model, node)
