"""One node on its way from one opset to another."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import operand, setting
from onnxfit.graph.schemas import Schema
from onnxfit.graph.shapes import rank


class CannotMove(Exception):
    """The other opset has no way to say what a node does. The message says why."""


@dataclass(frozen=True)
class OpsetChange:
    """The node is still in its old form, and the builder writes at the new opset."""

    b: Builder
    node: ir.Node
    written_for: int
    old: Schema
    new: Schema

    def rises_to(self, opset: int) -> bool:
        return self.written_for < opset <= self.b.opset

    def falls_below(self, opset: int) -> bool:
        return self.b.opset < opset <= self.written_for

    @property
    def data(self) -> ir.Value:
        """The first input."""
        value = operand(self.node, 0)
        if value is None:
            raise CannotMove("it has no input")
        return value

    @property
    def rank(self) -> int:
        """The rank of the first input."""
        count = rank(self.data)
        if count is None:
            raise CannotMove("the rank of its input is unknown; give --shape")
        return count

    def input(self, name: str) -> ir.Value | None:
        return operand(self.node, self.old.position(name))

    def setting(self, name: str) -> Any:
        """As ``constants.setting``, by the old schema."""
        return setting(model_at(self.written_for), self.node, name)

    def constant(self, name: str) -> Any:
        """Return a setting that must be known now."""
        value = self.setting(name)
        if isinstance(value, ir.Value):
            raise CannotMove(f"its input {name} must be a constant; --shape may make it one")
        return value

    def new_default(self, name: str) -> Any:
        formal = self.new.standard.attributes.get(name) if self.new.standard else None
        if formal is None or not formal.default_value.type:
            return None
        return onnx.helper.get_attribute_value(formal.default_value)

    def set(self, name: str, value: Any) -> None:
        """Change a setting where the old schema has it. None removes it."""
        position = self.old.position(name)
        if position is not None:
            self.set_input(position, None if value is None else self._like(name, value))
        elif value is None:
            self.node.attributes.pop(name, None)
        else:
            kind = self.old.attributes.get(name) or self.new.attributes[name]
            self.node.attributes[name] = ir.Attr(name, kind, value)

    def set_input(self, position: int, value: ir.Value | None) -> None:
        if position >= len(self.node.inputs):
            if value is None:
                return
            self.node.resize_inputs(position + 1)
        self.node.replace_input_with(position, value)

    def _like(self, name: str, value: Any) -> ir.Value:
        if isinstance(value, ir.Value):
            return value
        present = self.input(name)
        return self.b.const(value, present.dtype if present else None)


@cache
def model_at(opset: int) -> ir.Model:
    """Return an empty model, through which to look at a node as of another opset."""
    return ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": opset}), ir_version=3)
