"""Mapped reading, streamed and atomic writing, and sample files."""
