"""The rewrites, in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxfit.graph.edit import remove_unused
from onnxfit.graph.shapes import infer_outputs, inferred_ports
from onnxfit.legalize.tuning.argmax import compare_planes
from onnxfit.legalize.tuning.arithmetic import add_negated, repeat_along_row
from onnxfit.legalize.tuning.blocks import fill_blocks
from onnxfit.legalize.tuning.gelu import respell_gelu
from onnxfit.legalize.tuning.integer_convs import make_weights_signed
from onnxfit.legalize.tuning.pictures import read_interleaved
from onnxfit.legalize.tuning.pooling import pool_globally
from onnxfit.legalize.tuning.prelu import expand_prelu
from onnxfit.legalize.tuning.resize import RESIZE_RULES
from onnxfit.legalize.tuning.saturation import guard_saturation
from onnxfit.legalize.tuning.shortcuts import block_shortcut
from onnxfit.legalize.tuning.spread import spread_channels
from onnxfit.legalize.tuning.stored_weights import dequantize_once
from onnxfit.legalize.tuning.thin_convs import fold_pixels
from onnxfit.legalize.tuning.unsigned import make_unsigned
from onnxfit.simplify.rewrite import Rule, apply_rules
from onnxfit.simplify.sweep import sweep

_Step = Callable[[ir.Model], bool]


def _rules(**rules: Rule) -> _Step:
    return partial(apply_rules, rules=rules, backwards=True)


_STEPS: list[tuple[_Step, str]] = [
    (make_unsigned, "uint8 activations"),
    (make_weights_signed, "int8 weights"),
    (_rules(Sub=add_negated), "quantised Sub as Add"),
    (_rules(Add=repeat_along_row, Mul=repeat_along_row), "quantised constants as whole rows"),
    (_rules(ReduceMean=pool_globally), "means as pools"),
    (_rules(DequantizeLinear=dequantize_once), "weights dequantised on loading"),
    # These two need the convolutions' neighbours as the source has them.
    (spread_channels, "channels rearranged for the int8 kernels"),
    (fill_blocks, "channels padded to whole blocks"),
    (_rules(Add=block_shortcut), "padded shortcuts in the blocked layout"),
    (_rules(Conv=fold_pixels), "several pixels at once in thin convolutions"),
    (_rules(Conv=read_interleaved), "pictures read with their channels last"),
    (_rules(PRelu=expand_prelu), "PRelu through Relu"),
    (_rules(Mul=respell_gelu), "Gelu in the spelling that is fused"),
    (_rules(**RESIZE_RULES), "enlarging by matrix products"),
    (_rules(ArgMax=compare_planes), "ArgMax over whole planes"),
]


def run_passes(model: ir.Model) -> list[str]:
    """Apply every rewrite, and name those that found work."""
    with inferred_ports(model.graph):
        for producer in filter(None, (port.producer() for port in model.graph.outputs)):
            infer_outputs(model, producer)
        done = [change for step, change in _STEPS if step(model)]
        if done:
            remove_unused(model)
            # This folds arithmetic on weights only where the file does not grow. The runtime folds
            # the rest when it loads the model.
            sweep(model)
        # Last, since a sweep would answer for this processor what is for the user's to answer.
        if guard_saturation(model):
            done.append("uint8 weights on processors where int8 ones would saturate")
        if done:
            remove_unused(model)
    return [f"Tuned for the CPU: {'; '.join(done)}."] if done else []
