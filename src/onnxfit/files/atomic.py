"""Files take their real names only when they are whole and checked."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from onnxfit.errors import OutputError, UsageError

_ASIDE = "earlier-"


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """Lend a private folder, and remove those that killed jobs left beside it."""
    # A process number means something only on its own machine.
    prefix = f".onnxfit-{zlib.crc32(os.fsencode(platform.node())):08x}-"
    for left in parent.glob(f"{prefix}*.partial"):
        owner = left.name.removeprefix(prefix).partition("-")[0]
        is_dead = owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner))
        if is_dead and not any(left.glob(f"{_ASIDE}*")):  # That may hold an earlier output.
            shutil.rmtree(left, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(".partial", f"{prefix}{os.getpid()}-", parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def draft_folder(output: Path) -> Iterator[Path]:
    """Lend a folder beside an output, where its files can be written under their real names."""
    with ExitStack() as cleanup:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            folder = cleanup.enter_context(temporary_folder(output.parent))
        except OSError as error:
            raise OutputError(f"cannot write in {output.parent}: {error.strerror}") from None
        yield folder


def refuse_overwriting(path: Path, sources: Collection[Path]) -> None:
    """Raise if writing a path would destroy what the job reads."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise UsageError(f"writing {path} would overwrite the source; choose another name")


def publish(drafts: Sequence[Path], folder: Path, sources: Collection[Path] = ()) -> list[Path]:
    """Move a file, and the side files after it, from their draft folder into place."""
    finals = [folder / draft.name for draft in drafts]
    for final in finals:
        refuse_overwriting(final, sources)
    moves = list(zip(drafts, finals, strict=True))[::-1]
    if len(drafts) > 1:
        # Several names cannot change at once. The earlier model leaves first and the new one
        # arrives last, so that no model ever stands beside another one's data.
        aside = Path(tempfile.mkdtemp(prefix=_ASIDE, dir=drafts[0].parent))
        moves = [(final, aside / final.name) for final in finals if final.exists()] + moves
    done = []
    try:
        for old, new in moves:
            done.append((old, new))
            old.replace(new)
    except BaseException:
        for old, new in reversed(done):
            if len(drafts) > 1 and not old.exists():
                new.replace(old)
        raise
    return finals


def write_text(path: Path, text: str) -> None:
    """Write a text file whole or not at all."""
    with draft_folder(path) as folder:
        try:
            (folder / path.name).write_text(text, "utf-8", "backslashreplace")
            publish([folder / path.name], path.parent)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
