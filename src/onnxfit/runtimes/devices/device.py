"""A target's real runtime, behind the calls that every device runner answers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from onnxfit.errors import RunnerError, UnsupportedError
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import Feed


@dataclass(frozen=True)
class Loaded:
    """A model that the runtime accepted. Closing it frees the runtime's memory."""

    _child: Child
    _key: int
    runs: bool = True
    """False if it was only compiled, because the device itself is absent."""
    output_shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """As compiled. None is a dynamic size, and an output of unknown rank is left out."""
    fallback_nodes: Sequence[str] = ()
    """What ONNX Runtime gave to the CPU instead of the provider, named as after its own fusions."""
    notes: Sequence[str] = ()
    """Sentences for the report."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, feed: Feed) -> Feed:
        if not self.runs:
            raise RunnerError(
                f"{self._child.title} compiled the model, but has no device to run it"
            )
        outputs: Feed = self._child.call("run", "running the model", key=self._key, feed=feed)
        return outputs

    def close(self) -> None:
        with contextlib.suppress(RunnerError):  # A runner that died has freed everything.
            self._child.call("close", "unloading the model", key=self._key)


class Device:
    """A started runner. It loads any number of models, and outlives a crash on one of them."""

    def __init__(self, child: Child, *, writes_ir: bool, settings: Mapping[str, Any]) -> None:
        self.title, self.writes_ir = child.title, writes_ir
        self._child, self._settings = child, settings
        self._next_key: Callable[[], int] = itertools.count().__next__
        started = child.call("start", "starting", **settings)
        self._versions: dict[str, str] = started["versions"]
        self.notes: Sequence[str] = tuple(started["notes"])

    def versions(self) -> dict[str, str]:
        """Return the runtime's packages by name."""
        return dict(self._versions)

    def load(self, path: Path) -> Loaded:
        """Compile an ONNX file, or IR from ``write_ir``. A refusal raises ``RunnerError``."""
        key = self._next_key()
        facts = self._child.call(
            "load", "compiling the model", key=key, path=str(path), **self._settings
        )
        return Loaded(self._child, key, notes=self.notes, **facts)

    def write_ir(self, onnx_path: Path, xml_path: Path) -> None:
        """Write OpenVINO IR, with its weights in the ``.bin`` file of the same stem."""
        if not self.writes_ir:
            raise UnsupportedError(
                f"{self.title} cannot write OpenVINO IR; use --target openvino or --target myriad"
            )
        self._child.call("write_ir", "writing IR", onnx_path=str(onnx_path), xml_path=str(xml_path))
