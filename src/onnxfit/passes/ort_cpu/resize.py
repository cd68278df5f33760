"""The runtime interpolates one element at a time, except by whole factors in the blocked layout.

Interpolating along an axis multiplies by a matrix, which for a small image is much faster. That
matrix is the same Resize applied to the identity, so it holds the runtime's own coefficients.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, setting
from onnxfit.graph.shapes import dims
from onnxfit.passes.ort_cpu.channels import is_plain_resize, resized_axes
from onnxfit.passes.ort_cpu.guards import where_finite
from onnxfit.passes.ort_cpu.operands import has_qdq_opset
from onnxfit.passes.rewrite import Rule, first, is_private, is_sound, made_by, take_name
from onnxfit.passes.simplify.layout.transposes import permutation

_LONGEST = 72  # Each output takes as many multiply-adds as its axis had elements.
_LEAST_GROWTH = 3
_BLOCKED_CHANNELS = 8
_KEPT = ("mode", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside")


@dataclass(frozen=True)
class _Enlargement:
    """A Resize, and the sizes of its image but for the first, which it leaves alone."""

    node: ir.Node
    before: dict[int, int]
    after: dict[int, int]
    scales: dict[int, float]


def _multiply(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Replace a Resize, or one together with the Transpose of its result."""
    resize: ir.Node | None = node
    perm = list(range(4))
    if node.op_type == "Transpose":
        resize = made_by(first(node), "Resize") if is_private(first(node)) else None
        perm = list(permutation(node) or ())
    found = _enlargement(model, resize) if resize and perm[:1] == [0] else None
    if found is None:
        return None
    chain = list(dict.fromkeys((found.node, node)))
    # Older releases cannot multiply one matrix by an empty batch of them.
    result = where_finite(
        model,
        chain,
        lambda end: _products(Builder(model, before=end), found, perm),
        needs_rows=True,
    )
    return take_name(model, result, node.outputs[0])


def _products(b: Builder, found: _Enlargement, perm: list[int]) -> ir.Value:
    image = b.Transpose(first(found.node), perm=perm)
    shape = [found.before[axis] for axis in perm[1:]]
    # Last axis first, so that the large product has the longest rows.
    for position, axis in reversed(list(enumerate(perm[1:]))):
        if found.before[axis] == found.after[axis]:
            continue
        matrix, inner = _matrix(b, found, axis), math.prod(shape[position + 1 :])
        outer = math.prod(shape[:position])
        if inner == 1:
            image = b.MatMul(b.Reshape(image, [0, outer, shape[position]]), b.Transpose(matrix))
        else:
            image = b.MatMul(matrix, b.Reshape(image, [0, outer, shape[position], inner]))
        shape[position] = found.after[axis]
    return b.Reshape(image, [0, *shape])


def _enlargement(model: ir.Model, node: ir.Node) -> _Enlargement | None:
    if not has_qdq_opset(model) or not is_sound(node) or first(node).dtype != ir.DataType.FLOAT:
        return None
    if attribute(node, "mode", "nearest") == "nearest" or not is_plain_resize(model, node):
        return None
    old, new = dims(first(node)) or [], dims(node.outputs[0]) or []
    before, after = ({i: n for i, n in enumerate(each) if i and n} for each in (old, new))
    if len(old) != 4 or len(before) != 3 or len(after) != 3 or old[0] != new[0]:
        return None
    scales = dict(zip(resized_axes(node), setting(model, node, "scales") or (), strict=False))
    changed = [axis for axis in before if before[axis] != after[axis]]
    if any(scale != 1 for axis, scale in scales.items() if axis not in changed):
        return None
    if any(not before[axis] <= min(after[axis], _LONGEST) for axis in changed):
        return None
    is_whole = all(after[axis] % before[axis] == 0 for axis in changed)
    if is_whole and 1 not in changed and before[1] % _BLOCKED_CHANNELS == 0:
        return None
    grows = math.prod(after.values()) >= _LEAST_GROWTH * math.prod(before.values())
    return _Enlargement(node, before, after, scales) if grows else None


def _matrix(b: Builder, found: _Enlargement, axis: int) -> ir.Value:
    size = found.before[axis]
    identity = b.cast(b.const(np.eye(size, dtype=np.uint8)), ir.DataType.FLOAT)
    settings = {name: attribute(found.node, name) for name in _KEPT}
    if found.scales:
        return b.Resize(identity, scales=[found.scales[axis], 1.0], **settings)
    return b.Resize(identity, sizes=[found.after[axis], size], **settings)


RESIZE_RULES: dict[str, Rule] = dict.fromkeys(("Resize", "Transpose"), _multiply)
