"""Exact rewrites that make a graph leaner."""
