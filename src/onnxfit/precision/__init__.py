"""Decide a float type for each node, and apply that decision."""
