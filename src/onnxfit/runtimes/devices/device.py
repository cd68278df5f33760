"""A target's real runtime, behind the calls that every device runner answers."""

import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx.parser
import onnx_ir as ir

from onnxfit.errors import MissingRuntimeError, RunnerError
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.kinds import MULTIPLIERS
from onnxfit.graph.names import name_of
from onnxfit.graph.normalize import normalize
from onnxfit.graph.scopes import fed_inputs
from onnxfit.graph.shapes import dims
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.devices.bisection import first_refused
from onnxfit.runtimes.session import ClosingSession, Feed
from onnxfit.targets.profile import Profile

# A provider's drivers and its float16 support show only once something runs on it.
_TRIAL = """
    <ir_version: 7, opset_import: ["": 13]>
    trial (float16[1] x) => (float16[1] y) { y = Add(x, x) }
"""
_SOURCE_LINE = re.compile(
    r"(Exception from |Check '.*?' failed at |\[ GENERAL_ERROR \]\s*)\S+\.[ch]pp:\d+:?"
    r"|OpenCV\([\d.]+\) \S+:\d+: error: \(.*?\)"
)


class Runner(NamedTuple):
    script: str
    title: str
    cure: str
    takes_provider: bool = False
    writes_ir: bool = False
    takes_example: bool = False
    """It compiles for the sizes of a given feed."""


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
    "tensorrt": Runner(
        "tensorrt_runner",
        "TensorRT for RTX",
        "install tensorrt-rtx-cu12-bindings and tensorrt-rtx-cu12-libs,"
        " or name such an install with --target-python",
        takes_example=True,
    ),
    "opencv": Runner(
        "opencv_runner",
        "OpenCV",
        "install opencv-python-headless, or name an install with --target-python",
        takes_example=True,
    ),
}


class Refusal(RunnerError):
    """A runtime would not compile a file, or not run it."""

    def __init__(self, words: str, path: Path, feed: Feed | None = None) -> None:
        super().__init__(words)
        self.path, self.feed = path, feed or {}


class Device:
    """A started runner. It loads any number of models, and outlives a crash on one of them."""

    def __init__(self, child: Child, profile: Profile) -> None:
        self.title, self._child, self._keys = child.title, child, itertools.count()
        self._settings, trial = dict[str, Any](), {}
        self._runner = RUNNERS[profile.runner]
        if self._runner.takes_provider:
            self._settings = {"provider": profile.provider, "plugin": profile.plugin}
            self._settings["settings"] = dict(profile.provider_options)
            self._settings["config"] = dict(profile.session_options)
            trial["trial"] = onnx.parser.parse_model(_TRIAL).SerializeToString()
        started = child.call("start", "starting", **self._settings, **trial)
        self._versions: dict[str, str] = started["versions"]
        self.notes: Sequence[str] = tuple(started["notes"])
        self.defaults_differ: bool = started.get("defaults_differ", False)
        """Whether it computes more coarsely unless it is told what the notes say."""
        version = next(iter(self._versions.values()))
        if not f"{version}.".startswith(f"{profile.release}.".lstrip(".")):
            raise MissingRuntimeError(
                f"{self.title} is at {version} there, and {profile.name} is for {profile.release}"
            )

    def versions(self) -> dict[str, str]:
        """Return the runtime's packages by name."""
        return dict(self._versions)

    def load(
        self, path: Path, example: Feed | None = None, *, with_defaults: bool = False
    ) -> Loaded:
        """Compile an ONNX file, or IR from ``write_ir``. It may raise ``Refusal``."""
        arguments = {"path": str(path), **self._settings}
        if with_defaults:
            arguments["hints"] = {}
        if self._runner.takes_example:
            arguments |= _interface(path, example or {})
        return Loaded(self._child, next(self._keys), arguments, self.notes)

    def write_ir(self, onnx_path: Path, xml_path: Path) -> None:
        """Write OpenVINO IR, with its weights in the ``.bin`` file of the same stem."""
        paths = {"onnx_path": str(onnx_path), "xml_path": str(xml_path)}
        with _refusing(onnx_path):
            self._child.call("write_ir", "writing IR", **paths)

    def refused_node(self, refusal: Refusal) -> tuple[ir.Model, ir.Node] | None:
        """Find the node that a refusal comes from, and the model that it is in."""
        path = refusal.path.with_suffix(".onnx") if refusal.path.suffix == ".xml" else refusal.path
        if not path.exists():
            return None
        normalize(model := read_onnx(path).model)

        def is_refused(part: ir.Model) -> bool:
            names = map(name_of, fed_inputs(part.graph))
            feed = {name: refusal.feed[name] for name in names if name in refusal.feed}
            with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
                try:
                    with self.load(write_onnx(part, Path(folder, "part.onnx"))[0], feed) as loaded:
                        if feed and loaded.runs:
                            loaded.run(feed)
                except Refusal:
                    return True
            return False

        node = first_refused(model, is_refused)
        return None if node is None else (model, node)


class Loaded(ClosingSession):
    """A model that the runtime accepted. Closing it frees it; a later run compiles it again."""

    def __init__(
        self, child: Child, key: int, arguments: Mapping[str, Any], notes: Sequence[str]
    ) -> None:
        self._child, self._key, self._arguments = child, key, arguments
        self._path = Path(arguments["path"])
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
        with _refusing(self._path, feed):
            outputs: Feed = self._child.call("run", "running the model", key=self._key, feed=plain)
        return outputs

    def close(self) -> None:
        if self._compiled_in == self._child.life:
            self._child.call("unload", "unloading the model", key=self._key)
        self._compiled_in = None

    def _compile(self) -> Any:
        stage = "compiling the model"
        with _refusing(self._path, self._arguments.get("example")):
            facts = self._child.call("compile_model", stage, key=self._key, **self._arguments)
        self._compiled_in = self._child.life
        return facts


def _interface(path: Path, example: Feed) -> dict[str, Any]:
    """Return a feed, with ones where the example has nothing, and the outputs' declarations."""
    graph, feed = read_onnx(path).model.graph, {}
    for value in fed_inputs(graph):
        ones = np.ones([1 if size is None else size for size in dims(value) or ()], _dtype(value))
        given = np.asarray(example.get(name_of(value), ones), _dtype(value))
        feed[name_of(value)] = _without_bfloat16(given)
    outputs = {name_of(value): (_dtype(value).name, dims(value)) for value in graph.outputs}
    return {"example": feed, "outputs": outputs}


def _dtype(value: ir.Value) -> np.dtype[Any]:
    return (value.dtype or ir.DataType.FLOAT).numpy()


@contextmanager
def _refusing(path: Path, feed: Feed | None = None) -> Iterator[None]:
    """Runtimes bury their reason among lines of their own source, so drop those."""
    try:
        yield
    except RunnerError as error:
        raise Refusal(" ".join(_SOURCE_LINE.sub("", str(error)).split()), path, feed) from None


def _without_bfloat16(value: Any) -> Any:
    """Send bfloat16 as its bits, since the Python of ``--target-python`` may lack ml_dtypes."""
    is_bfloat16 = getattr(value, "dtype", None) == ml_dtypes.bfloat16
    return value.view("uint16") if is_bfloat16 else value
