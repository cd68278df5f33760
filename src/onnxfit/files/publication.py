"""A job's outputs take their names together, and destroy no file that is not theirs."""

import filecmp
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxfit.errors import InputError, OutputError, UsageError
from onnxfit.files.atomic import draft_folder, make_parents, rename_together, take_permissions
from onnxfit.files.destination import is_ours
from onnxfit.files.model_files import side_files

_MAKE_ROOM = "remove it, or name another folder with -o"


@dataclass
class _Output:
    """A model or a report, and the side files that go with it."""

    path: Path
    is_named: bool
    folder: Path
    """Where its drafts are."""
    drafts: Sequence[Path] = ()

    @property
    def files(self) -> list[Path]:
        return [self.path.with_name(draft.name) for draft in self.drafts]


class Publication:
    """Any number of outputs. Leaving the ``with`` block discards all that was not published."""

    def __init__(self, sources: Collection[Path] = ()) -> None:
        self._sources = list(sources)
        self._copies: dict[Path, Path] = {}
        self._links: dict[Path, Path] = {}
        self._copied: list[tuple[Path, Path]] = []
        """Each copy's draft, and its name."""
        self._folder = Path()
        self._outputs: dict[Path, _Output] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def draft(self, path: Path, beside: Sequence[Path] = (), *, is_named: bool = True) -> Path:
        """Return where to write an output, with its side files next to it; an earlier draft goes.

        It raises now if the output, or the side files known to go ``beside`` it, cannot be written.
        An output that the user has not named replaces only a model that onnxfit wrote.
        """
        self._vet(path, beside, is_named)
        if path not in self._outputs:
            folder = self._cleanup.enter_context(draft_folder(path))
            self._outputs[path] = _Output(path, is_named, folder)
        output = self._outputs[path]
        output.drafts = ()
        for file in output.folder.iterdir():
            file.unlink()
        return output.folder / path.name

    def keep(self, path: Path, drafts: Sequence[Path]) -> list[Path]:
        """Accept an output's draft, followed by its side files; return the names they will have."""
        self._outputs[path].drafts = drafts
        return self._outputs[path].files

    def protect(self, sources: Iterable[Path]) -> None:
        """Add to the files that nothing may replace."""
        self._sources += sources

    def vet_in_folder(self, path: Path) -> None:
        """Raise unless a model may be written where the user named only the folder."""
        self._vet(path, (), is_named=True)
        if os.path.lexists(path) and not is_ours(path):
            raise UsageError(f"{path} exists and is not from onnxfit; {_MAKE_ROOM}")

    def copy_later(
        self, folder: Path, files: Mapping[Path, Path], links: Mapping[Path, Path]
    ) -> None:
        """Plan copies and links, by their names in a folder. Raise if one would replace a file."""
        self._folder = folder
        self._copies = {folder / name: source for name, source in files.items()}
        self._links = {folder / name: target for name, target in links.items()}
        self._missing()

    def copy(self) -> list[Path]:
        """Draft the planned copies that are not there yet; return the names of all of them."""
        if missing := self._missing():
            drafts = self._cleanup.enter_context(draft_folder(self._folder / "copies"))
        for index, path in enumerate(missing):
            draft = drafts / str(index)
            if path in self._links:
                draft.symlink_to(self._links[path])
            else:
                _copy(self._copies[path], draft, len(path.relative_to(self._folder).parts) - 1)
            make_parents(path, self._cleanup)
            self._copied.append((draft, path))
        return [*self._copies, *self._links]

    def withdraw(self) -> None:
        """Publish nothing of what was kept so far."""
        for output in self._outputs.values():
            output.drafts = ()

    def publish(self) -> None:
        """Give all that was kept its name, or else change nothing."""
        outputs = [output for output in self._outputs.values() if output.drafts]
        leaving: list[tuple[Path, Path]] = []
        arriving = list(self._copied)
        for _, path in arriving:
            if os.path.lexists(path):
                raise OutputError(f"{path} appeared during the job; nothing was written")
        for output in outputs:
            path, *beside = files = output.files
            earlier = self._vet(path, beside, output.is_named)
            for draft, file in zip(output.drafts, files, strict=True):
                take_permissions(draft, file if file.exists() else path)
            # Several names cannot change at once. The earlier model leaves first and the new one
            # arrives last, so that no model ever stands beside another one's data.
            arriving += reversed(list(zip(output.drafts, files, strict=True)))
            is_one_rename = output is outputs[-1] and not (beside or earlier)
            # Windows moves a read-only file, but does not replace it.
            if os.path.lexists(path) and not (is_one_rename and os.access(path, os.W_OK)):
                leaving += [(file, output.folder) for file in (path, *earlier)]
        try:
            rename_together(leaving, arriving)
        except OSError as error:
            names = (Path(name) for name in (error.filename2, error.filename) if name)
            raise OutputError(
                f"cannot write {next(names, Path('the result')).name}: {error.strerror};"
                " nothing was written"
            ) from None

    def _missing(self) -> list[Path]:
        """Return the copies to make. A file that is one of the job's own outputs is not copied."""
        own = {f.absolute() for each in self._outputs.values() for f in (each.path, *each.files)}
        self._copies = {k: v for k, v in self._copies.items() if k.absolute() not in own}
        missing = []
        for path in (*self._copies, *self._links):
            if not os.path.lexists(path):
                missing.append(path)
            elif not self._is_in_place(path):
                raise UsageError(f"{path} exists and differs from the source's; {_MAKE_ROOM}")
        return missing

    def _is_in_place(self, path: Path) -> bool:
        if path in self._links:
            return os.path.realpath(path) == os.path.realpath(path.parent / self._links[path])
        source = self._copies[path]
        return _is_among(path, [source]) or filecmp.cmp(path, source, shallow=False)

    def _vet(self, path: Path, beside: Sequence[Path], is_named: bool) -> list[Path]:
        """Raise unless these files may be written; return the side files that go with the old."""
        for file in (path, *beside):
            if file.is_dir():
                raise UsageError(f"{file} is a folder; name a file")
            if _is_among(file, self._sources):
                raise UsageError(f"writing {file} would overwrite the source; choose another name")
        if not is_named and os.path.lexists(path) and not is_ours(path):
            raise UsageError(
                f"{path} exists and is not from onnxfit; name it with -o to replace it,"
                " or name another file"
            )
        earlier = [file for file in _own_side_files(path) if not _is_among(file, self._sources)]
        taken = [file for file in beside if os.path.lexists(file)]
        readers = _other_readers(path, [*earlier, *taken])
        for file in taken:
            if file in readers or not _is_among(file, earlier):
                foreign = f"is not part of an earlier {path.name}"
                cause = f"{readers[file].name} reads" if file in readers else foreign
                raise UsageError(
                    f"the weights would replace {file}, which {cause}; name another output with -o"
                )
        return [file for file in earlier if file not in readers]


def _copy(source: Path, draft: Path, depth: int) -> None:
    """A file stays private, also by the ``depth`` folders above it, but does not stay read-only."""
    if not os.access(source, os.R_OK):
        raise InputError(f"cannot read {source}, which is to be copied")
    shutil.copyfile(source, draft)
    mode = source.stat().st_mode & 0o777
    for folder in source.parents[:depth]:
        for enter, access in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
            mode &= ~0 if folder.stat().st_mode & enter else ~access
    draft.chmod(mode | stat.S_IWUSR)


def _other_readers(path: Path, files: Sequence[Path]) -> dict[Path, Path]:
    """Find which files another model in the folder reads, such as a renamed or copied one."""
    return {
        file: model
        for model in (path.parent.iterdir() if files else ())
        if ".onnx" in model.name.lower() and (read := side_files(model))
        if not _is_replaced(model, path)
        for file in files
        if _is_among(file, read)
    }


def _own_side_files(path: Path) -> list[Path]:
    """Return the side files that a model reads and that are named after it."""
    return sorted(
        file
        for file in side_files(path)
        if file.parent == path.parent and file.is_file() and not file.samefile(path)
        if file.name.lower().startswith(path.name.lower()) or file == path.with_suffix(".bin")
    )


def _is_replaced(model: Path, path: Path) -> bool:
    """Say whether writing a path replaces a model: one of that name, or a link to that name."""
    entry = model if path.is_symlink() else model.resolve()
    return entry.name.lower() == path.name.lower() and _is_among(entry, [path])


def _is_among(file: Path, files: Iterable[Path]) -> bool:
    return file.exists() and any(each.exists() and file.samefile(each) for each in files)
