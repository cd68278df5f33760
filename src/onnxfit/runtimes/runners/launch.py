"""Starting a Python so that it imports nothing from the current folder.

That is often the model's folder, with files from whoever made the model. As a script, this starts
the runner that its argument names. Until the path is clean it imports only what Python already has.
"""

import os
import sys


def forget_current_folder() -> None:
    """An empty entry of PYTHONPATH, such as ``$UNSET:/more`` leaves, means the current folder."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if len(entries) > 1 and "" in entries:
        here = os.path.abspath("")  # noqa: PTH100
        if here not in (os.path.abspath(entry) for entry in entries if entry):  # noqa: PTH100
            sys.path[:] = [entry for entry in sys.path if entry not in ("", here)]


if __name__ == "__main__":
    forget_current_folder()  # A wrapper script may have added such an entry again.
    # This folder goes last, so that no file here hides an installed package.
    runners = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [*(entry for entry in sys.path if entry != runners), runners]
    folder, module = os.path.split(sys.argv[1])
    sys.path += filter(None, [folder])
    import runpy

    runpy.run_module(module, run_name="__main__")
