"""Files take their real names only when they are whole and checked."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxfit.errors import OutputError, UsageError


@contextmanager
def draft_folder(output: Path) -> Iterator[Path]:
    """Lend a folder beside an output, where its files can be written under their real names."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".partial", ".onnxfit-", output.parent))
    except OSError as error:
        raise OutputError(f"cannot write in {output.parent}: {error.strerror}") from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
        aside = Path(tempfile.mkdtemp(dir=drafts[0].parent))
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
