"""OpenCV's DNN module, 4 or 5."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

_loaded: dict[int, tuple[Any, dict[str, Any]]] = {}


def start() -> dict[str, Any]:
    import cv2

    return {"versions": {"opencv": cv2.__version__}, "notes": []}


def compile_model(
    key: int, path: str, example: dict[str, Any], outputs: dict[str, Any]
) -> dict[str, Any]:
    """It sets most layers up only in the first run."""
    import cv2

    _loaded[key] = cv2.dnn.readNetFromONNX(path), outputs
    run(key, example)
    return {"output_shapes": {}}


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    net, outputs = _loaded[key]
    for name, array in feed.items():
        net.setInput(array, name)
    results = net.forward(list(outputs))
    return {name: _as_declared(array, *outputs[name]) for name, array in zip(outputs, results)}


def unload(key: int) -> None:
    _loaded.pop(key, None)


def _as_declared(array: Any, dtype: str, shape: list[int | None] | None) -> Any:
    """OpenCV has types of its own, and version 4 gives every value at least two axes."""
    array = np.asarray(array).astype(dtype)
    if shape is not None and len(shape) < 2 <= array.ndim and array.size == max(array.shape):
        return array.reshape([-1] * len(shape))
    return array


if __name__ == "__main__":
    wire.serve(start, compile_model, run, unload)
