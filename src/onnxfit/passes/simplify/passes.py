"""The passes, in order. Each keeps a model's results, up to the rounding of floats."""

from onnxfit.graph.edit import remove_unused
from onnxfit.passes.fusable import bound_masks, pin_fusable, raise_opset_for_attention
from onnxfit.passes.manager import Form, Pass, PassList, edit, rules
from onnxfit.passes.simplify.fuse.activations import ACTIVATIONS
from onnxfit.passes.simplify.fuse.affine import affine_rules
from onnxfit.passes.simplify.fuse.norms import fuse_norms
from onnxfit.passes.simplify.fuse.padding import absorb_pad
from onnxfit.passes.simplify.fuse.products import unflatten_product
from onnxfit.passes.simplify.layout.choose import choose_layouts
from onnxfit.passes.simplify.layout.flatten import reorder_dense_weights
from onnxfit.passes.simplify.qdq.groups import dequantize_last, quantize_first
from onnxfit.passes.simplify.qdq.one_sided import move_out_of_one_sided_groups
from onnxfit.passes.simplify.reshapes import transpose_as_reshape
from onnxfit.passes.simplify.resize_axes import protect_resizes
from onnxfit.passes.simplify.tied import tie_embeddings

FOLDED = Form.FOLDED
FOLD_AFFINE = "fold-affine"
REMOVE_UNUSED = Pass("remove-unused", edit(remove_unused))


def _simplify(*, fuse: bool) -> PassList:
    fusions = [
        Pass("pin-fusable", pin_fusable),
        Pass("opset-for-attention", raise_opset_for_attention, needs=FOLDED),
        Pass("fuse-norms", edit(fuse_norms), needs=FOLDED),
        Pass(
            "fuse-operators", rules({**ACTIVATIONS, "Reshape": unflatten_product}, backwards=True)
        ),
    ]
    steps = [
        # Dead readers would make values look shared.
        REMOVE_UNUSED,
        # While they still work on the last axes, and before a layout could cut through them.
        *(fusions if fuse else ()),
        # A round settles all regions; another is needed only past a change of rank.
        Pass("choose-layouts", edit(choose_layouts), needs=FOLDED, rounds=6),
        # The Transposes that are left go where they cost least. Any sooner, that would hide them
        # from the choice of layouts.
        Pass(
            "reorder-dense-weights",
            rules(dict.fromkeys(("Gemm", "MatMul"), reorder_dense_weights)),
            needs=FOLDED,
        ),
        Pass(
            "transpose-integers",
            rules({"QuantizeLinear": quantize_first, "Transpose": dequantize_last}),
        ),
        Pass("transpose-as-reshape", rules({"Transpose": transpose_as_reshape})),
        # Only now is nothing in between a Conv and its neighbours.
        Pass("absorb-pads", rules({"Conv": absorb_pad}), needs=FOLDED),
        Pass(FOLD_AFFINE, rules(affine_rules(make_gemm=fuse)), needs=FOLDED, leaves=FOLDED),
        *([Pass("bound-masks", bound_masks, needs=FOLDED, leaves=FOLDED)] if fuse else ()),
        Pass("one-sided-groups", edit(move_out_of_one_sided_groups), needs=FOLDED),
        *([Pass("tie-embeddings", edit(tie_embeddings), leaves=FOLDED)] if fuse else ()),
        # Last, since folding would undo it.
        Pass("protect-resizes", edit(protect_resizes), is_optional=False),
        REMOVE_UNUSED,
    ]
    return PassList(steps)


SIMPLIFY = _simplify(fuse=True)
SIMPLIFY_LOWERED = _simplify(fuse=False)
"""It makes no compound operator, so what was lowered stays lowered."""
