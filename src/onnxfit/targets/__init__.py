"""Targets, each described by a profile."""

from onnxfit.targets.catalog import BUILT_IN, list_profiles, load_profile
from onnxfit.targets.document import render_profile
from onnxfit.targets.profile import Profile

__all__ = ["BUILT_IN", "Profile", "list_profiles", "load_profile", "render_profile"]
