"""From a TFLite file to an ONNX model with the same inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.errors import RunnerError, UnsupportedError, VerificationError
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array
from onnxfit.importers.source import IMPORT_OPSET
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.part import Part, called_operators
from onnxfit.importers.tflite.recurrent.loops import fuse_recurrent_loops
from onnxfit.importers.tflite.registry import find_operation
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor
from onnxfit.importers.tflite.translator import Scope, Translator
from onnxfit.runtimes.session import Feed, Session

_TYPE_OPSETS = {"INT4": 21, "UINT4": 21, "INT2": 25, "FLOAT8_E4M3FN": 19, "FLOAT8_E5M2": 19}
_WIDE_QUANTIZATION_OPSET = 21  # For 16-bit integers and for blocks.
_TEXT_COMPARISON_OPSET = 19
_COMPILED_FOR = {"edgetpu-custom-op": "the Edge TPU", "ethos-u": "Ethos-U", "DISPATCH_OP": "an NPU"}


@dataclass(frozen=True)
class Translation:
    model: ir.Model
    state: Mapping[str, str]
    """Hidden state, from each output to its input."""
    fresh: Feed
    """The inputs of hidden state, at zero."""

    def play(self, session: Session, steps: Sequence[Feed]) -> Iterator[Feed]:
        """Run the model as it was imported, from a fresh start, on inputs that LiteRT took."""
        state = self.fresh
        for step in steps:
            try:
                outputs = session.run(step | state)
            except RunnerError as error:  # The sample is not to blame, so no other is tried.
                raise VerificationError(f"LiteRT accepts the inputs, but {error}") from None
            state = {into: outputs[name] for name, into in self.state.items()}
            yield outputs


def translate_part(source: Model, part: Part, kind: type[Translator] = Translator) -> Translation:
    operators = called_operators(source, part.operators)
    _refuse_compiled(operators)
    opset = _opset(operators)
    name = source.path.stem.encode(errors="replace").decode()
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name or "main")
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model = ir.Model(graph, ir_version=version, producer_name="onnxfit")
    for name in (*part.inputs, *part.outputs):
        fresh_name(model, name)  # Reserved, so that nothing inside takes it.
    scope = _add_inputs(graph, part.inputs)
    given = dict(scope)
    translator = kind(source, model, operators)
    for operator in part.operators:
        translator.run(graph, [operator], scope)
        # An operator with several outputs may also compute one that --inputs replaces.
        scope.update((tensor, given[tensor]) for tensor in operator.outputs if tensor in given)
    b = translator.context(graph, "output")
    for name, tensor in part.outputs.items():
        _require_onnx_type(name, tensor)
        _add_output(b, name, translator.stored(b, scope, tensor))
    state = {}
    for key, fed in translator.state.inputs.items():
        name = fresh_name(model, f"{name_of(fed).rpartition('_in')[0]}_out")
        _add_output(b, name, translator.state.current.get(key, fed))
        graph.outputs[-1].shape = fed.shape
        state[name] = name_of(fed)
    remove_unused(model)
    fuse_recurrent_loops(model, translator.before)
    fresh = {name_of(fed): _zeros(fed) for fed in translator.state.inputs.values()}
    return Translation(model, state, fresh)


def _zeros(fed: Value) -> Array:
    assert fed.dtype is not None
    shape = [1 if size is None else size for size in dims(fed) or ()]
    return np.broadcast_to(np.zeros((), fed.dtype.numpy()), shape)


def _refuse_compiled(operators: Sequence[Operator]) -> None:
    for name in _COMPILED_FOR.keys() & {operator.name for operator in operators}:
        raise UnsupportedError(
            f"the model is compiled for {_COMPILED_FOR[name]}, and its layers are machine code for"
            " that device. Convert the .tflite file that it was compiled from"
        )


def _opset(operators: Sequence[Operator]) -> int:
    needed = {IMPORT_OPSET}
    for operator in operators:
        if operation := find_operation(operator):
            needed.add(operation.opset)
        # The recurrent operators decode their own weights and state.
        is_recurrent = any(tensor and tensor.is_variable for tensor in operator.inputs)
        inputs = operator.inputs[:1] if is_recurrent else operator.inputs
        for tensor in filter(None, (*inputs, *operator.outputs)):
            needed.add(_TYPE_OPSETS.get(tensor.type, 0))
            if tensor.type == "STRING" and "EQUAL" in operator.name:
                needed.add(_TEXT_COMPARISON_OPSET)
            if tensor.quantization and (tensor.quantization.block_size or "INT16" in tensor.type):
                needed.add(_WIDE_QUANTIZATION_OPSET)
    return max(needed)


def _require_onnx_type(name: str, tensor: Tensor) -> None:
    if tensor.dtype is ir.DataType.UNDEFINED:
        raise UnsupportedError(
            f"{name} is a {tensor.type.lower()}, which ONNX has no type for;"
            " choose others with --inputs and --outputs"
        )


def _add_inputs(graph: ir.Graph, inputs: Mapping[str, Tensor]) -> Scope:
    """Nothing says that two dynamic sizes are equal, so each gets its own name."""
    shapes = {name: _input_dims(tensor) for name, tensor in inputs.items()}
    one_batch = sum(sizes[:1] == (None,) for sizes in shapes.values()) == 1
    scope: Scope = {}
    for name, tensor in inputs.items():
        _require_onnx_type(name, tensor)
        labels = [f"{name}_dim{axis}" for axis in range(len(shapes[name]))]
        if one_batch and labels:
            labels[0] = "batch"
        sizes = [labels[axis] if n is None else n for axis, n in enumerate(shapes[name])]
        scope[tensor] = Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(sizes))
        graph.inputs.append(scope[tensor])
    return scope


def _input_dims(tensor: Tensor) -> tuple[int | None, ...]:
    return tensor.carried(tensor.signature or tuple(n if n >= 0 else None for n in tensor.shape))


def _add_output(b: Context, name: str, value: Value) -> None:
    if value.producer() is None or value.is_graph_output():
        value = b.Identity(value)
    value.name = name
    b.graph.outputs.append(value)
