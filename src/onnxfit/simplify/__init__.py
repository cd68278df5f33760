"""Exact rewrites that make a graph smaller and faster, whichever format it came from."""

from onnxfit.simplify.passes import simplify

__all__ = ["simplify"]
