"""Fit a model to a runtime and a precision, and show that it gives the same answers."""
