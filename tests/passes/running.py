"""The pass lists, as a conversion runs them."""

from onnxfit.passes.manager import Context, run_passes
from onnxfit.passes.ort_cpu.passes import TUNE_FOR_CPU
from onnxfit.passes.simplify.passes import SIMPLIFY, SIMPLIFY_LOWERED
from onnxfit.targets import load_profile


def simplify(model, *, fuse=True, skipped=()):
    context = Context(load_profile("generic"), skipped=skipped)
    run_passes([SIMPLIFY if fuse else SIMPLIFY_LOWERED], model, context)


def tune(model):
    """Return the notes."""
    run_passes([TUNE_FOR_CPU], model, context := Context(load_profile("cpu")))
    return context.notes
