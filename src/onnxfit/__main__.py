"""Where the command starts, also as ``python -m onnxfit``.

Nothing more is imported until the current folder, which may hold anyone's files, is off the path.
"""

import sys

from onnxfit.runtimes.runners.launch import forget_current_folder


def start() -> int:
    forget_current_folder()
    from onnxfit.errors import INTERRUPTED

    try:
        from onnxfit.cli import program  # Late, so that Ctrl-C meanwhile prints no traceback.
        from onnxfit.startup import keep_freed_memory

        keep_freed_memory()
        return program()
    except KeyboardInterrupt:
        return INTERRUPTED


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # Where -m puts the current folder.
    sys.exit(start())
