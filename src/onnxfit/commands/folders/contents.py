"""What a folder or a bundle holds: its models, and the files that go with them."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxfit.commands.folders import transformers_js
from onnxfit.errors import InputError
from onnxfit.files.archives import unpack
from onnxfit.files.formats import detect_format
from onnxfit.files.model_files import side_files
from onnxfit.options import listing

MOST_FILES = 100_000
BUNDLE = ".task"

_MODELS = (".onnx", ".tflite")
_TENSORFLOW = ("saved_model.pb", "saved_model.pbtxt", "model.weights.h5")
_MOST_BUNDLES = 16


@dataclass
class Contents:
    """Every path in it is relative to ``root``."""

    named: Path
    """What the user called it."""
    root: Path
    models: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    links: dict[Path, Path] = field(default_factory=dict)
    """Those that stay links, with their targets."""
    hidden: list[Path] = field(default_factory=list)

    @property
    def originals(self) -> list[Path]:
        """The models, without those that are only another dtype of one of them."""
        every = set(self.models)
        return [m for m in self.models if (o := self.original(m)) == m or o not in every]

    def original(self, model: Path) -> Path:
        is_named = transformers_js.is_in_layout(self.root / model)
        return transformers_js.original(model) if is_named else model

    def companions(self, converted: Sequence[Path]) -> list[Path]:
        """Return the files that are neither these models nor only their weights."""
        rest = sorted(set(self.models) - set(converted))
        weights = self._weights(converted) - self._weights(rest)
        return [*rest, *(file for file in self.others if self.root / file not in weights)]

    def notes(self) -> Iterator[str]:
        if self.hidden:
            yield f"Hidden folders were left out: {listing(list(map(str, self.hidden)))}."
        if outward := [str(link) for link, target in self.links.items() if target.is_absolute()]:
            yield f"Links that lead out of the folder stay links: {listing(outward)}."

    def _weights(self, models: Sequence[Path]) -> set[Path]:
        return {file for model in models for file in side_files(self.root / model)}


def read_contents(path: Path, scratch: Path, result: Path | None = None) -> Contents | None:
    """Return None for what is one model, or none. ``result`` is what it is converted to."""
    is_for_folder = result is not None and result.suffix.lower() not in (".onnx", ".xml")
    is_packed = path.is_file() and (
        path.suffix.lower() == BUNDLE or (is_for_folder and detect_format(path) == "archive")
    )
    if is_packed:
        contents = Contents(path, _unpacked(path, scratch))
    elif path.is_dir() and not _is_tensorflow(path):
        contents = Contents(path, path)
    else:
        return None
    try:
        _walk(contents, result and result.resolve())
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if is_packed and not contents.models:
        raise InputError(
            f"{path} holds no .onnx or .tflite file; for another kind of model, -o names a file"
        )
    return contents if contents.models else None


def _is_tensorflow(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TENSORFLOW)


def _unpacked(bundle: Path, scratch: Path) -> Path:
    """A bundle within a bundle becomes a folder of its name."""
    root = Path(tempfile.mkdtemp(dir=scratch))
    unpack(bundle, root)
    for _ in range(_MOST_BUNDLES):
        if (inner := next((p for p in root.rglob(f"*{BUNDLE}") if p.is_file()), None)) is None:
            return root
        packed = inner.replace(Path(tempfile.mkdtemp(dir=scratch)) / inner.name)
        inner.mkdir()
        unpack(packed, inner)
        packed.unlink()
    raise InputError(f"{bundle} holds more than the limit of {_MOST_BUNDLES - 1} bundles")


def _walk(contents: Contents, skipping: Path | None) -> None:
    real_root = contents.root.resolve()
    pending = [(Path(), False)]
    for folder, is_opaque in pending:
        for path in sorted((contents.root / folder).iterdir()):
            name, real = folder / path.name, Path(os.path.realpath(path))
            is_model = path.suffix.lower() in _MODELS and not path.name.startswith(".")
            if path.is_dir() and path.name.startswith((".", "__MACOSX")):
                contents.hidden += [name] * (not path.name.startswith(".onnxfit-"))
            elif is_model and not is_opaque and not path.is_dir():
                contents.models.append(name)
            elif path.is_symlink() and not (path.is_file() and _is_own(real, real_root)):
                # A copy would put whatever the link leads to among files that get passed on.
                inward = Path(os.path.relpath(real, real_root / folder))
                contents.links[name] = inward if real.is_relative_to(real_root) else real
            elif path.is_file():
                contents.others.append(name)
            elif path.is_dir() and real != skipping:
                pending.append((name, is_opaque or _is_tensorflow(path)))
        if len(contents.others) + len(contents.models) + len(pending) > MOST_FILES:
            raise InputError(f"{contents.named} holds more than the limit of {MOST_FILES:,} files")


def _is_own(file: Path, root: Path) -> bool:
    """In the Hugging Face cache every file of a snapshot is a link into a folder of blobs."""
    is_blob = file.parent.name == "blobs" and root.is_relative_to(file.parents[1] / "snapshots")
    return is_blob or file.is_relative_to(root)
