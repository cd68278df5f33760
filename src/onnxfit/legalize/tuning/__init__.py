"""Spelling a model in the way that ONNX Runtime's CPU provider runs fastest."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.targets import Profile
from onnxfit.targets.profile import CPU

__all__ = ["tune"]


def tune(model: ir.Model, profile: Profile) -> list[str]:
    """Rewrite a simplified model in place, and say what changed. Other targets are left alone."""
    if profile.provider != CPU:
        return []
    from onnxfit.legalize.tuning.passes import run_passes

    return run_passes(model)
