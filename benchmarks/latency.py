"""How fast models run, on one thread, by CPU time."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter

Call = Callable[[], object]

_ROUNDS, _FREE_SIZE = 15, 1


def fastest(calls: Mapping[str, Call]) -> dict[str, float]:
    """Return each call's best time, taking them in turn so that they share the noise."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            start = time.thread_time()
            call()
            best[name] = min(best[name], time.thread_time() - start)
    return best


def on_onnx_runtime(path: Path, sample: Path | None = None) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = dict(np.load(sample)) if sample else {}
    for given in () if sample else session.get_inputs():
        kind = given.type.removeprefix("tensor(").removesuffix(")")
        shape = [size if isinstance(size, int) else _FREE_SIZE for size in given.shape]
        feed[given.name] = _noise(shape, "float32" if kind == "float" else kind)
    return _tried(partial(session.run, None, feed))


def on_litert(path: Path) -> Call:
    """LiteRT with its default delegate, XNNPACK."""
    lite = Interpreter(str(path), num_threads=1)
    lite.allocate_tensors()
    feed = {
        each["index"]: _noise(each["shape"], each["dtype"]) for each in lite.get_input_details()
    }

    def call() -> object:
        for index, array in feed.items():
            lite.set_tensor(index, array)
        lite.invoke()
        return [lite.get_tensor(each["index"]) for each in lite.get_output_details()]

    return _tried(call)


def _noise(shape: list[int], dtype: str) -> np.ndarray:
    values = np.random.default_rng(0).random(shape)
    return np.asarray(values if np.dtype(dtype).kind == "f" else values * 100).astype(dtype)


def _tried(call: Call) -> Call:
    call()
    return call
