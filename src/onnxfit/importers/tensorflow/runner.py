"""TensorFlow in its child process, first as the converter and then as the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from onnxfit.errors import MissingRuntimeError
from onnxfit.importers.source import Workspace
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import Feed
from onnxfit.verify.reference import Expected


def require_package(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise MissingRuntimeError(
            f"{purpose} needs the package {package.replace('_', '-')}, which comes with onnxfit's"
            ' extra "tensorflow": pip install ".[tensorflow]" in the folder of onnxfit'
        )


class TensorFlow(Child):
    def __init__(self, workspace: Workspace) -> None:
        environment = {
            "CUDA_VISIBLE_DEVICES": "-1",  # A GPU multiplies float32 with fewer bits.
            "KERAS_BACKEND": "tensorflow",
            "KERAS_HOME": str(
                workspace.scratch
            ),  # Keras reads its settings there, and writes them.
            "TF_USE_LEGACY_KERAS": "0",
        }
        limits = workspace.options.limits
        super().__init__("tensorflow_runner", "TensorFlow", limits, environment=environment)

    def ask(self, method: str, stage: str, **arguments: Any) -> Any:
        """Call a method of the runner's ``Service``."""
        return self.call("ask", stage, method=method, arguments=arguments)


@dataclass(frozen=True)
class TensorFlowReference:
    tensorflow: TensorFlow
    packages: Mapping[str, str]
    defaults: Feed
    random: Sequence[str]

    def run(self, steps: Sequence[Feed]) -> Expected:
        feeds = [{**self.defaults, **step} for step in steps]
        return Expected(self.tensorflow.ask("run", "running the source", steps=feeds))

    def versions(self) -> Mapping[str, str]:
        return self.packages
