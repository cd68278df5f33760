"""Fit a model to a runtime and a precision, and show that it gives the same answers."""

from onnxfit.api import check, convert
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
from onnxfit.report.result import Inputs, NodeRecord, OutputRecord, Problem, Result
from onnxfit.version import __version__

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
