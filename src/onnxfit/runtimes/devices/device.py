"""A target's real runtime, behind the calls that every device runner answers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import onnx.parser

from onnxfit.errors import RunnerError
from onnxfit.graph.kinds import MULTIPLIERS
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import ClosingSession, Feed
from onnxfit.targets.profile import Profile

# A provider's drivers and its float16 support show only once something runs on it.
_TRIAL = """
    <ir_version: 7, opset_import: ["": 13]>
    trial (float16[1] x) => (float16[1] y) { y = Add(x, x) }
"""
_SOURCE_LINE = re.compile(
    r"(Exception from |Check '.*?' failed at |\[ GENERAL_ERROR \]\s*)\S+\.[ch]pp:\d+:?"
)


class Runner(NamedTuple):
    script: str
    title: str
    cure: str
    takes_provider: bool = False
    writes_ir: bool = False


RUNNERS = {
    "onnxruntime": Runner(
        "provider_runner",
        "ONNX Runtime's {}",
        "install {}, and its drivers, or name such an install with --target-python",
        takes_provider=True,
    ),
    "openvino": Runner(
        "openvino_runner",
        "OpenVINO",
        "install onnxfit's openvino extra, or name an install with --target-python",
        writes_ir=True,
    ),
    "myriad": Runner(
        "myriad_runner",
        "OpenVINO's MYRIAD plugin",
        "point --target-python at a Python 3.9 with openvino==2021.4.2, and install libusb-1.0",
        writes_ir=True,
    ),
}


class Device:
    """A started runner. It loads any number of models, and outlives a crash on one of them."""

    def __init__(self, child: Child, profile: Profile) -> None:
        self.title, self._child, self._keys = child.title, child, itertools.count()
        self._settings, trial = dict[str, Any](), {}
        if RUNNERS[profile.runner].takes_provider:
            self._settings = {"provider": profile.provider, "plugin": profile.plugin}
            self._settings["settings"] = dict(profile.provider_options)
            trial["trial"] = onnx.parser.parse_model(_TRIAL).SerializeToString()
        started = child.call("start", "starting", **self._settings, **trial)
        self._versions: dict[str, str] = started["versions"]
        self.notes: Sequence[str] = tuple(started["notes"])

    def versions(self) -> dict[str, str]:
        """Return the runtime's packages by name."""
        return dict(self._versions)

    def load(self, path: Path) -> Loaded:
        """Compile an ONNX file, or IR from ``write_ir``. A refusal raises ``RunnerError``."""
        arguments = {"path": str(path), **self._settings}
        return Loaded(self._child, next(self._keys), arguments, self.notes)

    def write_ir(self, onnx_path: Path, xml_path: Path) -> None:
        """Write OpenVINO IR, with its weights in the ``.bin`` file of the same stem."""
        paths = {"onnx_path": str(onnx_path), "xml_path": str(xml_path)}
        _call(self._child, "write_ir", "writing IR", **paths)


class Loaded(ClosingSession):
    """A model that the runtime accepted. Closing it frees it; a later run compiles it again."""

    def __init__(
        self, child: Child, key: int, arguments: Mapping[str, str], notes: Sequence[str]
    ) -> None:
        self._child, self._key, self._arguments = child, key, arguments
        self._compiled_in: int | None = None
        facts = self._compile()
        self.runs: bool = facts.get("runs", True)
        """False if it was only compiled, because the device itself is absent."""
        self.output_shapes: Mapping[str, tuple[int | None, ...]] = facts["output_shapes"]
        """As compiled. None is a dynamic size, and an output of unknown rank is left out."""
        placement: list[tuple[str, str, bool]] = facts.get("placement", [])
        self.fallback_nodes = [name for name, _, on_device in placement if not on_device]
        """What ONNX Runtime gave to the CPU instead of the provider, named after its fusions."""
        self.device_share = 1 - len(self.fallback_nodes) / len(placement) if placement else None
        """The share of the nodes that the provider took, if there is a CPU to fall back on."""
        work = [on_device for _, kind, on_device in placement if kind in MULTIPLIERS]
        work = work or [on_device for _, kind, on_device in placement if kind != "Cast"]
        self.does_the_work = any(work) or (not work and self.device_share != 0)
        """Whether the provider took any of the products or, if there are none, of the rest."""
        self.notes: Sequence[str] = [*notes, *facts.get("notes", [])]
        """Sentences for the report."""

    def run(self, feed: Feed) -> Feed:
        """Return every output by name. bfloat16 ones come as float32."""
        if not self.runs:
            raise RunnerError(
                f"{self._child.title} compiled the model, but has no device to run it"
            )
        if self._compiled_in != self._child.life:
            self._compile()
        plain = {name: _without_bfloat16(value) for name, value in feed.items()}
        outputs: Feed = _call(self._child, "run", "running the model", key=self._key, feed=plain)
        return outputs

    def close(self) -> None:
        if self._compiled_in == self._child.life:
            self._child.call("unload", "unloading the model", key=self._key)
        self._compiled_in = None

    def _compile(self) -> Any:
        stage = "compiling the model"
        facts = _call(self._child, "compile_model", stage, key=self._key, **self._arguments)
        self._compiled_in = self._child.life
        return facts


def _call(child: Child, function: str, stage: str, **arguments: Any) -> Any:
    """Call the runner. OpenVINO buries its reason among lines of its own source, so drop those."""
    try:
        return child.call(function, stage, **arguments)
    except RunnerError as error:
        raise RunnerError(" ".join(_SOURCE_LINE.sub("", str(error)).split())) from None


def _without_bfloat16(value: Any) -> Any:
    """Send bfloat16 as its bits, since the Python of ``--target-python`` may lack ml_dtypes."""
    is_bfloat16 = getattr(value, "dtype", None) == ml_dtypes.bfloat16
    return value.view("uint16") if is_bfloat16 else value
