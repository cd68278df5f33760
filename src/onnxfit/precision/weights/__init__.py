"""Weights in 8 or 4 bits: which ones, rounded how, and read by what nodes."""
