"""The oldest version of ONNX's format that holds a model, since old runtimes refuse newer ones."""

import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import all_nodes, all_values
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


def trim_imports(model: ir.Model) -> bool:
    """Import no other domain than the nodes need, and ONNX's own at no later version."""
    before, needed = dict(model.opset_imports), dict[str, int]()
    for node in all_nodes(model.graph):
        schema = schema_of(model, node) if node.domain == "ai.onnx.ml" else None
        version = schema.since if schema else before.get(node.domain, 1)
        needed[node.domain] = max(needed.get(node.domain, 1), version)
    for domain in filter(None, before):
        if domain in needed:
            model.opset_imports[domain] = needed[domain]
        else:
            del model.opset_imports[domain]
    return model.opset_imports != before
