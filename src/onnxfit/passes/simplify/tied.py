"""An embedding that an exporter wrote twice: as a table, and transposed for the last layer."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.edit import following, redirect
from onnxfit.graph.scopes import all_values, owner
from onnxfit.graph.tensors import INLINE_BYTES, Array
from onnxfit.passes.rewrite import kind
from onnxfit.passes.weights import dense

_BLOCK = 256
"""Rows at a time, so that the transposed side is read from the processor's cache."""


def tie_embeddings(model: ir.Model) -> bool:
    """Make a table's copies from the table. Runtimes do that once, as they load the model."""
    matrices = {
        value: tensor
        for value in all_values(model.graph)
        if (tensor := dense(value)) is not None and value.uses() and not value.is_graph_output()
        if len(tensor.shape) == 2 and tensor.nbytes > 16 * INLINE_BYTES
        if tensor.dtype.is_floating_point()
    }
    changed = False
    for table in [v for v in matrices if any(kind(n) == "Gather" and not i for n, i in v.uses())]:
        ours = matrices[table]
        for copy, theirs in matrices.items() if table.uses() else ():
            is_alike = (theirs.dtype, theirs.size) == (ours.dtype, ours.size) and copy is not table
            if not (is_alike and copy.uses() and owner(table) in (model.graph, owner(copy))):
                continue
            if _is_equal(ours.numpy(), theirs.numpy()):
                redirect(copy, table)
            elif _is_equal(ours.numpy(), theirs.numpy().T):
                redirect(copy, following(model, copy).Transpose(table, perm=[1, 0]))
            changed |= not copy.uses()
    return changed


def _is_equal(a: Array, b: Array) -> bool:
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(a), _BLOCK))
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows]) for rows in blocks)
