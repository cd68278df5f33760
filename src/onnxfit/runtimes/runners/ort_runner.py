"""ONNX Runtime: several sessions, each under a key."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

SESSIONS: dict[int, Any] = {}
CARRIED: dict[int, dict[str, Any]] = {}
"""The state that a model's last run left, under the key of its first stage."""
BFLOAT16 = 16
PIECE = 1 << 17  # Numbers that stay in the processor's cache while they are narrowed.
CPU = "CPUExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def version() -> str:
    return str(ort.__version__)


def load(key: int, model: bytes, root: str, optimise: bool, most_threads: int) -> dict[str, str]:
    options = quiet_options()
    if most_threads < (os.cpu_count() or 1):
        options.intra_op_num_threads = most_threads
    options.add_session_config_entry(DATA_FOLDER, root)
    if not optimise:
        # Weights stay mapped, and the file's order casts each one only as it is needed.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    SESSIONS[key] = ort.InferenceSession(model, options, providers=[CPU])
    return {output.name: output.type for output in SESSIONS[key].get_outputs()}


def try_fusions(model: bytes, root: str) -> None:
    options = quiet_options()
    options.add_session_config_entry(DATA_FOLDER, root)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(model, options, [CPU], disabled_optimizers=["ConstantFolding"])


def narrow(cast: bytes, path: str, jobs: list[tuple[str, int, int, float, int]]) -> Any:
    """Return the arguments of an OSError, if there was one."""
    options, buffer = quiet_options(), np.empty(PIECE, np.float32)
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(cast, options, [CPU])
    try:
        for source, offset, count, factor, place in jobs:
            with Path(source).open("rb") as wide, Path(path).open("r+b") as result:
                wide.seek(offset)
                result.seek(place)
                for start in range(0, count, PIECE):
                    if wide.readinto((piece := buffer[: count - start]).data) != piece.nbytes:
                        raise OSError(f"{source} shrank while it was being read")
                    if factor != 1:
                        piece *= np.float32(factor)
                    result.write(session.run(None, {"x": piece})[0].data)
    except OSError as error:
        return error.args
    return None


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    session = SESSIONS[key]
    names = [output.name for output in session.get_outputs()]
    declared = (*session.get_inputs(), *session.get_outputs())
    narrow = {value.name for value in declared if value.type == "tensor(bfloat16)"}
    if not narrow:
        return dict(zip(names, session.run(None, feed)))
    fed = {name: _to_value(array, name in narrow) for name, array in feed.items()}
    return dict(zip(names, map(_to_array, session.run_with_ort_values(None, fed))))


def run_stages(
    stages: list[tuple[int, list[str], list[str]]],
    feed: dict[str, Any],
    outputs: list[str],
    summarised: list[str],
    carried: dict[str, str],
) -> tuple[dict[str, Any], Any]:
    """Each stage is a key, its inputs, and those of them that nothing later needs."""
    state = CARRIED.pop(stages[0][0], {})
    values = {**state, **feed} if carried else feed
    state = {name: values[name] for name in carried.values() if name in values}
    rows, summary = {name: row for row, name in enumerate(summarised)}, [None] * len(summarised)
    kept = {*outputs, *(name for _, inputs, _ in stages for name in inputs)}
    for key, inputs, spent in stages:
        for name, value in run(key, {k: values[k] for k in inputs if k in values}).items():
            if name in rows:
                summary[rows[name]] = _summarise(value)
            if name in kept:
                values[name] = value
        for name in spent:
            values.pop(name, None)
    if carried:
        # A merged decoder gives an empty tensor for the part of its cache that has not changed.
        state.update((into, values[out]) for out, into in carried.items() if np.size(values[out]))
        CARRIED[stages[0][0]] = state
    return {k: values[k] for k in outputs if k not in carried}, np.array(summary, np.float64)


def _summarise(value: Any) -> Any:
    """Return the least, the greatest, the sum of the squares, and the count."""
    if not (flat := value.ravel()).size:
        return np.inf, -np.inf, 0, 0
    with np.errstate(all="ignore"):
        return np.fmin.reduce(flat), np.fmax.reduce(flat), flat.dot(flat), flat.size


def unload(key: int) -> None:
    SESSIONS.pop(key, None)


def unload_stages(keys: list[int]) -> None:
    CARRIED.pop(keys[0], None)
    for key in keys:
        unload(key)


def share_memory() -> None:
    """Fresh memory is slow, so every session uses again what another has freed."""
    kind, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", kind, 0, default), None)


def quiet_options() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _to_value(array: Any, wants_bfloat16: bool) -> Any:
    if wants_bfloat16 and array.dtype == np.float32:  # As an earlier stage gave it.
        array = (array.ravel().view(np.uint32) >> 16).astype(np.uint16).reshape(array.shape)
    if wants_bfloat16 and array.dtype.name in ("bfloat16", "uint16"):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Any:
    if value.element_type() != BFLOAT16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return wire.widen_bfloat16(np.frombuffer(raw, np.uint16).reshape(value.shape()))


if __name__ == "__main__":
    share_memory()
    wire.serve(version, load, try_fusions, narrow, run_stages, unload_stages, threads=4)
