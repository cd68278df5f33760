"""How a recording is stored; docs/recording.md defines it. Stored ones stay readable for good."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

FORMAT = 1
MANIFEST = "onnxfit-recording.json"

_BLOCKS, _BLOCK_BYTES = 64, 1 << 16


def fingerprint(model: Path | bytes) -> str:
    """Tell a model by its size and by blocks from all over it, which takes no time at any size."""
    with io.BytesIO(model) if isinstance(model, bytes) else model.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(size.to_bytes(8, "little"))
        for block in range(_BLOCKS):
            file.seek(block * max(size - _BLOCK_BYTES, 0) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def model_folder(root: Path, name: str, key: str, found: str | None) -> Path:
    """Make the folder for a model's calls. ``found`` is its fingerprint, if that is known."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(name).stem)[:60]
    folder = root / f"{stem}-{key[:12]}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists():
        with _whole(folder / MANIFEST) as file:
            manifest = {"format": FORMAT, "name": name, "fingerprint": found}
            file.write(json.dumps(manifest, indent=2).encode() + b"\n")
    return folder


def write_call(path: Path, feed: Mapping[str, Any]) -> None:
    """Write what ``numpy.savez`` would, which cannot take an input called "file"."""
    import numpy as np

    with _whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def _whole(path: Path) -> Iterator[IO[bytes]]:
    """The program may be killed at any time, so a file takes its name last."""
    draft = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
