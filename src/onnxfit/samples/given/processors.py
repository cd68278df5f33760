"""The tokenizer and the preprocessor that are saved beside a model."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxfit.errors import InputError, MissingRuntimeError, RunnerError
from onnxfit.options import Limits
from onnxfit.runtimes.child import Child

TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
PREPROCESSOR = ("preprocessor_config.json", "processor_config.json")

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


def find_beside(models: Sequence[Path], names: Sequence[str]) -> Path | None:
    """Look in a model's folder, and in the one above if that is called ``onnx``."""
    for folder in (model.absolute().parent for model in models):
        for place in (folder, folder.parent)[: 1 + (folder.name == "onnx")]:
            for name in names:
                if (place / name).is_file():
                    return place / name
    return None


def settings_beside(models: Sequence[Path], name: str) -> dict[str, Any]:
    """Return a JSON file's settings. They are only hints, so a damaged file has none."""
    try:
        path = find_beside(models, [name])
        settings = json.loads(path.read_bytes()) if path else {}
    except OSError, ValueError, RecursionError:
        return {}
    return settings if isinstance(settings, dict) else {}


class Processors:
    """The transformers library in a child process, which starts when it is first needed."""

    def __init__(self, limits: Limits, cleanup: ExitStack) -> None:
        self._limits, self._cleanup = limits, cleanup
        self._child: Child | None = None

    def call(self, function: str, settings: Path, **arguments: Any) -> Any:
        """Call a function of ``processor_runner`` on the folder of the file ``settings``."""
        if self._child is None:
            runner = Path(__file__).with_name("runner") / "processor_runner"
            child = Child(runner, "transformers", self._limits, environment=_OFFLINE)
            self._child = self._cleanup.enter_context(child)
        try:
            stage = f"applying {settings}"
            return self._child.call(function, stage, folder=str(settings.parent), **arguments)
        except MissingRuntimeError as error:
            raise InputError(
                f'{settings.name} needs the extra "transformers": pip install ".[transformers]" in'
                f" the folder of onnxfit ({error})"
            ) from None
        except RunnerError as error:
            raise InputError(str(error)) from None
