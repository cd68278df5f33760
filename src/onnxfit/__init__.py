"""Fit a model to a runtime and a precision, and show that it gives the same answers."""

from onnxfit.version import __version__

# The rest is imported on first use, even ``typing``: the command first has to take the current
# folder off the path, and to catch Ctrl-C.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from onnxfit.api import check, convert
    from onnxfit.commands.record import record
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
    from onnxfit.report.together import FolderResult
else:

    def __getattr__(name: str) -> object:
        import importlib

        if name not in __all__:
            raise AttributeError(f"module 'onnxfit' has no attribute {name!r}")
        homes = {"check": "api", "convert": "api", "record": "commands.record"}
        homes["FolderResult"] = "report.together"
        module = homes.get(name, "errors" if name.endswith("Error") else "report.result")
        return getattr(importlib.import_module(f"onnxfit.{module}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "FolderResult",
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
    "record",
]
