"""What ``--data`` holds, and an account of what became of each part of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfit.errors import InputError
from onnxfit.options import listing

_MOST_NAMED = 5


@dataclass(frozen=True)
class Picture:
    """An image file, which is decoded once the input that it is for is known."""

    path: Path


@dataclass(frozen=True)
class Sound:
    path: Path


@dataclass(frozen=True)
class Text:
    """Sentences or a table, which depends on what the model takes."""

    content: str
    may_be_prose: bool


@dataclass(frozen=True)
class Json:
    value: Any


Arrays = Mapping[str, Any]
"""By input. Those with no name are ``arr_0``, ``arr_1``, ..."""
Contents = Arrays | Picture | Sound | Text | Json


@dataclass(frozen=True)
class Record:
    """One file, folder or dict of the user's, or several files that are one sample."""

    parts: tuple[str, ...]
    load: Callable[[], Contents]
    kind: str = ""
    """For a file that was found in a folder, and may be there for another purpose: its format."""
    is_recorded: bool = False

    @property
    def label(self) -> str:
        return " and ".join(self.parts)


class Ledger:
    """Nothing in ``--data`` goes unused in silence. The models of a folder share one ledger."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._kinds: set[str] = set()
        self._refused: dict[str, tuple[Record, InputError]] = {}
        self._skipped: dict[str, str] = {}

    def skip(self, path: Path, reason: str) -> None:
        self._skipped[str(path)] = reason

    def take(self, record: Record) -> None:
        self._taken.update(record.parts)
        self._kinds.add(record.kind)

    def refuse(self, record: Record, error: InputError) -> None:
        self._refused.setdefault(record.label, (record, error))

    def foresee(self, records: Sequence[Record]) -> None:
        """Raise now what would be raised once these had been taken."""
        self._others({part for r in records for part in r.parts}, {r.kind for r in records})

    def settle(self) -> list[str]:
        """Raise for a sample that no model took; return a note on the files that are no samples."""
        for record, error in self._others(self._taken, self._kinds):
            cause = str(error).splitlines()[0].partition(": ")[2] or "it does not fit"
            self._skipped.update(dict.fromkeys(record.parts, cause))
        reasons: dict[str, list[str]] = {}
        for path, reason in self._skipped.items():
            if path not in self._taken and not self._holds_taken(path):
                reasons.setdefault(reason, []).append(path)
        lines = [f"{listing(paths, _MOST_NAMED)} ({why})" for why, paths in reasons.items()]
        if lines and not self._taken:
            raise InputError("\n".join(["--data holds no sample to use; it has only", *lines]))
        return [f"Skipped in --data: {listing(lines, _MOST_NAMED)}."] if lines else []

    def _others(self, taken: set[str], kinds: set[str]) -> list[tuple[Record, InputError]]:
        """Return what was refused. It may be there for another purpose, if none like it fits."""
        refused = [each for each in self._refused.values() if not taken.issuperset(each[0].parts)]
        for record, error in refused:
            if not (taken and (record.is_recorded or record.kind not in {"", *kinds})):
                raise error
        return refused

    def _holds_taken(self, folder: str) -> bool:
        return Path(folder).is_dir() and any(str(Path(p).parent) == folder for p in self._taken)
