"""Unpacking a zip, a tar or a gzip file within limits, and never outside the given folder."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from onnxfit.errors import InputError
from onnxfit.files.limits import MOST_ARCHIVE_ENTRIES, MOST_GROWTH, SPARE_UNPACKED_BYTES

_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError),
    *(EOFError, ValueError, NotImplementedError),
)
_PIECE_BYTES = 1 << 20

_Entry = tuple[str, int, Callable[[], IO[bytes] | gzip.GzipFile | None]]
"""A name, the size that it declares, and how to open it. Only an ordinary file opens."""


def unpack(path: Path, folder: Path) -> None:
    """Write an archive's ordinary files into a folder. Links and devices are left out."""
    room = limit = SPARE_UNPACKED_BYTES + MOST_GROWTH * path.stat().st_size
    too_large = InputError(f"{path} unpacks to more than its limit of {limit / 2**30:,.1f} GiB")
    try:
        for count, (name, size, read) in enumerate(_entries(path)):
            if count == MOST_ARCHIVE_ENTRIES:
                raise InputError(f"{path} is past the limit of {MOST_ARCHIVE_ENTRIES:,} files")
            if size > room:
                raise too_large
            relative = PureWindowsPath(name)  # Takes both kinds of slash, whoever packed it.
            if relative.anchor or any(part == ".." or ":" in part for part in relative.parts):
                raise InputError(f"{path} holds {name!r}, which points outside the archive")
            if _is_from_finder(relative) or (source := read()) is None:
                room -= size
                continue
            target = folder.joinpath(*relative.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with source, target.open("wb") as file:
                while piece := source.read(_PIECE_BYTES):
                    if (room := room - file.write(piece)) < 0:
                        raise too_large
    except _DAMAGE as error:
        raise InputError(f"{path} is an archive that is damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"cannot unpack {path}: {error.strerror or error}") from None


def _entries(path: Path) -> Iterator[_Entry]:
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for member in tar:
                read = partial(tar.extractfile, member) if member.isfile() else lambda: None
                yield member.name, member.size, read
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if info.flag_bits & 1:
                    raise InputError(f"{path} needs a password; unpack it first")
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(archive.open, info)
    else:
        yield path.stem, 0, partial(gzip.GzipFile, path)


def _is_from_finder(path: PureWindowsPath) -> bool:
    """macOS packs each file's attributes as a second file, with the same extension."""
    return path.name.startswith("._") or "__MACOSX" in path.parts
