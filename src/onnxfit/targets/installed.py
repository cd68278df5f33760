"""The kernels of the ONNX Runtime that is installed, as a profile's operators."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxfit.options import PathLike
from onnxfit.startup import child_environment, find_program
from onnxfit.targets import kernel_list
from onnxfit.targets.compact import Version, compact, versions_of
from onnxfit.targets.profile import Kernel, Operators, element_names

Record = Mapping[str, Any]
"""One entry of ``kernel_list``."""

_ONLY_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}
_LAUNCH = Path(__file__).parents[1] / "runtimes" / "runners" / "launch.py"
_OPEN_ENDED = 2**31 - 1
_SECONDS = 60


class InstalledKernels(Mapping[tuple[str, str], Sequence[Kernel]]):
    """Asks the runtime on first use. Where it lacks the provider, the stored operators serve."""

    def __init__(
        self, provider: str, stored: Operators, listed: Sequence[Record] | None = None
    ) -> None:
        self._provider, self._stored, self._listed = provider, stored, listed

    @cached_property
    def _records(self) -> dict[tuple[str, str], list[Record]]:
        grouped: dict[tuple[str, str], list[Record]] = {}
        for record in _ask(self._provider) if self._listed is None else self._listed:
            if "nchwc" not in record["domain"] and "internal" not in record["domain"]:
                grouped.setdefault((record["domain"], record["op"]), []).append(record)
        return grouped

    def __getitem__(self, operator: tuple[str, str]) -> Sequence[Kernel]:
        if not self._records:
            return self._stored[operator]
        return kernels_from_records(*operator, self._records[operator])

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._records or self._stored)

    def __len__(self) -> int:
        return len(self._records or self._stored)


def _ask(provider: str) -> Sequence[Record]:
    if _ONLY_THE_CPU.issuperset(kernel_list.runtime().get_available_providers()):
        return kernel_list.list_kernels(provider)
    # Listing loads every provider, and one whose drivers are missing takes the process down.
    facts = ask_child(provider, sys.executable)
    return facts["kernels"] if facts else []


def ask_child(provider: str, python: PathLike) -> Mapping[str, Any] | None:
    """Return what ``kernel_list`` prints, or None if it cannot."""
    try:
        finished = subprocess.run(
            [find_program(python), _LAUNCH, Path(kernel_list.__file__).with_suffix(""), provider],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            timeout=_SECONDS,
            env=child_environment(),
        )
        lines = finished.stdout.splitlines()[::-1]
        return dict(json.loads(next(line for line in lines if line.startswith(b'{"version"'))))
    except OSError, subprocess.SubprocessError, ValueError, StopIteration:
        return None


def kernels_from_records(domain: str, op_type: str, records: Sequence[Record]) -> list[Kernel]:
    """Turn one operator's entries in ONNX Runtime's list into kernels."""

    def serves(record: Record, version: Version) -> bool:
        # An open-ended kernel is only for the version that it starts at.
        first, last = record["versions"]
        return bool(first == version.since or first < version.since <= last < _OPEN_ENDED)

    def types(record: Record) -> dict[str, frozenset[str]]:
        return {name: element_names(kinds) for name, kinds in record["types"].items()}

    versions = versions_of(domain, op_type)
    return compact([(v, [types(r) for r in records if serves(r, v)]) for v in versions])
