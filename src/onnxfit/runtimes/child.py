"""A runner in a child process, watched for time and memory, because runtimes abort and hang."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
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
    Several threads may call at once, and whatever ends the process then fails them all.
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
        self._start = partial(
            _Process,
            [find_program(python or sys.executable), str(_LAUNCH), str(runner)],
            {**child_environment(), **_ENVIRONMENT, **(environment or {})},
            # A wrapper script, or a virtual environment's python.exe, only launches the real one.
            may_be_wrapped=python is not None or os.name == "nt",
        )
        self._lock, self._is_closed = threading.Lock(), False
        self._process = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def life(self) -> int:
        """A number that changes when the process ends, and with it all that it had loaded."""
        return 0 if self._process.has_ended else self._process.pid

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._process.close()

    def call(self, function: str, stage: str, **arguments: Any) -> Any:
        """Call a function of the runner. ``stage`` says what it does, as in "loading the model"."""
        with self._lock:
            if self._is_closed:  # A thread that outlived its job must not start another child.
                raise RunnerError(f"{self.title} was stopped before {stage}")
            if self._process.has_ended:
                self._process.close()
                self._process = self._start()
            process = self._process
        status, result = self._exchange(process, (function, arguments), stage)
        match status:
            case "done":
                return result
            case "missing":
                raise MissingRuntimeError(f"{self.title} is not available: {result}")
            case "memory":
                raise LimitError(f"{self.title} ran out of memory while {stage}")
        raise RunnerError(f"{self.title} failed while {stage}: {_NOISE.sub('', result).strip()}")

    def _exchange(self, process: _Process, message: Any, stage: str) -> tuple[str, Any]:
        reply = process.send(message)
        try:
            self._watch(process, reply.is_over, stage)
        except BaseException as error:
            if isinstance(error, LimitError):
                process.limit = process.limit or error
            process.kill()
            raise
        if reply.answer is None and process.limit:
            raise LimitError(str(process.limit))
        return reply.answer or ("failed", process.last_words())

    def _watch(self, process: _Process, is_over: threading.Event, stage: str) -> None:
        deadline = time.monotonic() + self._limits.seconds
        most = self._limits.memory_bytes or _default_memory()
        while True:
            is_over.wait(min(_POLL_SECONDS, self._limits.seconds))
            if process.private_memory() > most:
                raise LimitError(
                    f"{self.title} ran out of memory while {stage}"
                    f" (--max-memory is {most / 1e6:,.0f} MB)"
                )
            if is_over.is_set():
                return
            if time.monotonic() > deadline:
                raise LimitError(
                    f"{self.title} ran out of time while {stage}"
                    f" (--timeout is {self._limits.seconds:g} s)"
                )


@cache
def _default_memory() -> float:
    return psutil.virtual_memory().total * _DEFAULT_MEMORY_SHARE


class _Reply:
    def __init__(self) -> None:
        self.is_over = threading.Event()
        self.answer: tuple[str, Any] | None = None
        """None if the process ended first."""


class _Process:
    """One life of a child. Its replies come in any order, each with the number of its call."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], *, may_be_wrapped: bool
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process.
        pipe = subprocess.PIPE
        try:
            self._popen = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment
            )
        except OSError as error:
            self._log.close()
            raise MissingRuntimeError(f"cannot start {command[0]}: {error}") from None
        self.pid, self._may_be_wrapped = self._popen.pid, may_be_wrapped
        self.limit: LimitError | None = None
        """What it was killed for."""
        self._numbers, self._awaited = itertools.count(), dict[int, _Reply]()
        self._sending, self._receiving, self._logging = (threading.Lock() for _ in range(3))
        self._words = ""

    @property
    def has_ended(self) -> bool:
        return self._popen.returncode is not None

    def send(self, message: Any) -> _Reply:
        from onnxfit.runtimes.runners import wire  # Late: the child starts while numpy loads.

        reply = self._awaited[number := next(self._numbers)] = _Reply()

        def talk() -> None:
            """Make one call and take one reply, which may be to another."""
            assert self._popen.stdin is not None
            try:
                with self._sending:
                    wire.send(self._popen.stdin, (number, *message))
                with self._receiving:
                    answered, status, result = wire.receive(self._popen.stdout)
                    other = self._awaited.pop(answered)
            except Exception:  # noqa: BLE001 - the child died, or the stream is out of step.
                for other in list(self._awaited.values()):
                    other.is_over.set()
            else:
                other.answer = status, result
                other.is_over.set()

        threading.Thread(target=talk, daemon=True).start()
        return reply

    def kill(self) -> int:
        for inner in self._wrapped():
            with contextlib.suppress(psutil.Error):
                inner.kill()
        self._popen.kill()
        return self._popen.wait()

    def close(self) -> None:
        self.kill()
        self._read_log()
        for stream in (self._popen.stdin, self._popen.stdout):
            with contextlib.suppress(OSError):  # A half-sent call cannot be flushed.
                if stream is not None:
                    stream.close()

    def private_memory(self) -> int:
        try:
            uses = [member.memory_info() for member in (psutil.Process(self.pid), *self._wrapped())]
        except psutil.Error:
            return 0
        # Mapped weights are the system's cache, which it takes back when it needs to.
        return sum(use.rss - getattr(use, "shared", 0) for use in uses)

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(1)
        return f"it crashed with status {self.kill()}. {self._read_log()}"

    def _read_log(self) -> str:
        with self._logging:
            if not self._log.closed:
                self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
                lines = self._log.read().decode(errors="replace").strip().splitlines()
                self._words = " ".join(lines[-2:])
                self._log.close()
        return self._words

    def _wrapped(self) -> list[psutil.Process]:
        if self._may_be_wrapped and not self.has_ended:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self.pid).children(recursive=True)
        return []
