"""Fit a model to a runtime and a precision, and show that it gives the same answers."""

import importlib
from typing import TYPE_CHECKING

from onnxfit.errors import (
    GraphError,
    InputError,
    InternalError,
    LimitError,
    MissingRuntimeError,
    OnnxfitError,
    OutputError,
    RunnerError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from onnxfit.version import __version__

if TYPE_CHECKING:
    from onnxfit.api import check, convert
    from onnxfit.report.result import Inputs, NodeRecord, OutputRecord, Problem, Result
else:

    def __getattr__(name: str) -> object:
        """Import the rest on first use, as the command has to catch Ctrl-C before that."""
        if name not in __all__:
            raise AttributeError(f"module 'onnxfit' has no attribute {name!r}")
        module = "api" if name in ("check", "convert") else "report.result"
        return getattr(importlib.import_module(f"onnxfit.{module}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "GraphError",
    "InputError",
    "Inputs",
    "InternalError",
    "LimitError",
    "MissingRuntimeError",
    "NodeRecord",
    "OnnxfitError",
    "OutputError",
    "OutputRecord",
    "Problem",
    "Result",
    "RunnerError",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "__version__",
    "check",
    "convert",
]
