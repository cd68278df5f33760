"""Einsum on static shapes, as transposes, sums and batched matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.legalize.lowerings.registry import Lowered, given, lowers


class _Term(NamedTuple):
    value: ir.Value
    labels: list[str]


@lowers("Einsum")
def contract(b: Builder, node: ir.Node) -> Lowered:
    left, arrow, right = attribute(node, "equation").replace(" ", "").partition("->")
    terms, sizes = [], dict[str, int]()
    for value, text in zip(given(node), left.split(","), strict=False):
        if (shape := static_shape(value)) is None or 0 in shape:
            return None
        labels = _labels(text, len(shape))
        clash = any(
            sizes.setdefault(k, size) != size for k, size in zip(labels, shape, strict=False)
        )
        if clash or len(set(labels)) != len(shape):  # It broadcasts, or takes a diagonal.
            return None
        terms.append(_Term(value, labels))
    if not arrow:
        right = "..." + "".join(sorted(k for k in sizes if k.isalpha() and left.count(k) == 1))
    spanned = sum(not label.isalpha() for label in sizes) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + spanned)
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        needed = [*wanted, *(label for term in terms for label in term.labels)]
        result = _multiply(b, result, other, needed, sizes)
    return _arranged(b, result, wanted)


def _labels(text: str, count: int) -> list[str]:
    """Name each axis. Those under an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(count - len(before) - len(after), 0, -1)), *after]


def _arranged(b: Builder, term: _Term, wanted: Sequence[str]) -> ir.Value:
    """Sum over the axes that are not wanted, and put the others in order."""
    value, labels = term
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        value = b.ReduceSum(value, axes=summed, keepdims=0)
    kept = [label for label in labels if label in wanted]
    return value if kept == wanted else b.Transpose(value, perm=[kept.index(k) for k in wanted])


def _multiply(b: Builder, x: _Term, y: _Term, needed: list[str], sizes: dict[str, int]) -> _Term:
    batch = [k for k in x.labels if k in y.labels and k in needed]
    inner = [k for k in x.labels if k in y.labels and k not in needed]
    rows = [k for k in x.labels if k not in y.labels and k in needed]
    columns = [k for k in y.labels if k not in x.labels and k in needed]

    def matrices(term: _Term, *groups: list[str]) -> ir.Value:
        ordered = _arranged(b, term, [label for group in groups for label in group])
        return b.Reshape(ordered, [math.prod(sizes[k] for k in group) for group in groups])

    product = b.MatMul(matrices(x, batch, rows, inner), matrices(y, batch, inner, columns))
    labels = [*batch, *rows, *columns]
    return _Term(b.Reshape(product, [sizes[label] for label in labels]), labels)
