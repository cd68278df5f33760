"""A mean over an image has blocked and integer kernels only as GlobalAveragePool."""

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, setting
from onnxfit.passes.ort_cpu.channels import channel_count
from onnxfit.passes.rewrite import first, take_name

_IMAGE_AXES = [2, 3]


def pool_globally(model: ir.Model, node: ir.Node) -> ir.Value | None:
    image, axes = first(node), setting(model, node, "axes")
    if image.dtype != ir.DataType.FLOAT or not channel_count(image) or not isinstance(axes, list):
        return None
    if sorted(axis % 4 for axis in axes) != _IMAGE_AXES:
        return None
    b = Builder(model, before=node)
    means = b.GlobalAveragePool(image)
    if not attribute(node, "keepdims", 1):
        means = b.Squeeze(means, axes=_IMAGE_AXES)
    return take_name(model, means, node.outputs[0])
