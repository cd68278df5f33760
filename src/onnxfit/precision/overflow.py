"""Where a model that is already 16-bit leaves its type's range."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfit.graph.floats import FLOAT, NARROW, tensor_type
from onnxfit.graph.masks import find_masks
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes
from onnxfit.precision.analysis.observe import Observations
from onnxfit.precision.analysis.ranges import limits_of
from onnxfit.targets import Profile

_MEANS = ("ReduceMean", "GlobalAveragePool")


def find_overflows(
    model: ir.Model, seen: Observations, profile: Profile
) -> Iterator[tuple[str, str]]:
    """Yield each node at which an overflow starts, with its cause. ``seen`` is from float32."""
    masks = find_masks(model.graph)

    def overflow(value: ir.Value | None, factor: float = 1.0) -> str | None:
        dtype = tensor_type(value)
        if dtype == FLOAT and profile.rounds_float32:
            dtype = ir.DataType.FLOAT16
        found = seen.ranges.get(name_of(value)) if value else None
        if dtype is None or dtype not in NARROW or found is None:
            return None
        limits, peak = limits_of(dtype), found.peak * factor
        # A mask may overflow downwards on purpose; if that does harm, the outputs show it.
        is_mask = value in masks and found.high <= limits.largest and factor == 1
        if is_mask or not limits.largest * (1 + 2 * limits.step) < peak < math.inf:
            return None
        return f"reaches {peak:.3g}, past {limits.name}'s {limits.largest:.5g}"

    for node in all_nodes(model.graph):
        if any(map(overflow, node.inputs)):
            continue
        if cause := next(filter(None, map(overflow, node.outputs)), None):
            yield name_of(node), f"{node.op_type} overflows: its result {cause}"
        elif profile.narrow_sums and node.op_type in _MEANS and node.inputs[0]:
            terms, result = (seen.ranges.get(name_of(v)) for v in (node.inputs[0], node.outputs[0]))
            if terms and result and (cause := overflow(node.outputs[0], terms.size / result.size)):
                yield (
                    name_of(node),
                    f"{node.op_type} overflows on a device that sums in 16 bits: its sum {cause}",
                )
