"""Permutations, and the Transposes that cancel or merge with their direct neighbours."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import dims, rank
from onnxfit.passes.rewrite import first, is_sound, kind, made_by, set_input

Perm = tuple[int, ...]
"""As in Transpose: axis ``i`` of the result is axis ``perm[i]`` of the input."""


def permutation(node: ir.Node | None) -> Perm | None:
    """Return a Transpose's permutation if it is known, and None for any other node."""
    if node is None or kind(node) != "Transpose" or not is_sound(node):
        return None
    perm = attribute(node, "perm")
    if perm is None:
        count = rank(node.inputs[0])
        return None if count is None else tuple(reversed(range(count)))
    return tuple(perm) if sorted(perm) == list(range(len(perm))) else None


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def compose(inner: Sequence[int], outer: Sequence[int]) -> Perm:
    """Return the permutation that does one and then the other."""
    return tuple(inner[axis] for axis in outer)


def is_ordered(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def moves_data(value: ir.Value, perm: Sequence[int]) -> bool:
    """Say whether transposing a value reorders its elements, as moving axes of size 1 does not."""
    shape = dims(value)
    if shape is None or len(shape) != len(perm):
        return True
    return not is_ordered([axis for axis in perm if shape[axis] != 1])


def untransposed(value: ir.Value) -> tuple[ir.Value, Perm | None]:
    """Return what a value is a Transpose of and how, or else the value itself and None."""
    producer = value.producer()
    perm = permutation(producer)
    return (value, None) if producer is None or perm is None else (first(producer), perm)


def transposed(builder: Builder, value: ir.Value, perm: Sequence[int]) -> ir.Value:
    """Return a value transposed, with no more nodes than it takes."""
    source, inner = untransposed(value)
    if inner is not None and len(inner) == len(perm):
        value, perm = source, compose(inner, perm)
    return value if is_ordered(perm) else builder.Transpose(value, perm=perm)


def merge_transposes(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """Two Transposes in a row are one or none."""
    perm = permutation(node)
    if perm is None:
        return None
    source, inner = untransposed(first(node))
    if inner is not None and len(inner) == len(perm):
        node.attributes["perm"] = ir.AttrInt64s("perm", compose(inner, perm))
        set_input(node, 0, source)
        return node.outputs[0]
    return first(node) if is_ordered(perm) else None


def measure_before_transpose(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """A Transpose is needless if only its shape is read."""
    value = first(node)
    perm = permutation(made_by(value, "Transpose"))
    if perm is None or value.is_graph_output():
        return None
    if any(kind(user) != "Shape" for user in value.consumers()):
        return None
    picked = np.array(perm[attribute(node, "start", 0) : attribute(node, "end")], np.int64)
    builder = Builder(model, before=node)
    return builder.Gather(builder.Shape(untransposed(value)[0]), picked)
