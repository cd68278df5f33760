"""Files take their real names only when they are whole and checked."""

import os
import platform
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from onnxfit.errors import OutputError

_ASIDE = "earlier-"
_PRIVATE = 0o700
# On Windows a file inherits its folder's access, and keeps that when it is moved out.
_DRAFT = 0o777 if os.name == "nt" else _PRIVATE


@contextmanager
def temporary_folder(parent: Path, mode: int = _PRIVATE) -> Iterator[Path]:
    """Lend a folder, and remove those that killed jobs left beside it."""
    # A process number means something only on its own machine.
    prefix = f".onnxfit-{zlib.crc32(os.fsencode(platform.node())):08x}-"
    for left in parent.glob(f"{prefix}*.partial"):
        owner = left.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
            _remove(left)
    folder = parent / f"{prefix}{os.getpid()}-{os.urandom(6).hex()}.partial"
    folder.mkdir(mode)
    try:
        yield folder
    finally:
        _remove(folder)


def _remove(folder: Path) -> None:
    if not any(folder.glob(f"{_ASIDE}*/*")):  # That is an earlier output, and its only copy.
        _delete(folder)


def _delete(folder: Path) -> None:
    if os.name == "nt":  # There a read-only file cannot be removed.
        for file in folder.rglob("*"):
            with suppress(OSError):
                file.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def draft_folder(output: Path) -> Iterator[Path]:
    """Lend a folder beside an output, where its files can be written under their real names.

    The folders that had to be made on the way there go again, if nothing came to be in them.
    """
    with ExitStack() as cleanup:
        try:
            make_parents(output, cleanup)
            folder = cleanup.enter_context(temporary_folder(output.parent, _DRAFT))
        except OSError as error:
            raise OutputError(f"cannot write in {output.parent}: {error.strerror}") from None
        yield folder


def make_parents(path: Path, cleanup: ExitStack) -> None:
    """Make the folders on the way to a path. Those that are still empty at ``cleanup`` go again."""
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def take_permissions(draft: Path, earlier: Path) -> None:
    """Give a draft the access and the owners of the file that it replaces, as far as is allowed."""
    with suppress(OSError):  # There is no such file, or its disk has no permissions.
        owners = earlier.stat()
        shutil.copystat(earlier, draft)  # Unlike the mode alone, this has the access list.
        os.utime(draft)
        if hasattr(os, "chown"):
            os.chown(draft, -1, owners.st_gid)
            os.chown(draft, owners.st_uid, -1)


def rename_together(
    leaving: Sequence[tuple[Path, Path]], arriving: Sequence[tuple[Path, Path]]
) -> None:
    """Remove some files and then move others into place, in order; after a failure, undo it all.

    ``leaving`` pairs each file with a draft folder on its disk, and ``arriving`` each draft with
    its name. Only the last to arrive may replace a file that has not left.
    """
    asides = [(file, Path(tempfile.mkdtemp(prefix=_ASIDE, dir=at))) for file, at in leaving]
    moves = [*((file, aside / file.name) for file, aside in asides), *arriving]
    begun = []
    try:
        for old, new in moves:
            begun.append((old, new))
            old.replace(new)
    except BaseException:
        if os.path.lexists(moves[-1][0]):  # After the last move there is nothing to go back to.
            for old, new in reversed(begun):
                if not os.path.lexists(old) and os.path.lexists(new):
                    new.replace(old)
        raise
    for _, aside in asides:
        _delete(aside)


def write_text(path: Path, text: str) -> None:
    """Write a text file whole or not at all."""
    with draft_folder(path) as folder:
        try:
            (draft := folder / path.name).write_text(text, "utf-8", "backslashreplace")
            take_permissions(draft, path)
            draft.replace(path)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
