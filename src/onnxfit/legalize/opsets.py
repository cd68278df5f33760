"""Moving a model to another opset, up or down, with its meaning kept."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.scopes import all_nodes
from onnxfit.legalize.move import CannotMove
from onnxfit.legalize.versions import restate


def move_to_opset(model: ir.Model, opset: int) -> None:
    source = model.opset_imports.get("", opset)
    model.opset_imports[""] = opset
    if source == opset:
        return
    for node in all_nodes(model.graph):
        try:
            restate(model, node, source)
        except CannotMove as error:
            raise UnsupportedError(f"{node.name}: {error}") from None
    remove_unused(model)
