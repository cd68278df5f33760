"""Writing the chosen calls of each model. Nothing that goes wrong here reaches the program."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .layout import fingerprint, model_folder, write_call
from .selection import MOST_CALLS, Selection

MOST_CALL_BYTES = 1 << 30


class Identity(NamedTuple):
    name: str
    key: str
    fingerprint: str | None

    @classmethod
    def of(cls, model: Any) -> Identity:
        """``model`` is a path, or a file's contents."""
        if isinstance(model, (str, os.PathLike)):
            name, found = Path(model).name, fingerprint(Path(model))
        else:
            name, found = "model", fingerprint(bytes(model))
        return cls(name, found, found)

    @classmethod
    def unknown(cls, description: object) -> Identity:
        return cls("model", hashlib.sha256(repr(description).encode()).hexdigest(), None)


class _Calls:
    """One model's calls in one process. Each is written at once, in case that is killed."""

    def __init__(self, prefix: str) -> None:
        self.lock, self.selection = threading.Lock(), Selection()
        self.files: dict[int, Path] = {}
        self.prefix = prefix


class Recorder:
    """``run`` begins the name of each file, and is the same in all of a program's processes."""

    def __init__(self, root: Path, run: str) -> None:
        self._root, self._run = root, run
        self._identities: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()
        self._calls: dict[tuple[int, Identity], _Calls] = {}
        self._complaints: set[str] = set()

    def safely(self, action: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        try:
            action(*arguments, **keywords)
        except Exception as error:  # noqa: BLE001 - the program goes on as if we were not there.
            if (kind := type(error).__name__) not in self._complaints:
                self._complaints.add(kind)
                with suppress(Exception):
                    sys.stderr.write(f"onnxfit: some calls are not recorded: {error!a}\n")

    def identify(self, session: Any, identity: Callable[[], Identity]) -> Identity:
        if session not in self._identities:
            self._identities[session] = identity()
        return self._identities[session]

    def add(self, model: Identity, values: Mapping[str, Any]) -> None:
        feed = {name: _as_array(value) for name, value in values.items() if value is not None}
        if not feed:
            return
        if sum(array.nbytes for array in feed.values()) > MOST_CALL_BYTES:
            raise OverflowError(f"the inputs of {model.name} take more than 1 GiB")
        key = os.getpid(), model  # A forked process starts afresh.
        if key not in self._calls:
            self._calls.setdefault(key, _Calls(f"{self._run}-{os.urandom(3).hex()}"))
        calls = self._calls[key]
        with calls.lock:
            number = calls.selection.calls
            if calls.selection.offer(feed):
                path = model_folder(self._root, *model) / f"{calls.prefix}-{number + 1:06}.npz"
                write_call(path, feed)
                calls.files[number] = path
                for dropped in calls.files.keys() - calls.selection.kept:
                    calls.files.pop(dropped).unlink(missing_ok=True)


def _as_array(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.asarray(value.numpy() if hasattr(value, "is_tensor") else value)
    if array.dtype.kind != "O":
        return array
    if not all(isinstance(item, (str, bytes)) for item in array.flat):
        raise TypeError("an input is not a tensor")
    return numpy.array(array.tolist())


def finish(root: Path, run: str) -> dict[Path, list[Path]]:
    """Return a run's files by model, after choosing again among those of several processes."""
    folders: dict[Path, list[Path]] = {}
    for file in sorted(root.glob(f"*/{run}-*.npz")):
        folders.setdefault(file.parent, []).append(file)
    for files in folders.values():
        if len(files) > MOST_CALLS:
            import numpy as np

            selection = Selection()
            for file in files:
                with np.load(file) as feed:
                    selection.offer(feed)
            for number in sorted(set(range(len(files))) - selection.kept, reverse=True):
                files.pop(number).unlink()
    return folders
