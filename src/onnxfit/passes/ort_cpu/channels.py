"""Finding values whose channels can be rearranged together, unseen from outside.

Such a bundle starts and ends in the weights of dense convolutions. Between those, every node
treats each channel by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.constants import attribute, operand, scalar, setting
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims, infer_outputs, static_shape
from onnxfit.passes.rewrite import first, is_sound, kind, rename, set_setting
from onnxfit.passes.simplify.fuse.padding import zero_pads
from onnxfit.passes.simplify.qdq.groups import is_per_tensor

POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
_UNARY = POOLS | {"Relu", "LeakyRelu", "Clip", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"}


@dataclass
class Bundle:
    """Images, the dense convolutions that make and read them, and the nodes in between."""

    values: list[ir.Value] = field(default_factory=list)
    makers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    between: list[ir.Node] = field(default_factory=list)

    def of_kind(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.between if node.op_type in op_types]


def channel_count(value: ir.Value | None) -> int:
    """Return the size of an image's second axis, and 0 if that is unknown or it is no image."""
    shape = dims(value) or ()
    return (shape[1] or 0) if len(shape) == 4 else 0


def added_channels(model: ir.Model, pad: ir.Node) -> int:
    """Return how many channels of zeros a Pad appends, if that is all that it does."""
    pads = zero_pads(model, pad, 0) if is_sound(pad) and channel_count(first(pad)) else None
    return pads[1][1] if pads and list(pads) == [1] and not pads[1][0] else 0


def bundles(model: ir.Model) -> list[Bundle]:
    seen: set[ir.Value] = set()
    starts = (node.outputs[0] for node in all_nodes(model.graph) if _is_dense(node))
    found = (_grow(model, start, seen) for start in starts if start not in seen)
    return [bundle for bundle in found if bundle and bundle.readers]


def set_channels(model: ir.Model, bundle: Bundle, counts: Sequence[int]) -> None:
    """Give each value its new number of channels, once the weights have been rearranged."""
    for value, count in zip(bundle.values, counts, strict=True):
        assert value.shape is not None
        value.shape = ir.Shape([value.shape[0], count, *value.shape[2:]])
        rename(model, value, "rearranged")
    for node in bundle.of_kind("Conv"):
        set_setting(model, node, "group", channel_count(first(node)))
    for node in bundle.of_kind("Resize"):
        sizes, axes = setting(model, node, "sizes"), resized_axes(node)
        if sizes and 1 in axes:
            sizes[axes.index(1)] = channel_count(first(node))
            set_setting(model, node, "sizes", sizes)
    for node in bundle.readers:
        infer_outputs(model, node)


def resized_axes(resize: ir.Node) -> list[int]:
    """Return the axes that the scales or sizes of an image's Resize refer to."""
    return [axis % 4 for axis in attribute(resize, "axes", range(4))]


def _grow(model: ir.Model, start: ir.Value, seen: set[ir.Value]) -> Bundle | None:
    """Visit all that is tied to a value, even past a flaw, so that nothing is visited twice."""
    bundle, pending, is_closed = Bundle(), [start], True
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        bundle.values.append(value)
        is_closed &= bool(channel_count(value)) and not value.is_graph_output()
        maker = value.producer()
        if maker and _is_dense(maker):
            bundle.makers.append(maker)
        elif maker and (sources := list(_tied_inputs(model, maker))):
            bundle.between.append(maker)
            pending += (source for index in sources if (source := maker.inputs[index]))
        else:
            is_closed = False
        for reader, index in value.uses():
            if index == 0 and _is_dense(reader):
                bundle.readers.append(reader)
            elif index in _tied_inputs(model, reader):
                pending.append(reader.outputs[0])
            else:
                is_closed = False
    return bundle if is_closed else None


def _is_dense(node: ir.Node) -> bool:
    return kind(node) == "Conv" and is_sound(node) and attribute(node, "group", 1) == 1


def _tied_inputs(model: ir.Model, node: ir.Node) -> Iterator[int]:
    """Yield the inputs whose channels a node carries to its output, each by itself."""
    count = channel_count(node.outputs[0]) if len(node.outputs) == 1 and is_sound(node) else 0
    if not count:
        return
    if kind(node) in ("Add", "Sub", "Mul"):
        images = [index for index, value in enumerate(node.inputs) if scalar(value) is None]
        if all(channel_count(node.inputs[index]) == count for index in images):
            yield from images
    elif kind(node) == "Pad":
        if added_channels(model, node):
            yield 0
    elif channel_count(operand(node, 0)) == count and is_channelwise(model, node, count):
        yield 0


def is_channelwise(model: ir.Model, node: ir.Node, count: int) -> bool:
    match kind(node):
        case "Conv":
            return count > 1 and bool(attribute(node, "group", 1) == count)
        case "QuantizeLinear" | "DequantizeLinear":
            return is_per_tensor(node)
        case "PRelu":
            slope = node.inputs[1]
            return static_shape(slope) in ((count, 1, 1), (1, count, 1, 1)) and is_fixed(slope)
        case "Resize":
            return is_plain_resize(model, node) and _keeps_channel_scale(model, node)
    return kind(node) in _UNARY


def is_plain_resize(model: ir.Model, node: ir.Node) -> bool:
    """Say whether a Resize has constant scales or sizes, and maps an unscaled axis to itself."""
    if any(isinstance(setting(model, node, name), ir.Value) for name in ("scales", "sizes")):
        return False
    if attribute(node, "coordinate_transformation_mode", "").startswith("tf_"):
        return False
    return bool(attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch")


def _keeps_channel_scale(model: ir.Model, resize: ir.Node) -> bool:
    scales = dict(zip(resized_axes(resize), setting(model, resize, "scales") or (), strict=False))
    return bool(scales.get(1, 1) == 1)
