"""Exact rewrites that make a graph smaller and faster, whichever format it came from."""
