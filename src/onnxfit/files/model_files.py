"""The files that a stored model is made of, and whether they stay as they are."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from onnxfit.errors import InputError
from onnxfit.files.formats import detect_format
from onnxfit.files.onnx_reader import data_files

_IN_A_FOLDER = ("saved_model.pb*", "variables/*", "config.json", "metadata.json", "*.weights.h5")
"""What TensorFlow reads of a SavedModel, or of a Keras model that is not zipped."""


def side_files(model: Path) -> set[Path]:
    """Return the files that hold the weights of an ONNX model or of OpenVINO IR.

    They need not exist. Any other file has none, and nor has one that cannot be read.
    """
    try:
        if model.suffix.lower() == ".xml" and model.is_file():
            with model.open("rb") as file:
                if b"<net " in file.read(512):
                    return {model.with_suffix(".bin")}
        return data_files(model) if detect_format(model) == "onnx" else set()
    except InputError, OSError:
        return set()


class SourceFiles:
    """The files of some sources, as they were before any of them was read.

    Weights stay on disk and are read many times, so a job is sound only if none is written to.
    """

    def __init__(self, sources: Iterable[Path]) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        for source in map(Path.absolute, sources):
            for file in _files_of(source):
                self._stamps.setdefault(file, _stamp(file))

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise on leaving if a file has changed, since that also explains any other error."""
        try:
            yield
        except Exception:
            self._refuse_changes()
            raise
        self._refuse_changes()

    def _refuse_changes(self) -> None:
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise InputError(
                    f"{file} changed while it was being read, so nothing was written;"
                    " try again once nothing is writing to it"
                ) from None


def _files_of(source: Path) -> Iterator[Path]:
    """The named file comes first, so that it is stamped before it is read for the others."""
    try:
        is_folder = source.is_dir()
    except OSError:  # The importer says why.
        return
    if not is_folder:
        yield source
        yield from side_files(source)
    if source.suffix == ".meta":
        yield from source.parent.glob(f"{escape(source.stem)}.[di]*")  # The data and their index.
    if is_folder or source.suffix.lower() in (".pb", ".pbtxt"):
        folder, globs = (source, _IN_A_FOLDER) if is_folder else (source.parent, ["variables/*"])
        yield from (file for glob in globs for file in folder.glob(glob))


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    # A copy can set the time of modification back, but not the time of the last change.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
