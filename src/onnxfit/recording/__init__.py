"""Keeping what a program feeds its models.

This package is copied into programs that have no onnxfit. So it needs only Python 3.9, imports its
own modules relatively, and imports numpy only once the program has.
"""
