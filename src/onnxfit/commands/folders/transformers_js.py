"""The layout that transformers.js loads: ``config.json``, and ``onnx/NAME_DTYPE.onnx``."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxfit.options import Options, SharedGlob
from onnxfit.samples.given.processors import settings_beside


class Dtype(NamedTuple):
    name: str | None
    """What transformers.js calls it, if it can load it."""
    suffix: str


DTYPES: Mapping[tuple[str, str | None], Dtype] = {
    ("fp32", None): Dtype("fp32", ""),
    ("fp16", None): Dtype("fp16", "_fp16"),
    ("bf16", None): Dtype(None, "_bf16"),
    ("bf16", "int8"): Dtype(None, "_q8bf16"),
    ("bf16", "int4"): Dtype(None, "_q4bf16"),
    ("fp32", "int8"): Dtype("q8", "_quantized"),
    ("fp16", "int8"): Dtype("q8", "_quantized"),
    ("fp32", "int4"): Dtype("q4", "_q4"),
    ("fp16", "int4"): Dtype("q4f16", "_q4f16"),
}
"""By the precision, and by the fewest bits that a weight may have."""

# Those of transformers.js, and those that Optimum and Sentence Transformers put beside them.
_VARIANT = re.compile(r"_(b?fp?16|quantized|u?int8|bnb4|q[1248](b?f16)?|O[1-4]|qu?int8_\w+)$")
_ONE_FILE = 1 << 62


def dtype_of(options: Options) -> Dtype:
    precision = "fp32" if options.precision in (None, "keep") else options.precision
    return DTYPES[precision, options.weights]


def named(model: Path) -> str | None:
    """Return the dtype that a file's name stands for."""
    suffix = model.stem.removeprefix(original(model).stem)
    return next((dtype.name for dtype in DTYPES.values() if dtype.suffix == suffix), None)


def is_in_layout(model: Path) -> bool:
    folder = model.absolute().parent
    is_placed = folder.name == "onnx" and model.suffix == ".onnx"
    return is_placed and folder.with_name("config.json").is_file()


def original(model: Path) -> Path:
    """Return the name without its dtype."""
    return model.with_stem(_VARIANT.sub("", model.stem) or model.stem)


def as_configured(options: Options, source: Path, result: Path, dtype: str | None) -> Options:
    """Write a model as ``config.json`` tells transformers.js to expect it. Options win."""
    settings = _settings(source)
    cache = settings.get("kv_cache_dtype")
    cache = cache.get(dtype) if isinstance(cache, dict) else cache
    if cache == "float16" and dtype in ("fp16", "q4f16"):
        options = replace(options, io={SharedGlob("past_key_values*"): "narrow", **options.io})
    if options.external_data == "auto" and _data_files(settings, result):
        options = replace(options, external_data=_ONE_FILE)
    return options


def data_file_notes(source: Path, files: Sequence[Path]) -> list[str]:
    """transformers.js fetches as many data files as ``config.json`` says."""
    if (count := len(files) - 1) == _data_files(_settings(source), files[0]):
        return []
    return [
        f'For transformers.js, set "use_external_data_format": {{"{files[0].name}": {count}}}'
        ' under "transformers.js_config" in config.json.'
    ]


def _settings(model: Path) -> dict[str, Any]:
    settings = settings_beside([model.absolute().parent], "config.json")
    found = settings.get("transformers.js_config")
    return found if isinstance(found, dict) else {}


def _data_files(settings: Mapping[str, Any], model: Path) -> int:
    count = settings.get("use_external_data_format")
    if isinstance(count, dict):
        count = count.get(model.name, count.get(original(model).stem))
    return int(count) if isinstance(count, int) else 0
