"""The time and memory of a whole process tree."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import psutil

Command = Sequence[str | os.PathLike[str]]

_QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class FailedError(Exception):
    """A command did not do its job, so its speed means nothing."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    """Of all its processes together."""
    resident_bytes: int
    """The peak of the resident memory of all its processes together, mapped files included."""
    private_bytes: int
    """The same, without what is backed by a file."""


def race(commands: Mapping[str, Command], rounds: int, tidy: Callable[[], None]) -> dict[str, Cost]:
    """Run commands in turn, so that they share the machine's noise. Those that fail are left out.

    A first round warms the caches and watches memory. Watching takes a core, so the time is the
    best of further rounds.
    """
    costs = {}
    for name, command in commands.items():
        tidy()
        with contextlib.suppress(FailedError):
            costs[name] = watch(command)
    for _ in range(rounds):
        for name, cost in costs.items():
            tidy()
            start, cpu = time.perf_counter(), _children_s_time()
            _start(commands[name]).wait()
            costs[name] = replace(
                cost,
                seconds=min(cost.seconds, time.perf_counter() - start),
                cpu_seconds=min(cost.cpu_seconds, _children_s_time() - cpu),
            )
    return costs


def watch(command: Command) -> Cost:
    start, cpu, resident, private = time.perf_counter(), _children_s_time(), 0, 0
    process = _start(command)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            uses = [member.memory_info() for member in (process, *process.children(recursive=True))]
            resident = max(resident, sum(use.rss for use in uses))
            private = max(private, sum(use.rss - getattr(use, "shared", 0) for use in uses))
        time.sleep(0.004)
    if process.returncode:
        raise FailedError(f"exit {process.returncode}: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - start, _children_s_time() - cpu, resident, private)


def _children_s_time() -> float:
    """Windows does not count it, so there the clock stands in."""
    times = os.times()
    return time.perf_counter() if os.name == "nt" else times.children_user + times.children_system


def _start(command: Command) -> psutil.Popen:
    quiet, environment = subprocess.DEVNULL, os.environ | _QUIET
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or a clone is compiled anew for each run.
    return psutil.Popen(command, env=environment, stdout=quiet, stderr=quiet)
