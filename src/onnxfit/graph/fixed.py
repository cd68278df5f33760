"""Values that a runtime works out once, as it loads a model."""

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor

_FOLDED = ("Cast", "Mul", "Sub", "Pad", "Gather", "Transpose", "Reshape", "Tile", "Clip")
_MOST_FOLDED = 24


def is_fixed(value: ir.Value | None, *also_folded: str) -> bool:
    """Say whether a value is omitted, or constant once the runtime has loaded the model."""
    reads = [value]
    for _ in range(_MOST_FOLDED):
        pending = [each for each in reads if each and constant_tensor(each) is None]
        if not pending:
            return True
        if (node := pending.pop().producer()) is None or node.op_type not in (
            *_FOLDED,
            *also_folded,
        ):
            return False
        reads = [*pending, *node.inputs]
    return False
