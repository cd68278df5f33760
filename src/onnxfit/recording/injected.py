"""Starts recording. The command puts this on the program's path as ``sitecustomize``."""

import importlib
import json
import sys
from pathlib import Path

PACKAGE, SETTINGS = "_onnxfit_recording", "recording.json"


def _start() -> None:
    here = Path(__file__).parent
    root, run = json.loads((here / SETTINGS).read_bytes())
    recorder = importlib.import_module(f"{PACKAGE}.recorder").Recorder(Path(root), run)
    importlib.import_module(f"{PACKAGE}.hooks").Hooks(recorder).install()
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The environment's own, which this one hid.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
