"""A residual Add stays in the blocked layout only if both of its inputs are in it.

Add(Conv(y), Pad(x))  ->  Add(Conv(y), Conv(Pad(x), ones))

The added convolution is depthwise and copies its input. The Add and what follows are then fused.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.passes.ort_cpu.blocks import BLOCK
from onnxfit.passes.ort_cpu.channels import added_channels, channel_count
from onnxfit.passes.ort_cpu.operands import is_float_conv
from onnxfit.passes.rewrite import is_sound, made_by


def block_shortcut(model: ir.Model, node: ir.Node) -> ir.Value | None:
    for side in (0, 1):
        pad, conv = made_by(node.inputs[side], "Pad"), made_by(node.inputs[1 - side], "Conv")
        if not pad or not conv or not is_sound(conv) or not is_float_conv(conv):
            continue
        count = channel_count(pad.outputs[0])
        if added_channels(model, pad) and count % BLOCK == 0:
            ones = np.ones((count, 1, 1, 1), np.float32)
            copy = Builder(model, before=node).Conv(pad.outputs[0], ones, group=count)
            node.replace_input_with(side, copy)
            return node.outputs[0]
    return None
