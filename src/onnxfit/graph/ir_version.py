"""The oldest version of ONNX's format that holds a model, since old runtimes refuse newer ones."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfit.graph.scopes import all_values
from onnxfit.graph.tensors import SparseTensor

_CONSTANTS_APART_FROM_INPUTS, _SPARSE = 4, 6
# Element types are numbered in the order in which they arrived: the last of each version.
_LAST_TYPES = {3: 15, 4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


def lowest_ir_version(model: ir.Model) -> int:
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    needs = [_CONSTANTS_APART_FROM_INPUTS, onnx.helper.find_min_ir_version_for(imports, True)]
    newest_type = 0
    for value in all_values(model.graph):
        newest_type = max(newest_type, value.dtype or 0)
        if isinstance(value.const_value, SparseTensor):
            needs.append(_SPARSE)
    needs.append(
        next((v for v, last in _LAST_TYPES.items() if newest_type <= last), onnx.IR_VERSION)
    )
    return max(needs)
