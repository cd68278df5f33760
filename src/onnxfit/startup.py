"""How a job and its children start: without sympy, garbage searches or the current folder."""

import gc
import importlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_ALLOCATIONS_PER_COLLECTION = 200_000
_SWITCH_SECONDS = 5e-4
_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 256 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}
_ONE_ARENA = (-8, 1)
KEEPING_FREED_MEMORY = {name: str(value) for name, (_, value) in _MALLOC.items()}
"""For a child. It keeps its arenas, since its threads run at once and would queue for one."""

owns_process = False
"""Set by the command, where no one else's code runs."""


def child_environment() -> dict[str, str]:
    """Return the environment without empty entries in PYTHONPATH, which mean the current folder."""
    environment = dict(os.environ)
    if "PYTHONPATH" in environment:
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    return environment


def find_program(name: str | os.PathLike[str]) -> str:
    """Find a program as a shell does. Windows itself looks beside our own python.exe first."""
    return shutil.which(name := os.fspath(name)) or name


def keep_freed_memory() -> None:
    """Have glibc use large arrays' memory again. Fresh pages cost more than most work on them."""
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none.
            for number, value in (*_MALLOC.values(), _ONE_ARENA):
                mallopt(number, value)


def import_onnx_ir() -> None:
    """Import onnx_ir, but sympy only if it comes to use it. Only the command does so.

    It needs sympy for arithmetic on dimensions, which onnxfit never asks of it, and that import
    is half of the command's start-up.
    """

    def real(name: str) -> Any:
        return getattr(importlib.import_module("sympy"), name)

    def postponed(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments: real(name)(*arguments)  # Its import only lists some functions.

    if not owns_process or "onnx_ir" in sys.modules or "sympy" in sys.modules:
        return
    importlib.import_module("onnx")  # First, so that nothing else meets the stand-in.
    sys.modules["sympy"] = stand_in = ModuleType("sympy")
    vars(stand_in)["__getattr__"] = postponed
    try:
        importlib.import_module("onnx_ir")
    finally:
        del sys.modules["sympy"]
        vars(stand_in)["__getattr__"] = real


@contextmanager
def switching_often() -> Iterator[None]:
    """A thread that talks to a runtime needs the interpreter briefly, but often."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A graph is many small objects that all stay alive, so searching them for garbage is waste."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)
