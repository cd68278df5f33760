"""``python -m onnxfit``."""

import sys

from onnxfit.cli import program

sys.exit(program())
