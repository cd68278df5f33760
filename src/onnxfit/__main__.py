"""Where the command starts, also as ``python -m onnxfit``."""

import sys

from onnxfit.errors import INTERRUPTED


def start() -> int:
    try:
        from onnxfit.cli import program  # Late, so that Ctrl-C meanwhile prints no traceback.

        return program()
    except KeyboardInterrupt:
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(start())
