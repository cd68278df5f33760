"""A runner in a child process, watched for time and memory, because runtimes abort and hang."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from onnxfit.errors import LimitError, MissingRuntimeError, RunnerError
from onnxfit.options import Limits, PathLike
from onnxfit.startup import child_environment, find_program

_LAUNCH = Path(__file__).with_name("runners") / "launch.py"
_POLL_SECONDS = 0.05
_DEFAULT_MEMORY_SHARE = 0.8
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "OPENBLAS_NUM_THREADS": "1",  # Runners multiply nothing in numpy, and its threads spin.
}
# ONNX Runtime's status number, and the C++ file and function that a message came from.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : (FAIL : )?|\S+\.(?:cc|h):\d+ [^()]*\([^()]*\) ")


class Child:
    """A script of ``runners/``, or one by its path. It lives until the ``with`` block ends.

    ``title`` names the runtime in messages. After a crash or a limit, the next call starts afresh.
    """

    def __init__(
        self,
        runner: str | Path,
        title: str,
        limits: Limits,
        *,
        python: PathLike | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.title, self._limits = title, limits
        self._command = [find_program(python or sys.executable), str(_LAUNCH), str(runner)]
        self._environment = {**child_environment(), **_ENVIRONMENT, **(environment or {})}
        # A wrapper script, or a virtual environment's python.exe, only launches the real Python.
        self._may_be_wrapped = python is not None or os.name == "nt"
        self._lock, self._is_closed = threading.Lock(), False
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def life(self) -> int:
        """A number that changes when the process ends, and with it all that it had loaded."""
        return self._process.pid if self._process.returncode is None else 0

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _kill(self) -> int:
        for inner in self._wrapped():
            with contextlib.suppress(psutil.Error):
                inner.kill()
        self._process.kill()
        return self._process.wait()

    def _wrapped(self) -> list[psutil.Process]:
        if self._may_be_wrapped and self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

    def _stop(self) -> None:
        self._kill()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):  # A half-sent call cannot be flushed.
                if stream is not None:
                    stream.close()

    def call(self, function: str, stage: str, **arguments: Any) -> Any:
        """Call a function of the runner. ``stage`` says what it does, as in "loading the model"."""
        with self._lock:
            if self._is_closed:  # A thread that outlived its job must not start another child.
                raise RunnerError(f"{self.title} was stopped before {stage}")
            if self._process.returncode is not None:
                self._stop()
                self._start()
            status, result = self._exchange((function, arguments), stage)
        match status:
            case "done":
                return result
            case "missing":
                raise MissingRuntimeError(f"{self.title} is not available: {result}")
            case "memory":
                raise LimitError(f"{self.title} ran out of memory while {stage}")
        raise RunnerError(f"{self.title} failed while {stage}: {_NOISE.sub('', result).strip()}")

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process.
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
            )
        except OSError as error:
            self._log.close()
            raise MissingRuntimeError(f"cannot start {self._command[0]}: {error}") from None

    def _exchange(self, message: Any, stage: str) -> tuple[str, Any]:
        from onnxfit.runtimes.runners import wire  # Late: the child starts while numpy loads.

        process, replies = self._process, list[tuple[str, Any]]()

        def talk() -> None:
            assert process.stdin is not None
            with contextlib.suppress(OSError, EOFError, ValueError):  # The child died.
                wire.send(process.stdin, message)
                replies.append(wire.receive(process.stdout))

        talker = threading.Thread(target=talk, daemon=True)
        talker.start()
        try:
            self._watch(talker, stage)
        except BaseException:
            self._kill()
            raise
        return replies[0] if replies else ("failed", self._last_words())

    def _watch(self, talker: threading.Thread, stage: str) -> None:
        deadline = time.monotonic() + self._limits.seconds
        most = self._limits.memory_bytes or psutil.virtual_memory().total * _DEFAULT_MEMORY_SHARE
        while True:
            talker.join(min(_POLL_SECONDS, self._limits.seconds))
            if self._private_memory() > most:
                raise LimitError(
                    f"{self.title} ran out of memory while {stage}"
                    f" (--max-memory is {most / 1e6:,.0f} MB)"
                )
            if not talker.is_alive():
                return
            if time.monotonic() > deadline:
                raise LimitError(
                    f"{self.title} ran out of time while {stage}"
                    f" (--timeout is {self._limits.seconds:g} s)"
                )

    def _private_memory(self) -> int:
        try:
            family = [psutil.Process(self._process.pid), *self._wrapped()]
            uses = [member.memory_info() for member in family]
        except psutil.Error:
            return 0
        # Mapped weights are the system's cache, which it takes back when it needs to.
        return sum(use.rss - getattr(use, "shared", 0) for use in uses)

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._kill()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"it crashed with status {status}. {' '.join(lines[-2:])}"
