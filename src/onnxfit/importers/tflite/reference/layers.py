"""Checking an import one operator at a time, each on LiteRT's own inputs to it.

In a quantised network a difference of one step grows from layer to layer, until the outputs of two
right runtimes are as far apart as those of a wrong one. A single layer has no such excuse.
"""

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.errors import VerificationError
from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.ops.detection import clear_unwritten
from onnxfit.importers.tflite.part import Part, called_operators
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor
from onnxfit.importers.tflite.translation import translate_part
from onnxfit.runtimes.litert import LiteRt, Tensors
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.verify.compare import is_float, relative_error

_RANDOM = frozenset({"RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL"})

MOST_STEPS, MOST_MEAN_STEPS = 2, 0.6
"""Kernels round differently, and one that truncates is half a step off on average. A wrong zero
point is a whole step off."""
FLOAT_TOLERANCE = 1e-3
ROUGH_TOLERANCE = 0.1
"""For operators inside which LiteRT rounds coarsely, such as dynamic-range and recurrent ones."""

_STEP_OF_16_BITS = 16  # LiteRT's 16-bit activations interpolate in tables of 513 entries.
_FLOAT_STEP = 2.0**-23
_GROUP_BYTES = 4 << 20


class LayerCheck:
    def __init__(
        self,
        model: Model,
        part: Part,
        litert: LiteRt,
        runtime: OnnxRuntime,
        skipped: Container[Operator],
    ) -> None:
        self._model, self._part, self._litert, self._runtime = model, part, litert, runtime
        tensors = model.subgraphs[part.subgraph].tensors
        self._index = {tensor: index for index, tensor in enumerate(tensors)}
        self._used = {*part.outputs.values(), *(t for op in part.operators for t in op.inputs)}
        self._makers: dict[Tensor, Operator] = {}  # Of weights that are computed from constants.
        self._layers: list[Operator] = []
        for operator in part.operators:
            draws = any(each.name in _RANDOM for each in called_operators(model, [operator]))
            if draws or operator in skipped:
                continue
            if shares_state(operator) or any(map(self._varies, filter(None, operator.inputs))):
                self._layers.append(operator)
            else:
                self._makers.update(dict.fromkeys(operator.outputs, operator))

    def run(self, steps: Sequence[Tensors]) -> bool:
        """Raise unless each layer matches some kernel set. Say whether any values moved."""
        suspects, moved = self._layers, False
        wrong: dict[Operator, str] = {}
        for sizes in self._litert.traces(steps, self._watched(self._layers)):
            faults: dict[Operator, str] = {}
            groups = list(self._groups(suspects, sizes))
            for group in groups:
                values = self._litert.traced(self._watched(group), is_last=group is groups[-1])
                for step in values:
                    clear_unwritten(group, self._index, step)
                faults |= self._faults(group, values)
                moved = moved or any(map(is_varied, self._results(group, values[-1])))
            wrong = {layer: fault for layer, fault in (wrong or faults).items() if layer in faults}
            if not wrong:
                return moved
            # State passes between operators, so those are only ever run together.
            suspects = [op for op in self._layers if op in wrong or shares_state(op)]
        layer = next(layer for layer in self._layers if layer in wrong)
        raise VerificationError(
            f"the imported {layer.name} differs from LiteRT's on the same inputs: {wrong[layer]}."
            f" {len(wrong)} of {len(self._layers)} operators differ. --no-verify converts the model"
            " unchecked"
        )

    def _varies(self, tensor: Tensor) -> bool:
        is_empty = 0 in tensor.shape and not tensor.signature
        is_constant = tensor.data is not None or is_empty or tensor in self._makers
        return tensor.is_variable or not is_constant

    def _is_shown(self, tensor: Tensor | None) -> bool:
        """Say whether LiteRT shows a tensor's values, and the import does not keep them itself."""
        if tensor is None or tensor.is_variable or tensor.dtype is ir.DataType.UNDEFINED:
            return False
        return tensor in self._used and self._varies(tensor)  # A loop leaves the others unset.

    def _watched(self, layers: Sequence[Operator]) -> list[int]:
        tensors = (t for layer in layers for t in (*layer.inputs, *layer.outputs))
        return sorted({self._index[t] for t in tensors if t and self._is_shown(t)})

    def _results(self, layers: Sequence[Operator], values: Tensors) -> list[Array]:
        return [values[self._index[t]] for op in layers for t in op.outputs if self._is_shown(t)]

    def _groups(
        self, layers: Sequence[Operator], sizes: Mapping[int, int]
    ) -> Iterator[list[Operator]]:
        """Split layers so that few values are in memory at once."""
        group, size = [layer for layer in layers if shares_state(layer)], 0
        for layer in layers:
            if not shares_state(layer):
                if size > _GROUP_BYTES:
                    yield group
                    group, size = [], 0
                group.append(layer)
                size += sum(sizes[index] for index in self._watched([layer]))
        yield group

    def _faults(self, layers: list[Operator], values: list[Tensors]) -> dict[Operator, str]:
        part = self._apart(layers, values)
        if not part.outputs:
            return {}
        translation = translate_part(self._model, part)
        feeds = [{name: step[int(name[2:])] for name in part.inputs} for step in values]
        faults: dict[Operator, str] = {}
        with self._runtime.load(translation.model, title="the imported layers") as session:
            for outputs, step in zip(translation.play(session, feeds), values, strict=True):
                for layer in layers:
                    for tensor in filter(self._is_shown, layer.outputs):
                        index = self._index[tensor]
                        got, is_rough = outputs[f"out{index}"], self._is_rough(layer)
                        if fault := _fault(got, step[index], tensor, is_rough):
                            faults.setdefault(layer, f"{tensor.name or 'its result'} {fault}")
        return faults

    def _apart(self, layers: list[Operator], values: list[Tensors]) -> Part:
        """Return the layers side by side, with every input of theirs fed from outside."""
        inputs: dict[str, Tensor] = {}

        def fed(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not self._is_shown(tensor):
                return tensor
            index = self._index[tensor]
            shape = values[0][index].shape[: -1 if tensor.is_complex else None]
            signature = tensor.signature
            if any(step[index].shape != values[0][index].shape for step in values):
                signature = (None,) * len(shape)
            fresh = dataclasses.replace(tensor, shape=shape, signature=signature)
            return inputs.setdefault(f"in{index}", fresh)

        detached = [dataclasses.replace(op, inputs=[*map(fed, op.inputs)]) for op in layers]
        needed, makers = {t for layer in layers for t in layer.inputs}, []
        for tensor, maker in reversed(self._makers.items()):
            if tensor in needed:
                needed.update(maker.inputs)
                makers.append(maker)
        results = (t for layer in layers for t in layer.outputs if self._is_shown(t))
        outputs = {f"out{self._index[tensor]}": tensor for tensor in results}
        return Part(self._part.subgraph, inputs, outputs, [*reversed(makers), *detached])

    def _is_rough(self, layer: Operator) -> bool:
        inputs = [t for op in called_operators(self._model, [layer]) for t in op.inputs if t]
        if not any(tensor.is_quantized for tensor in inputs):
            return False
        if layer.name == "RESIZE_BILINEAR":  # Only XNNPACK has more than 10 bits for coordinates.
            return inputs[0].type == "INT16" or self._varies(inputs[1])
        has_float_input = any(t.type == "FLOAT32" and self._varies(t) for t in inputs)
        return has_float_input or bool(layer.subgraphs) or any(t.is_variable for t in inputs)


def shares_state(operator: Operator) -> bool:
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor]
    is_hidden = any(t.is_variable or t.dtype is ir.DataType.UNDEFINED for t in tensors)
    return is_hidden or bool(operator.subgraphs)


def is_varied(array: Array) -> bool:
    return bool(array.size and (array != array.flat[0]).any())


def difference(got: Array, wanted: Array, tolerance: float, floor: float = 0.0) -> str | None:
    """Describe how two results differ. Floats may by a tolerance, or each by ``floor``."""
    if got.shape != wanted.shape:
        return f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
    if np.array_equal(got, wanted):
        return None
    if not is_float(wanted):
        return f"differs in {np.count_nonzero(got != wanted)} of {got.size} values"
    error = relative_error(got, wanted)
    # Far out on a sigmoid's tail, kernels are only accurate in absolute terms.
    is_near = error <= tolerance or np.allclose(got, wanted, rtol=0, atol=max(floor, _FLOAT_STEP))
    return None if is_near else f"is off by {error:.2%}"


def _fault(got: Array, wanted: Array, tensor: Tensor, is_rough: bool) -> str | None:
    """Describe how a layer's result is wrong, if it is."""
    fault = difference(got, wanted, ROUGH_TOLERANCE if is_rough else FLOAT_TOLERANCE)
    if not (fault and tensor.is_quantized and tensor.quantization) or got.shape != wanted.shape:
        return fault
    gaps = np.maximum(got, wanted) - np.minimum(got, wanted)
    gaps = gaps.view(f"u{gaps.itemsize}")  # The difference may have wrapped around.
    if tensor.type == "INT16":  # A result beyond the type can overflow LiteRT's 32-bit product.
        is_inside = (got > tensor.dtype.min) & (got < tensor.dtype.max)
        gaps = gaps[is_inside] if is_inside.any() else gaps
    step = 1 if tensor.dtype.bitwidth <= 8 else _STEP_OF_16_BITS
    most, total = int(gaps.max()), int(gaps.sum())
    # A handful of values may all round the other way by chance.
    if most <= MOST_STEPS * step and total <= (MOST_MEAN_STEPS * gaps.size + 2) * step:
        return None
    zero = tensor.quantization.zero_point.astype(np.float32).flat[0]
    if is_rough and relative_error(got - zero, wanted - zero) <= ROUGH_TOLERANCE:
        return None
    return f"is off by up to {most} quantisation steps, and by {total / gaps.size:.2f} on average"
