"""Resource variables. One that a call can change is a slot of the model's state."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfit.errors import InputError
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor

_DEEPEST = 100  # Spares Python's stack. The translator refuses nesting long before this.


@dataclass(frozen=True)
class Handle:
    """What a resource tensor holds while a model is translated, and the key of its slot."""

    container: str
    name: str

    @classmethod
    def made_by(cls, operator: Operator) -> Handle:
        return cls(operator.options.get("container", ""), operator.options.get("shared_name", ""))


class Variables:
    """All the resource variables of one translation."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._writes: dict[Hashable, dict[Handle, Tensor]] = {}
        self.initial: dict[Handle, Value] = {}
        """What the subgraph behind CALL_ONCE assigns."""
        self.is_initialising = False
        self.changing: dict[Handle, Tensor] = {}
        """The variables that some signature assigns, each with a tensor that describes it."""
        for root in (0, *(signature.subgraph for signature in source.signatures.values())):
            self.changing = self.written(root, []) | self.changing

    @classmethod
    def of(cls, b: Context) -> Variables:
        memory = b.translator.memory
        if "variables" not in memory:
            memory["variables"] = cls(b.translator.source)
        variables: Variables = memory["variables"]
        return variables

    def written(self, index: int, arguments: Sequence[Any], depth: int = 0) -> dict[Handle, Tensor]:
        """Return the variables that a subgraph, or one that it calls, assigns."""
        subgraph = self._source.subgraphs[index]
        # Arguments are matched from the end, since an IF keeps its first input to itself.
        pairs = zip(reversed(subgraph.inputs), reversed(arguments), strict=False)
        handles = {tensor: given for tensor, given in pairs if isinstance(given, Handle)}
        key = (index, *handles.items())
        if key not in self._writes:
            self._writes[key] = {}  # Ends the walk of a subgraph that calls itself.
            if depth < _DEEPEST:
                self._writes[key] = self._walk(subgraph.operators, handles, depth)
        return self._writes[key]

    def _walk(
        self, operators: Sequence[Operator], outer: Mapping[Tensor, Handle], depth: int
    ) -> dict[Handle, Tensor]:
        handles, found = dict(outer), dict[Handle, Tensor]()
        for operator in operators:
            given = [handles.get(tensor) if tensor else None for tensor in operator.inputs]
            if operator.name == "VAR_HANDLE":
                handles[operator.outputs[0]] = Handle.made_by(operator)
            elif operator.name == "ASSIGN_VARIABLE" and given[0] and operator.inputs[1]:
                found.setdefault(given[0], operator.inputs[1])
            elif operator.name != "CALL_ONCE":
                for index in operator.subgraphs:
                    found = self.written(index, given, depth + 1) | found
            if operator.name == "WHILE":
                passed = zip(operator.outputs, given, strict=True)
                handles.update((tensor, handle) for tensor, handle in passed if handle)
        return found

    def slot(self, b: Context, handle: Handle) -> Value:
        """Return what a changing variable holds now, in real numbers if it is quantised."""
        if (tensor := self.changing.get(handle)) is None:
            raise InputError(f"the model reads the variable {handle.name!r}, which nothing sets")
        dtype = FLOAT if tensor.is_quantized else tensor.dtype
        shape: Sequence[int | None] = tensor.carried(tensor.signature or tensor.shape)
        if tensor.dims is None and handle in self.initial:
            shape = b.dims(self.initial[handle])
        return b.state.read(handle, handle.name, dtype, shape)
