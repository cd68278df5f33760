"""The messages between onnxfit and a runner, and a runner's main loop.

A message is plain Python values and arrays. Arrays travel as raw bytes beside the pickle, because
the two ends may have different versions of numpy.
"""

from __future__ import annotations

import io
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any

import numpy as np

_OPENING = b"\0onnxfit message\0\n"
"""A line before each message. A wrapper script, or an import, may print to the same stream."""
_STACK_BYTES = 16 << 20
"""A runtime recurses through a graph, and some systems give a thread far less than the first."""


class MissingRuntime(Exception):
    """Raised by a runner whose runtime or device is absent."""


def widen_bfloat16(bits: Any) -> Any:
    """Turn bfloat16 values, held as uint16, into float32, which every numpy has."""
    return (bits.ravel().astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)


class _Packer(pickle.Pickler):
    def __init__(self, head: IO[bytes]) -> None:
        super().__init__(head, protocol=4)
        self.arrays: list[Any] = []

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, (np.ndarray, np.generic)):
            return None
        if item.dtype.kind in "OSU":
            return item.shape, "O", np.ravel(item).tolist()
        self.arrays.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
        return item.shape, item.dtype.name, None


class _Unpacker(pickle.Unpickler):
    def __init__(self, head: bytes, stream: Any) -> None:
        super().__init__(io.BytesIO(head))
        self._stream = stream

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"a message holds plain values only, not {name}")

    def persistent_load(self, description: Any) -> Any:
        shape, dtype, strings = description
        if strings is not None:
            return np.array(strings, object).reshape(shape)
        if dtype not in np.sctypeDict:
            import ml_dtypes

            dtype = getattr(ml_dtypes, dtype)
        array = np.empty(shape, dtype)
        _fill(self._stream, array.reshape(-1).view(np.uint8).data)
        return array


def send(stream: IO[bytes], message: Any) -> None:
    """Write one message."""
    head = io.BytesIO()
    packer = _Packer(head)
    packer.dump(message)
    stream.write(b"\n" + _OPENING + head.tell().to_bytes(8, "little") + head.getvalue())
    for array in packer.arrays:
        stream.write(array.data)
    stream.flush()


def receive(stream: Any) -> Any:
    """Read one message, past any other text, or raise EOFError."""
    while (line := stream.readline(1 << 16)) != _OPENING:
        if not line:
            raise EOFError
    size = int.from_bytes(_fill(stream, bytearray(8)), "little")
    return _Unpacker(_fill(stream, bytearray(size)), stream).load()


def _fill(stream: Any, buffer: Any) -> Any:
    if stream.readinto(buffer) != len(buffer):
        raise EOFError
    return buffer


def serve(*functions: Callable[..., Any], threads: int = 1) -> None:
    """Answer calls to these functions, so many at a time, until the parent goes away."""
    table = {function.__name__: function for function in functions}
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sending = threading.Lock()
    # Windows blocks whatever touches a stream that a thread waits on, as a DLL may while it loads.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        try:
            while True:
                calls.put(receive(requests))
        finally:
            os._exit(0)  # Even in mid-call: a killed parent must leave no child.

    def reply(number: int, name: str, arguments: Any) -> None:
        answer = _answer(table, name, arguments)
        with sending:
            send(replies, (number, *answer))

    def work() -> None:
        try:
            while True:
                reply(*calls.get())
        except BaseException:  # noqa: BLE001 - the parent would wait for this thread's reply.
            traceback.print_exc()
        os._exit(1)

    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Runtimes print, and that must not reach the replies.
        if threads > 1:
            threading.stack_size(_STACK_BYTES)
        for task in (listen, *[work] * (threads - 1)):
            threading.Thread(target=task, daemon=True).start()
        work()


def _answer(table: dict[str, Callable[..., Any]], name: str, arguments: Any) -> tuple[str, Any]:
    try:
        return "done", table[name](**arguments)
    except (ModuleNotFoundError, MissingRuntime) as error:
        return "missing", str(error)
    except MemoryError:
        return "memory", None
    except Exception as error:  # noqa: BLE001 - each runtime has its own types; the parent raises.
        return "failed", str(error) or type(error).__name__
