"""Edits of the float32 graph, as named lists."""
