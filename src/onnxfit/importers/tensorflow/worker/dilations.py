"""Putting a dilated convolution back together.

TensorFlow writes one as an ordinary convolution of blocks that were moved into the batch. The
padding that fills the last blocks is cropped again, and so is left out here.
"""

import numpy as np
import tensorflow as tf

from .scopes import SHAPES, Node, Scope, copy_node, make_node

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_AROUND = ("ExpandDims", "Squeeze", "BiasAdd")


def restore_dilations(scope: Scope) -> None:
    for end in [node for node in scope.nodes.values() if node.op == "BatchToSpaceND"]:
        chain = [scope.producer(end.input[0])]
        while chain[-1].op in (*_CONVOLUTIONS, *_AROUND):
            chain.append(scope.producer(chain[-1].input[0]))
        *middle, start = chain
        if start.op == "SpaceToBatchND" and (dilations := _dilations(scope, start, middle, end)):
            current = _padded(
                scope, start, end, len(dilations) - sum(n.op == "ExpandDims" for n in middle)
            )
            for node in map(copy_node, reversed(middle)):
                node.name, node.input[0] = scope.fresh(f"{node.name}/dilated"), current
                node.attr.pop(SHAPES, None)
                if node.op in _CONVOLUTIONS:
                    node.attr["dilations"].list.i[:] = dilations
                current = scope.put(node)
            scope.stands_for[current] = f"{end.name}:0"
            scope.put(make_node("Identity", end.name, [current], T=end.attr["T"]))


def _constant(scope: Scope, tensor: str) -> list[int]:
    node = scope.producer(tensor)
    return (
        np.ravel(tf.make_ndarray(node.attr["value"].tensor)).tolist() if node.op == "Const" else []
    )


def _dilations(scope: Scope, start: Node, middle: list[Node], end: Node) -> list[int] | None:
    block, convolutions = (
        _constant(scope, start.input[1]),
        [n for n in middle if n.op in _CONVOLUTIONS],
    )
    if not block or block != _constant(scope, end.input[1]) or len(convolutions) != 1:
        return None
    settings = convolutions[0].attr
    steps, layout = (
        {*settings["strides"].list.i, *settings["dilations"].list.i},
        settings["data_format"].s,
    )
    if settings["padding"].s != b"VALID" or steps != {1}:
        return None
    dilations = [1, *block, *[1] * layout.endswith(b"C")]
    for node in reversed(middle[middle.index(convolutions[0]) :]):
        if node.op == "ExpandDims" and (axis := _constant(scope, node.input[1])):
            dilations.insert(axis[0] % len(layout), 1)
    return (
        dilations if len(dilations) == len(layout) and dilations[layout.index(b"C")] == 1 else None
    )


def _padded(scope: Scope, start: Node, end: Node, rank: int) -> str:
    def add(op: str, inputs: list[str], **settings: object) -> str:
        return scope.add(op, f"{start.name}/{op}", inputs, **settings)

    def less(padding: str, crop: str) -> str:
        """With dynamic sizes the two are built alike, and the excess is one term of a sum."""
        ours, theirs = scope.producer(padding), scope.producer(crop)
        count = {"Pack": len(ours.input), "ConcatV2": -1, "StridedSlice": 1}.get(ours.op)
        if count and (ours.op, len(ours.input)) == (theirs.op, len(theirs.input)):
            settings = [[_constant(scope, t) for t in n.input[count:]] for n in (ours, theirs)]
            if settings[0] == settings[1] and all(settings[0]):
                node = copy_node(ours)
                node.input[:count] = list(
                    map(less, ours.input[:count], theirs.input[:count], strict=False)
                )
                node.name = scope.fresh(f"{ours.name}/dilated")
                return scope.put(node)
        terms = scope.made_by(padding, "Add", "AddV2")
        return terms[0] if terms[1:] == [crop] else add("Sub", [padding, crop], T=kind)

    kind = tf.as_dtype(scope.dtype(start.input[2]))
    # The batch gets no padding, and nor do any channels after the block's axes.
    margins = np.array([[1, rank - 1 - len(_constant(scope, start.input[1]))], [0, 0]], np.int32)
    given = [less(start.input[2], end.input[2]), scope.add_constant(f"{start.name}/axes", margins)]
    paddings = add("Pad", given, T=kind, Tpaddings=tf.int32)
    return add("Pad", [start.input[0], paddings], T=start.attr["T"], Tpaddings=kind)
