"""TensorFlow in its child process, first to read the graph and then as the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxfit.errors import MissingRuntimeError
from onnxfit.importers.source import Workspace
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import Feed

_CUDNN = "cuDNN's recurrent layers need a GPU, so the reference computes them in plain operators."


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
            # Channels first and some dilations need these, which by default not every CPU gets.
            "TF_ENABLE_ONEDNN_OPTS": "1",
        }
        limits = workspace.options.limits
        super().__init__(
            Path(__file__).with_name("worker"), "TensorFlow", limits, environment=environment
        )

    def ask(self, method: str, stage: str, **arguments: Any) -> Any:
        """Call a method of the runner's ``Service``."""
        return self.call("ask", stage, method=method, arguments=arguments)


@dataclass(frozen=True)
class Facts:
    """What the worker found out about a graph."""

    state: Sequence[str]
    """The variables that the model changes."""
    assumed: Mapping[str, Sequence[int | None]]
    """The shapes that were given to inputs of unknown rank."""
    defaults: Feed
    narrow: Sequence[str]
    """The 16-bit types that the source computes in."""
    has_cudnn: bool

    def notes(self) -> list[str]:
        return [
            *[_CUDNN] * self.has_cudnn,
            *(
                f"The input {name} has no shape in the source, so it is declared {_words(sizes)};"
                " --shape sets another."
                for name, sizes in self.assumed.items()
                if name not in self.defaults
            ),
            *(
                f"The input {name} defaults to {value}, which turns dropout off."
                for name, value in self.defaults.items()
            ),
            *(
                f"What the source computes in {name} is imported as float32."
                for name in self.narrow
            ),
        ]


def _words(sizes: Sequence[int | None]) -> str:
    return ",".join("N" if size is None else str(size) for size in sizes) or "a scalar"
