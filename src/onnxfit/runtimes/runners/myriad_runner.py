"""The MYRIAD plugin of OpenVINO 2021.4, the last whose wheels compile for it with no device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

_RELEASE = "2021.4"
# The platform lets the plugin compile with no device. The negative timeout ends its search for one
# at once, where any other value spins for 5 s.
_WITHOUT_DEVICE = {"VPU_MYRIAD_PLATFORM": "VPU_MYRIAD_2480", "MYRIAD_DEVICE_CONNECT_TIMEOUT": "-1"}
# Left alone, the compiler cuts a batch of images into single ones by reshaping the network. That
# fails on a constant shape, and is silently wrong for a model that mixes the batch's members.
_WHOLE_BATCH = {"MYRIAD_DETECT_NETWORK_BATCH": "NO"}
_WHOLE_BATCH_NOTE = "Load it with MYRIAD_DETECT_NETWORK_BATCH=NO, as it was compiled here."
_NUMPY_NAMES = {"FP": "float", "I": "int", "U": "uint", "BOOL": "bool"}


class _Output(NamedTuple):
    blob: str
    """The plugin's name for it, which differs from the model's after a node with two outputs."""
    dtype: str
    shape: tuple[int, ...] | None


_loaded: dict[int, tuple[Any, dict[str, _Output]]] = {}


@functools.cache
def _engine() -> Any:
    try:
        version = metadata.version("openvino")
    except metadata.PackageNotFoundError:
        version = None  # Intel's own installer leaves no record, so the import decides.
    if version is not None and not version.startswith(_RELEASE):
        raise wire.MissingRuntime(f"{sys.executable} has OpenVINO {version}, not {_RELEASE}")
    # The bindings link to libpython, which the loader does not find in a conda or pyenv install.
    with contextlib.suppress(OSError):
        name = f"libpython{sysconfig.get_python_version()}.so.1.0"
        ctypes.CDLL(str(Path(sys.base_prefix, "lib", name)))
    try:
        from openvino import inference_engine
    except ImportError as error:
        raise wire.MissingRuntime(str(error)) from None
    return inference_engine


@functools.cache
def _core() -> Any:
    return _engine().IECore()


@functools.cache
def _has_device(plugin: str) -> bool:
    try:
        return bool(_core().get_metric(plugin, "AVAILABLE_DEVICES"))
    except RuntimeError as error:  # The plugin itself does not load, as without libusb.
        raise wire.MissingRuntime(str(error)) from None


def start() -> dict[str, Any]:
    notes = (
        [] if _has_device("MYRIAD") else ["No MYRIAD device is plugged in, so nothing ran on one."]
    )
    return {"versions": {"openvino": _engine().get_version().split("-")[0]}, "notes": notes}


def compile_model(key: int, path: str, plugin: str = "MYRIAD") -> dict[str, Any]:
    network = _core().read_network(path)
    inputs = [port.input_data.shape for port in network.input_info.values()]
    has_batch = any(len(shape) in (4, 5) and shape[0] > 1 for shape in inputs)
    config = _WHOLE_BATCH if has_batch else {}
    with tempfile.TemporaryDirectory() as folder:
        if _has_device(plugin):
            compiled = _core().load_network(network, plugin, config)
        else:
            compiled = None
            _compile_to_blob(network, config, Path(folder))
        outputs = _outputs(network, Path(folder))
    _loaded[key] = compiled, outputs
    shapes = {name: output.shape for name, output in outputs.items() if output.shape is not None}
    notes = [_WHOLE_BATCH_NOTE] if has_batch else []
    return {"runs": compiled is not None, "output_shapes": shapes, "notes": notes}


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    compiled, outputs = _loaded[key]
    # The plugin drops unused inputs, and casts the others to its own types.
    results = compiled.infer({name: feed[name] for name in compiled.input_info})
    arrays = {name: results[output.blob].astype(output.dtype) for name, output in outputs.items()}
    return {name: a.reshape(()) if outputs[name].shape == () else a for name, a in arrays.items()}


def unload(key: int) -> None:
    _loaded.pop(key, None)


def write_ir(onnx_path: str, xml_path: str) -> None:
    _serialize(_core().read_network(onnx_path), Path(xml_path))


def _serialize(network: Any, xml_path: Path) -> None:
    network.serialize(str(xml_path), str(xml_path.with_suffix(".bin")))


def _compile_to_blob(network: Any, config: dict[str, str], folder: Path) -> None:
    """Compile with no device. Success raises too, so only the blob in the cache tells it apart."""
    core = _engine().IECore()
    core.set_config(_WITHOUT_DEVICE, "MYRIAD")
    core.set_config({"CACHE_DIR": str(folder)}, "")
    reason = "the compiler left no blob"
    try:
        core.load_network(network, "MYRIAD", config)
    except RuntimeError as error:
        reason = str(error)
    if not any(blob.stat().st_size for blob in folder.glob("*.blob")):
        raise RuntimeError(reason)


def _outputs(network: Any, folder: Path) -> dict[str, _Output]:
    """Describe the outputs by their ONNX names, which only the network's IR form lists."""
    xml_path = folder / "network.xml"
    _serialize(network, xml_path)
    root = ElementTree.parse(xml_path)
    layers = {layer.attrib["id"]: layer for layer in root.iterfind("layers/layer")}
    outputs = {}
    for edge in root.iterfind("edges/edge"):
        if layers[edge.attrib["to-layer"]].attrib["type"] != "Result":
            continue
        layer = layers[edge.attrib["from-layer"]]
        ports = layer.findall("output/port")
        index = [port.attrib["id"] for port in ports].index(edge.attrib["from-port"])
        names = re.split(r"(?<!\\),", ports[index].get("names", layer.attrib["name"]))
        names = [name.replace("\\,", ",") for name in names]
        blob = _blob_name(network, names[0])
        shape = tuple(network.outputs[blob].shape)
        is_static = len(shape) == len(ports[index].findall("dim"))  # A dynamic one reads as ().
        output = _Output(
            blob, _dtype(ports[index].attrib["precision"]), shape if is_static else None
        )
        outputs.update(dict.fromkeys(names, output))
    return outputs


def _blob_name(network: Any, name: str) -> str:
    return name if name in network.outputs else str(network.get_ov_name_for_tensor(name))


def _dtype(precision: str) -> str:
    kind = precision.rstrip("0123456789")
    return np.dtype(_NUMPY_NAMES[kind] + precision[len(kind) :]).name


if __name__ == "__main__":
    wire.serve(start, compile_model, run, unload, write_ir)
