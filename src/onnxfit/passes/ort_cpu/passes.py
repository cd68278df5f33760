"""The rewrites, in order."""

import onnx_ir as ir

from onnxfit.graph.shapes import infer_outputs
from onnxfit.passes.manager import Context, Form, Pass, PassList, edit, rules
from onnxfit.passes.ort_cpu.blocks import fill_blocks
from onnxfit.passes.ort_cpu.enlargements import convolve_first
from onnxfit.passes.ort_cpu.gelu import respell_gelu
from onnxfit.passes.ort_cpu.integer.argmax import compare_planes
from onnxfit.passes.ort_cpu.integer.arithmetic import add_negated, repeat_along_row
from onnxfit.passes.ort_cpu.integer.channel_order import reorder_channels
from onnxfit.passes.ort_cpu.integer.pictures import read_in_fours
from onnxfit.passes.ort_cpu.integer.repeated_rows import repeat_rows
from onnxfit.passes.ort_cpu.integer.saturation import AVOID_SATURATION, guard_saturation
from onnxfit.passes.ort_cpu.integer.signed_weights import make_weights_signed
from onnxfit.passes.ort_cpu.integer.stored_weights import dequantize_once
from onnxfit.passes.ort_cpu.integer.unsigned import make_unsigned
from onnxfit.passes.ort_cpu.pictures import read_interleaved
from onnxfit.passes.ort_cpu.pooling import pool_globally
from onnxfit.passes.ort_cpu.prelu import expand_prelu
from onnxfit.passes.ort_cpu.resize import RESIZE_RULES
from onnxfit.passes.ort_cpu.shortcuts import block_shortcut
from onnxfit.passes.ort_cpu.thin_convs import fold_pixels
from onnxfit.passes.rewrite import Rule
from onnxfit.passes.simplify.passes import REMOVE_UNUSED


def _rewrite(name: str, note: str, **by_operator: Rule) -> Pass:
    return Pass(name, rules(by_operator, backwards=True), note=note)


def _infer_output_shapes(model: ir.Model) -> None:
    for producer in filter(None, (value.producer() for value in model.graph.outputs)):
        infer_outputs(model, producer)


def _guard_saturation(model: ir.Model, context: Context) -> bool:
    """A release that does not fold an If gets uint8 weights on every processor instead."""
    return AVOID_SATURATION.name not in context.profile.passes and guard_saturation(model)


_STEPS = [
    Pass("infer-output-shapes", edit(_infer_output_shapes)),
    Pass("uint8-activations", edit(make_unsigned), note="uint8 activations"),
    Pass("int8-weights", edit(make_weights_signed), note="int8 weights"),
    _rewrite("sub-as-add", "quantised Sub as Add", Sub=add_negated),
    _rewrite(
        "constant-rows",
        "quantised constants as whole rows",
        Add=repeat_along_row,
        Mul=repeat_along_row,
    ),
    _rewrite("means-as-pools", "means as pools", ReduceMean=pool_globally),
    _rewrite("dequantize-once", "weights dequantised on loading", DequantizeLinear=dequantize_once),
    _rewrite("convolve-first", "1x1 convolutions before enlarging", Conv=convolve_first),
    # These two need the convolutions' neighbours as the source has them.
    Pass(
        "reorder-channels", edit(reorder_channels), note="channels rearranged for the int8 kernels"
    ),
    Pass("fill-blocks", edit(fill_blocks), note="channels padded to whole blocks"),
    _rewrite("block-shortcuts", "padded shortcuts in the blocked layout", Add=block_shortcut),
    _rewrite("repeat-rows", "rows read twice for the int8 kernels", Conv=repeat_rows),
    _rewrite("fold-pixels", "several pixels at once in thin convolutions", Conv=fold_pixels),
    _rewrite("read-interleaved", "pictures read with their channels last", Conv=read_interleaved),
    _rewrite("read-in-fours", "pictures read four bytes at a time", Conv=read_in_fours),
    _rewrite("expand-prelu", "PRelu through Relu", PRelu=expand_prelu),
    _rewrite("respell-gelu", "Gelu in the spelling that is fused", Mul=respell_gelu),
    _rewrite("resize-by-products", "enlarging by matrix products", **RESIZE_RULES),
    _rewrite("compare-planes", "ArgMax over whole planes", ArgMax=compare_planes),
    REMOVE_UNUSED,
    # Last, since folding would answer for this processor what is for the user's to answer.
    Pass(
        "guard-saturation",
        _guard_saturation,
        needs=Form.FOLDED,
        is_optional=False,
        note="uint8 weights on processors where int8 ones would saturate",
    ),
    REMOVE_UNUSED,
]

TUNE_FOR_CPU = PassList(_STEPS, starts_from=Form.FOLDED, heading="Tuned for the CPU")
