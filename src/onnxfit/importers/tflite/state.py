"""Hidden state, as inputs and outputs after the model's own. Zeros mean a fresh start."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxfit.graph.names import fresh_name


class State:
    """Named slots, each of which is an input and an output of the model."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.inputs: dict[Hashable, ir.Value] = {}
        """The input of each slot, in order."""
        self.current: dict[Hashable, ir.Value] = {}
        """What each slot holds now. Assign to write; what is left at the end is the output.

        An operator with nested graphs carries the slots that they write through its own node.
        """

    def read(
        self, key: Hashable, name: str, dtype: ir.DataType, shape: Sequence[int | None]
    ) -> ir.Value:
        """Return what a slot holds, declaring it on first use."""
        if key in self.current:
            return self.current[key]
        if key not in self.inputs:
            self.inputs[key] = ir.Value(
                name=fresh_name(self._model, f"{name or 'state'}_in"),
                type=ir.TensorType(dtype),
                shape=ir.Shape(shape),
            )
            self._model.graph.inputs.append(self.inputs[key])
        return self.current.setdefault(key, self.inputs[key])
