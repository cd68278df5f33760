"""OpenVINO's CPU plugin, from 2024 on."""

from __future__ import annotations

import functools
import re
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

_OLDEST_YEAR = 2024
# Left alone, the plugin narrows even the nodes that were kept wide, to a type that depends on the
# processor, and quantises activations that meet integer weights.
_HINTS = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
_RESULT_SUFFIX = re.compile(r"/sink_port_\d+$")

_loaded: dict[int, tuple[Any, list[str]]] = {}


@functools.cache
def _openvino() -> Any:
    # Importing this tool sends telemetry, and older versions ignore the variable that opts out.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    version = getattr(openvino, "__version__", "0")
    if int(version.split(".")[0]) < _OLDEST_YEAR:
        raise wire.MissingRuntime(f"{sys.executable} has an OpenVINO older than {_OLDEST_YEAR}")
    return openvino


@functools.cache
def _core() -> Any:
    return _openvino().Core()


def start() -> dict[str, Any]:
    hints = " and ".join(f"{key}={value}" for key, value in _HINTS.items())
    note = f"Compile with {hints} to reproduce the checked result."
    default = _core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    if default != "f32":
        note += f" Without them OpenVINO computes in {default} on this processor."
    versions = {"openvino": _openvino().__version__.split("-")[0]}
    return {"versions": versions, "notes": [note], "defaults_differ": default != "f32"}


def compile_model(key: int, path: str, hints: dict[str, str] = _HINTS) -> dict[str, Any]:
    model = _core().read_model(path)
    # A tensor may have several names, but each result is named after its ONNX output.
    names = [_RESULT_SUFFIX.sub("", result.get_friendly_name()) for result in model.get_results()]
    compiled = _core().compile_model(model, "CPU", hints)
    _loaded[key] = compiled, names
    shapes = {name: compiled.output(i).get_partial_shape() for i, name in enumerate(names)}
    return {
        "output_shapes": {
            name: tuple(size.get_length() if size.is_static else None for size in shape)
            for name, shape in shapes.items()
            if shape.rank.is_static
        },
    }


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    compiled, names = _loaded[key]
    request = compiled.create_infer_request()
    for index, port in enumerate(compiled.inputs):
        fed = sorted(port.get_names() & feed.keys())
        if not fed:
            raise ValueError(f"the input {port.get_any_name()} was not fed")
        request.set_input_tensor(index, _to_tensor(feed[fed[0]], port.get_element_type()))
    request.infer()
    return {name: _to_array(request.get_output_tensor(i)) for i, name in enumerate(names)}


def unload(key: int) -> None:
    _loaded.pop(key, None)


def write_ir(onnx_path: str, xml_path: str) -> None:
    _openvino().save_model(_core().read_model(onnx_path), xml_path, compress_to_fp16=False)


def _to_tensor(array: Any, wanted: Any) -> Any:
    """Wrap an array in a tensor of its own type, so that OpenVINO refuses a wrong one."""
    openvino = _openvino()
    if wanted == openvino.Type.bf16 and array.dtype == np.uint16:
        tensor = openvino.Tensor(openvino.Type.bf16, array.shape)
        tensor.data.view(np.uint16)[...] = array
        return tensor
    return openvino.Tensor(array.astype(str) if array.dtype == object else array)


def _to_array(tensor: Any) -> Any:
    types = _openvino().Type
    if tensor.element_type == types.string:
        return tensor.str_data.astype(object)
    if tensor.element_type == types.bf16:  # OpenVINO labels its bits as float16.
        return wire.widen_bfloat16(tensor.data.view(np.uint16))
    return tensor.data.copy()


if __name__ == "__main__":
    wire.serve(start, compile_model, run, unload, write_ir)
