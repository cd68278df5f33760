"""Give int8 weights to a convolution whose channels cannot be made twice, by reading rows twice.

A depthwise layer sums within one channel, and a first layer has no weights before it. So where a
row of such a kernel needs nine bits, it becomes two rows of halves, and the rows of the image that
it meets are repeated. The sums stay the same integers.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array
from onnxfit.passes.ort_cpu.integer.signed_weights import (
    DENSE_STEP,
    DEPTHWISE_STEP,
    IntegerConv,
    integer_conv,
    with_halves,
)
from onnxfit.passes.ort_cpu.operands import (
    PICTURE_CHANNELS,
    byte_dequantizer,
    fits_int8,
    has_qdq_opset,
    is_contiguous_conv,
    with_channels_last,
)
from onnxfit.passes.rewrite import first, set_input, set_setting
from onnxfit.passes.simplify.qdq.groups import is_per_tensor


def can_repeat_rows(conv: IntegerConv) -> bool:
    image, shape = byte_dequantizer(first(conv.node)), dims(first(conv.node)) or ()
    if image is None or not is_per_tensor(image) or len(shape) != 4 or not shape[2]:
        return False
    return conv.is_plain and is_contiguous_conv(conv.node)


def repeat_rows(model: ir.Model, node: ir.Node) -> ir.Value | None:
    conv = integer_conv(node) if has_qdq_opset(model) else None
    if conv is None or not can_repeat_rows(conv) or not _has_int8_kernel(conv):
        return None
    rows = conv.centred().swapaxes(0, 2)
    wide = [index for index, row in enumerate(rows) if not fits_int8(row)]
    halves = with_halves(rows, np.array(wide, int))
    if not wide or not fits_int8(halves):
        return None
    down, across = attribute(node, "strides", [1, 1])
    top, left, bottom, right = attribute(node, "pads", [0, 0, 0, 0])
    height = (dims(first(node)) or [])[2] or 0
    # A row of the padded image meets every kernel row that is a whole number of strides from it.
    twice = {index % down for index in wide}

    def repeated(indices: Iterable[int]) -> list[int]:
        """The first and the last are read twice only if those rows of the kernel need it."""
        each = [index for index in indices for _ in range(1 + (index % down in twice))]
        start = int(0 in twice and 0 not in wide)
        end = int((len(rows) - 1) % down in twice and len(rows) - 1 not in wide)
        return each[start : len(each) - end]

    reach = top + height + bottom
    read = np.array(repeated(range(reach - (reach - len(rows)) % down)), np.int32) - top
    inside = read[(read >= 0) & (read < height)]
    if not inside.size:
        return None
    kernel = _kernel(halves, wide, repeated(range(len(rows)))).swapaxes(0, 2)
    b = Builder(model, before=node)
    set_input(node, 0, with_channels_last(b, first(node), lambda x: b.Gather(x, inside, axis=1)))
    conv.store(model, b.const(np.ascontiguousarray(kernel, np.int8)), np.zeros_like(conv.zeros))
    node.attributes.pop("kernel_shape", None)
    set_setting(model, node, "strides", [down + len(twice), across])
    set_setting(model, node, "pads", [int(sum(read < 0)), left, int(sum(read >= height)), right])
    return node.outputs[0]


def _has_int8_kernel(conv: IntegerConv) -> bool:
    outputs, inputs, rows, _ = conv.stored.shape.numpy()
    groups = attribute(conv.node, "group", 1)
    if groups == 1:
        return inputs <= PICTURE_CHANNELS and rows > 1 and outputs % DENSE_STEP == 0
    # With a single vector of channels, finding the added taps costs all that the kernel saves.
    is_wide = groups > DEPTHWISE_STEP and groups % DEPTHWISE_STEP == 0
    return is_wide and (outputs, inputs) == (groups, 1)


def _kernel(halves: Array, wide: list[int], order: list[int]) -> Array:
    """The second copy of a row gets its other half, or zeros if it was not halved."""
    rows = np.concatenate([halves, np.zeros_like(halves[:1])])
    second = {index: len(halves) - len(wide) + place for place, index in enumerate(wide)}
    pairs = zip([None, *order], order, strict=False)
    return rows[[second.get(index, -1) if index == last else index for last, index in pairs]]
