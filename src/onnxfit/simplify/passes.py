"""The passes, in order. Each keeps a model's results, up to the rounding of floats."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph.edit import remove_unused
from onnxfit.graph.shapes import inferred_ports
from onnxfit.simplify.activations import ACTIVATIONS
from onnxfit.simplify.affine import affine_rules
from onnxfit.simplify.flatten import reorder_dense_weights
from onnxfit.simplify.half_groups import avoid_half_groups
from onnxfit.simplify.layout import choose_layouts
from onnxfit.simplify.norms import fuse_norms
from onnxfit.simplify.padding import absorb_pad
from onnxfit.simplify.products import unflatten_product
from onnxfit.simplify.quantized import dequantize_last, quantize_first
from onnxfit.simplify.reshapes import transpose_as_reshape
from onnxfit.simplify.resize_axes import protect_resizes
from onnxfit.simplify.rewrite import Rule, apply_rules
from onnxfit.simplify.sweep import sweep

_LAYOUT_ROUNDS = 6  # A round settles all regions; another is needed only past a change of rank.
_FUSIONS: dict[str, Rule] = {**ACTIVATIONS, "Reshape": unflatten_product}
_LAST_TRANSPOSES: list[dict[str, Rule]] = [
    dict.fromkeys(("Gemm", "MatMul"), reorder_dense_weights),
    {"QuantizeLinear": quantize_first, "Transpose": dequantize_last},
    {"Transpose": transpose_as_reshape},
]


def simplify(model: ir.Model, *, fuse: bool = True, fold_affine: bool = True) -> None:
    """Simplify a sorted model in place, and leave its types and shapes inferred.

    Without ``fuse`` no compound operator is introduced, so what was lowered stays lowered. Without
    ``fold_affine`` the weights stay the source's own.
    """
    with inferred_ports(model.graph):
        # Dead readers would make values look shared.
        remove_unused(model)
        # All that follows needs the shapes and constants that this finds.
        sweep(model)

        # While they still work on the last axes, and before a layout could cut through them.
        if fuse and fuse_norms(model) | apply_rules(model, _FUSIONS, backwards=True):
            sweep(model)

        for _ in range(_LAYOUT_ROUNDS):
            if not choose_layouts(model):
                break
            sweep(model)

        # The Transposes that are left go where they cost least. Any sooner, that would hide them
        # from the choice of layouts.
        changes = [apply_rules(model, rules) for rules in _LAST_TRANSPOSES]
        if any(changes):
            sweep(model)

        # Only now is nothing in between a Conv and its neighbours.
        if apply_rules(model, {"Conv": absorb_pad}):
            sweep(model)
        if fold_affine:
            apply_rules(model, affine_rules(make_gemm=fuse))
        avoid_half_groups(model)

        # Last, since a sweep would undo it.
        protect_resizes(model)
        remove_unused(model)
