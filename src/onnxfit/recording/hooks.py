"""Watching ONNX Runtime and LiteRT, whether they are imported already or later."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .recorder import Identity, Recorder

_ONNX_RUNTIME = "onnxruntime.capi.onnxruntime_inference_collection"
_LITERT = (
    "ai_edge_litert.interpreter",
    "tflite_runtime.interpreter",
    "tensorflow.lite.python.interpreter",
)


class Hooks:
    """Also an import finder, which leaves the finding to the others."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watchers = {_ONNX_RUNTIME: self._watch_onnx_runtime}
        self._watchers.update(dict.fromkeys(_LITERT, self._watch_litert))
        self._replaced: list[tuple[type, str, Any, Any]] = []
        self._is_on = False

    def install(self) -> None:
        self._is_on = True
        for name, watch in self._watchers.items():
            if name in sys.modules:
                self._recorder.safely(watch, sys.modules[name])
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        self._is_on = False
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for owner, name, original, watched in self._replaced:
            if getattr(owner, name) is watched:  # Unless something else has wrapped it since.
                setattr(owner, name, original)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._watchers:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self._is_on:  # One loader may serve an archive.
                    self._recorder.safely(self._watchers[name], module)

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec

    def _after(self, owner: type, name: str, note: Callable[..., object]) -> None:
        """Call ``note`` with a method's arguments each time that it has succeeded."""
        if (original := getattr(owner, name, None)) is None:  # An older release.
            return

        @functools.wraps(original)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            if self._is_on:
                self._recorder.safely(lambda: note(*arguments, **keywords))
            return result

        setattr(owner, name, watched)
        self._replaced.append((owner, name, original, watched))

    def _watch_onnx_runtime(self, module: Any) -> None:
        recorder = self._recorder
        bound: weakref.WeakKeyDictionary[Any, dict[str, Callable[[], Any]]]
        bound = weakref.WeakKeyDictionary()

        def identify(session: Any, *_: Any, **__: Any) -> Identity:
            model = session._model_path or session._model_bytes
            return recorder.identify(session, lambda: Identity.of(model))

        def run(session: Any, output_names: Any, input_feed: Any, *_: Any, **__: Any) -> None:
            recorder.add(identify(session), input_feed)

        def run_values(
            session: Any, output_names: Any, input_dict_ort_values: Any, *_: Any, **__: Any
        ) -> None:
            run(session, output_names, input_dict_ort_values)

        def run_bound(session: Any, iobinding: Any, *_: Any, **__: Any) -> None:
            if iobinding not in bound:
                raise LookupError("their inputs were bound before the recording began")
            run(session, None, {name: read() for name, read in bound[iobinding].items()})

        def bind_array(binding: Any, name: str, arr_on_cpu: Any) -> None:
            bound.setdefault(binding, {})[name] = lambda: arr_on_cpu

        def bind_value(binding: Any, name: str, ortvalue: Any) -> None:
            bind_array(binding, name, ortvalue)

        def bind_memory(binding: Any, name: str, *place: Any, **named: Any) -> None:
            bound.setdefault(binding, {})[name] = lambda: _array_at(*place, **named)

        self._after(module.InferenceSession, "__init__", identify)
        self._after(module.Session, "run", run)
        self._after(module.Session, "run_async", run)
        self._after(module.Session, "run_with_ort_values", run_values)
        self._after(module.Session, "run_with_iobinding", run_bound)
        self._after(module.IOBinding, "bind_cpu_input", bind_array)
        self._after(module.IOBinding, "bind_ortvalue_input", bind_value)
        self._after(module.IOBinding, "bind_input", bind_memory)
        self._after(module.IOBinding, "clear_binding_inputs", lambda self: bound.pop(self, None))

    def _watch_litert(self, module: Any) -> None:
        recorder = self._recorder
        inputs: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()

        def opened(
            interpreter: Any, model_path: Any = None, model_content: Any = None, *_: Any, **__: Any
        ) -> None:
            recorder.identify(interpreter, lambda: Identity.of(model_path or model_content))

        def identify(interpreter: Any) -> Identity:
            """An interpreter from before the recording does not remember its file."""

            def identity() -> Identity:
                if content := getattr(interpreter, "_model_content", None):
                    return Identity.of(content)
                return Identity.unknown([each["name"] for each in interpreter.get_tensor_details()])

            return recorder.identify(interpreter, identity)

        def invoked(interpreter: Any) -> None:
            if interpreter not in inputs:
                inputs[interpreter] = _input_tensors(interpreter)
            feed = {name: interpreter.get_tensor(at) for name, at in inputs[interpreter].items()}
            recorder.add(identify(interpreter), feed)

        def called(runner: Any, /, **feed: Any) -> None:
            recorder.add(identify(runner._interpreter), feed)

        self._after(module.Interpreter, "__init__", opened)
        self._after(module.Interpreter, "invoke", invoked)
        if hasattr(module, "SignatureRunner"):
            self._after(module.SignatureRunner, "__call__", called)


def _array_at(
    device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
) -> Any:
    if device_type != "cpu":
        raise ValueError(f"their inputs are in the memory of {device_type}; run on the CPU")
    numpy = sys.modules["numpy"]
    empty = numpy.empty(shape, element_type)
    content = (ctypes.c_char * empty.nbytes).from_address(buffer_ptr)
    return numpy.frombuffer(content, element_type).reshape(shape) if empty.size else empty


def _input_tensors(interpreter: Any) -> dict[str, int]:
    """Name the inputs of the main subgraph as its signature does, like an imported model."""
    details = interpreter.get_input_details()
    for key in interpreter.get_signature_list():
        named = interpreter.get_signature_runner(key).get_input_details()
        if {each["name"] for each in named.values()} == {each["name"] for each in details}:
            return {name: each["index"] for name, each in named.items()}
    if len({each["name"] for each in details} - {""}) < len(details):
        return {f"arr_{place}": each["index"] for place, each in enumerate(details)}
    return {each["name"]: each["index"] for each in details}
