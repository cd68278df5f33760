"""TensorRT for RTX, which builds an engine with no GPU and no driver."""

from __future__ import annotations

import ctypes
import functools
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

_NO_GPU = "There is no NVIDIA GPU, so TensorRT built its engine for one of the RTX 40 series."

_paths: dict[int, str] = {}
_errors: list[str] = []


@functools.cache
def _trt() -> Any:
    import tensorrt_rtx_libs  # noqa: F401 - loads the libraries that the bindings link to.

    # isort: split
    import tensorrt_rtx_bindings

    return tensorrt_rtx_bindings


@functools.cache
def _logger() -> Any:
    trt = _trt()

    def log(_: Any, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.ERROR):
            _errors.append(message)

    return type("Logger", (trt.ILogger,), {"log": log})()


@functools.cache
def _driver() -> Any:
    """Return CUDA's driver with the first GPU made current, or None."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    context = ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        return None
    return None if driver.cuCtxSetCurrent(context) else driver


def start() -> dict[str, Any]:
    notes = ["Clear the builder's TF32 flag to reproduce the checked result."]
    notes += [] if _driver() else [_NO_GPU]
    return {"versions": {"tensorrt-rtx": _trt().__version__}, "notes": notes}


def compile_model(key: int, path: str, example: dict[str, Any], outputs: Any) -> dict[str, Any]:
    _, shapes = _build(path, _sizes(example))
    _paths[key] = path
    return {"runs": _driver() is not None, "output_shapes": shapes}


def unload(key: int) -> None:
    _paths.pop(key, None)
    _build.cache_clear()
    _context.cache_clear()


def _sizes(feed: dict[str, Any]) -> tuple[Any, ...]:
    """Return what an engine is built for: shapes, and the integers that could be shapes."""
    return tuple(
        (name, a.shape, tuple(a.ravel().tolist()) if a.dtype.kind in "ib" and a.size <= 64 else ())
        for name, a in feed.items()
    )


@functools.lru_cache(maxsize=1)
def _build(path: str, sizes: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    trt, given = _trt(), {name: rest for name, *rest in sizes}
    _errors.clear()
    builder = trt.Builder(_logger())
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse_from_file(path):
        raise RuntimeError(_first_error(parser))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)
    if _driver() is None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        shape, numbers = given[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[list(numbers)] * 3)
        else:
            profile.set_shape(tensor.name, *[shape] * 3)
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError(_errors[0] if _errors else "no engine was built")
    return engine, {
        tensor.name: tuple(None if size < 0 else size for size in tensor.shape)
        for tensor in map(network.get_output, range(network.num_outputs))
    }


def _first_error(parser: Any) -> str:
    """Later errors follow from the first, and the last one blames CUDA's driver."""
    words = parser.get_error(0).desc() if parser.num_errors else "".join(_errors[:1])
    return str(words).partition("[checkMacros")[0] or "it cannot read the file"


@functools.lru_cache(maxsize=1)
def _context(path: str, sizes: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    runtime = _trt().Runtime(_logger())
    if (engine := runtime.deserialize_cuda_engine(_build(path, sizes)[0])) is None:
        raise RuntimeError(_errors[-1])
    return runtime, engine, engine.create_execution_context()


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    trt, (_, engine, context) = _trt(), _context(_paths[key], _sizes(feed))
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    made = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    arrays, on_gpu = {}, {}
    with ExitStack() as memory:
        for name in sorted(names, key=made.__contains__):  # The inputs decide the outputs' shapes.
            if name in made:
                dtype = engine.get_tensor_dtype(name)
                shape = tuple(context.get_tensor_shape(name))
                array = np.zeros(shape, np.uint16 if dtype == trt.bfloat16 else trt.nptype(dtype))
            else:
                context.set_input_shape(name, (array := feed[name]).shape)
            arrays[name], address = array, array.ctypes.data
            if engine.get_tensor_location(name) == trt.TensorLocation.DEVICE:
                on_gpu[name] = _upload(array, memory)
                address = on_gpu[name].value
            context.set_tensor_address(name, address)
        if not context.execute_async_v3(0):
            raise RuntimeError(_errors[-1])
        _cuda("cuCtxSynchronize")
        for name in on_gpu.keys() & made:
            _cuda("cuMemcpyDtoH_v2", arrays[name].ctypes, on_gpu[name], _length(arrays[name]))
    results = {name: arrays[name] for name in made}
    return {k: wire.widen_bfloat16(a) if a.dtype == np.uint16 else a for k, a in results.items()}


def _upload(array: Any, memory: ExitStack) -> Any:
    address = ctypes.c_uint64()
    _cuda("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(array.nbytes, 1)))
    memory.callback(_cuda, "cuMemFree_v2", address)
    _cuda("cuMemcpyHtoD_v2", address, array.ctypes, _length(array))
    return address


def _length(array: Any) -> Any:
    return ctypes.c_size_t(array.nbytes)


def _cuda(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"CUDA's {function} returned {status}")


if __name__ == "__main__":
    wire.serve(start, compile_model, run, unload)
