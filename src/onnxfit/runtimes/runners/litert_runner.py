"""LiteRT: one model on each of its kernel sets. Tensors go by their index in the main subgraph."""

from __future__ import annotations

import copy
import mmap
import os
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

Tensors = dict[int, Any]

LOADED: dict[str, Any] = {}
TRACE: list[Callable[[int], Any]] = []
"""For each step, how to read a tensor."""


def version() -> str:
    import ai_edge_litert

    return str(ai_edge_litert.__version__)


def load(path: str, kernels: str) -> None:
    interpreter = LOADED[kernels] = _open(path, kernels)
    # With dynamic sizes, only a sample tells whether the kernels accept the model.
    if all(-1 not in detail["shape_signature"] for detail in interpreter.get_input_details()):
        interpreter.allocate_tensors()


def run(path: str, kernels: str, steps: list[Tensors], outputs: list[int], reuse: bool) -> Any:
    """Only a new interpreter has fresh resource variables, so a stateful one is not reused."""
    interpreter = LOADED.pop(kernels, None) or _open(path, kernels)
    results = [_step(interpreter, feed, outputs) for feed in steps]
    if reuse:
        LOADED[kernels] = interpreter
    return results


def trace(path: str, kernels: str, steps: list[Tensors], tensors: list[int]) -> dict[int, int]:
    """Keep tensors at every step for ``traced``, and return how many bytes each takes."""
    interpreter = _open(path, kernels, preserve=True)
    TRACE[:] = [_step(interpreter, feed, tensors).__getitem__ for feed in steps[:-1]]
    _step(interpreter, steps[-1], [])
    TRACE.append(partial(_read, interpreter))  # A copy would double the memory.
    return {index: sum(read(index).nbytes for read in TRACE) for index in tensors}


def traced(tensors: list[int], is_last: bool) -> list[Tensors]:
    found = [{index: read(index) for index in tensors} for read in TRACE]
    if is_last:
        TRACE.clear()
    return found


def cut(
    path: str,
    to: str,
    subgraphs: list[int],
    inputs: list[int],
    outputs: list[int],
    operators: list[int],
) -> None:
    """Write a copy whose main subgraph is a part of ``subgraphs[0]``, which calls the rest."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    with Path(path).open("rb") as file:
        model = ModelT.InitFromPackedBuf(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    graph = model.subgraphs[0] = copy.copy(model.subgraphs[subgraphs[0]])
    graph.inputs, graph.outputs, model.signatureDefs = inputs, outputs, None
    graph.operators = [graph.operators[index] for index in operators]
    for operator in graph.operators:
        operator.outputs = [_unless_fed(graph, index) for index in operator.outputs]
    _keep_only(model, {0, *subgraphs[1:]})
    LOADED.clear()
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    content = builder.Output()
    # Past 2 GB the weights follow the flatbuffer, at offsets that have to stay as they are.
    offsets = [buffer.offset for buffer in model.buffers if buffer.offset > 1]
    if offsets and len(content) > min(offsets):
        raise ValueError("the part does not fit before the weights")
    if offsets:
        shutil.copyfile(path, to)
    with Path(to).open("r+b" if offsets else "wb") as file:
        file.write(content)


def _keep_only(model: Any, called: set[int]) -> None:
    """LiteRT refuses a whole file for an operator or a tensor that it would never use."""
    used = set[int]()
    for index, graph in enumerate(model.subgraphs):
        if index not in called:
            graph.operators, graph.inputs, graph.outputs = [], [], []
        used.update(operator.opcodeIndex for operator in graph.operators or ())
        for tensor in graph.tensors or ():
            if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
                tensor.quantization.quantizedDimension = 0  # Old files give a bias its weights'.
    model.operatorCodes = [c if i in used else type(c)() for i, c in enumerate(model.operatorCodes)]


def _unless_fed(graph: Any, index: int) -> int:
    """Give an operator a spare tensor in the place of an output that has become an input."""
    if index not in graph.inputs:
        return index
    graph.tensors = [*graph.tensors, graph.tensors[index]]
    return len(graph.tensors) - 1


def _open(path: str, kernels: str, preserve: bool = False) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That preserving takes memory.
        return Interpreter(
            os.fsencode(path),
            experimental_op_resolver_type=OpResolverType[kernels],
            experimental_preserve_all_tensors=preserve,
        )


def _step(interpreter: Any, feed: Tensors, wanted: list[int]) -> Tensors:
    details = {detail["index"]: detail for detail in interpreter.get_input_details()}
    arrays = {index: _to_litert(array, details[index]["dtype"]) for index, array in feed.items()}
    for index, array in arrays.items():
        if tuple(details[index]["shape"]) != array.shape:
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()  # Does nothing, and keeps the state, unless a size changed.
    for index, array in arrays.items():
        if array.size:
            interpreter.set_tensor(index, array)
    interpreter.invoke()
    return {index: _read(interpreter, index) for index in wanted}


def _to_litert(array: Any, dtype: Any) -> Any:
    """ONNX carries complex numbers as a last axis of 2, and strings as text."""
    if np.dtype(dtype).kind == "c":
        return np.ascontiguousarray(array).view(dtype)[..., 0]
    return np.char.encode(array.astype(str), "utf-8") if array.dtype == object else array


def _read(interpreter: Any, index: int) -> Any:
    try:
        array = np.asarray(interpreter.get_tensor(index))
    except ValueError:  # An empty tensor has no buffer.
        details = next(each for each in interpreter.get_tensor_details() if each["index"] == index)
        if 0 not in details["shape"]:
            raise
        array = np.zeros(details["shape"], details["dtype"])
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    if array.dtype.kind in "OS":
        return np.char.decode(array.astype(bytes), "utf-8", "replace")
    return array


if __name__ == "__main__":
    wire.serve(version, load, run, trace, traced, cut)
