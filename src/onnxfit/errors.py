"""Everything that onnxfit raises. A message names the cause and, where there is one, the cure."""

from collections.abc import Mapping
from typing import Any

INTERRUPTED = 130
"""The exit status after Ctrl-C."""


class OnnxfitError(Exception):
    """A job that could not be done. Nothing was written."""

    exit_status = 1


class UsageError(OnnxfitError):
    """An option is malformed, or does not fit the model."""

    exit_status = 2


class InputError(OnnxfitError):
    """A model, sample or profile is missing, damaged or past a stated limit."""


class GraphError(InputError):
    """A file is ONNX, but its graph has no one meaning. ``check`` lists the faults as problems."""

    def __init__(self, faults: Mapping[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults
        """Each cause by the value that it concerns, or by "" for the whole model."""

    def __str__(self) -> str:
        first, *others = self.faults.values()
        more = f"; onnxfit check lists {len(others)} more" if others else ""
        return f"the model is not valid ONNX: {first}{more}"


class UnsupportedError(OnnxfitError):
    """The model is sound, but needs something that onnxfit or the target lacks."""


class OutputError(OnnxfitError):
    """The result could not be written."""


class RunnerError(OnnxfitError):
    """A foreign runtime refused a model, failed on it or crashed."""


class MissingRuntimeError(OnnxfitError):
    """A runtime, or the device that it drives, is not installed."""


class LimitError(OnnxfitError):
    """A foreign runtime ran out of time or memory."""


class InternalError(OnnxfitError):
    """A fault in onnxfit itself."""


class VerificationError(OnnxfitError):
    """The result is out of tolerance, or there is too little evidence that it is not."""

    exit_status = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
        """The ``Result`` with all that was measured, if it got that far."""
