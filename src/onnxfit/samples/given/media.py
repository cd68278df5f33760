"""Turning text, tables, JSON, sounds and images into arrays for a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.samples.generated.roles import Kind, channel_axis
from onnxfit.samples.given.casting import NOT_UTF8, UNDECODED
from onnxfit.samples.given.images import Normalization, read_image
from onnxfit.samples.given.pictures import image_input, picture_feed
from onnxfit.samples.given.processors import PREPROCESSOR, TOKENIZER, Processors, find_beside
from onnxfit.samples.given.records import Arrays, Contents, Json, Picture, Sound, Text
from onnxfit.samples.given.sounds import pieces, read_sound, waveform_feeds
from onnxfit.samples.given.tables import TEXT_COLUMNS, Row, Table, is_all_numbers, read_table
from onnxfit.samples.hints import Hint
from onnxfit.samples.inputs import InputSpec

MOST_TOKENS = 512

_TOKENIZER_OUTPUTS = {
    "input_ids": Kind.TOKENS,
    "attention_mask": Kind.MASK,
    "token_type_ids": Kind.SEGMENTS,
}
_ENVELOPES = ("instances", "inputs")
"""What a request to a model server puts around its values."""


@dataclass(frozen=True)
class Media:
    """How one model takes what is not arrays already."""

    specs: Sequence[InputSpec]
    image: Normalization | None = None
    models: Sequence[Path] = ()
    """The files beside which its tokenizer and its preprocessor lie."""
    processors: Processors | None = None
    most_tokens: int = MOST_TOKENS

    def arrays(self, contents: Contents) -> list[Arrays]:
        """Return one or more samples. An error speaks of the contents as "it"."""
        match contents:
            case Picture(path):
                return [self._picture(path)]
            case Sound(path):
                return self._sound(path)
            case Text(text, True) if self._reads_text and not is_all_numbers(text):
                return self._texts(_passages(text))
            case Text(text):
                return self._table(read_table(text, self.specs))
            case Json(value):
                return self._json(value)
        return self._fields([contents])

    @property
    def _needed(self) -> list[InputSpec]:
        return [spec for spec in self.specs if not (spec.has_default or spec.is_state)]

    @property
    def _reads_text(self) -> bool:
        kinds = (Kind.TOKENS, Kind.TEXT)
        return any(p.role.kind in kinds or p.name == "input_ids" for p in self._needed)

    def _text_field(self, names: Sequence[str]) -> str | None:
        if not self._reads_text or any(spec.name in names for spec in self.specs):
            return None
        return next((name for name in TEXT_COLUMNS if name in names), None)

    def _table(self, table: Table) -> list[Arrays]:
        if column := self._text_field(table.names):
            return self._texts(table.column(column))
        return [table.arrays(self.specs)]

    def _fields(self, objects: Sequence[Arrays]) -> list[Arrays]:
        field = self._text_field(list(objects[0]))
        if field is None or not all(isinstance(each.get(field), str | list) for each in objects):
            return list(objects)
        return self._texts([str(text) for each in objects for text in np.ravel(each[field])])

    def _json(self, value: Any) -> list[Arrays]:
        names = {spec.name for spec in self.specs}
        if isinstance(value, dict) and not names & value.keys():
            value = next((value[key] for key in _ENVELOPES if key in value), value)
        items = value if isinstance(value, list) else [value]
        if not items:
            raise InputError("it is an empty list")
        if all(isinstance(item, str) for item in items):
            return self._texts(items)
        if not all(isinstance(item, dict) for item in items):
            is_ragged = len({len(item) if isinstance(item, list) else -1 for item in items}) > 1
            are_lists = all(isinstance(item, list) for item in items)
            return [{"arr_0": each} for each in (items if is_ragged and are_lists else [value])]
        if any(isinstance(cell, list | dict) for item in items for cell in item.values()):
            return self._fields(items)
        columns = list(dict.fromkeys(key for item in items for key in item))
        rows = [[str(item.get(column)) for column in columns] for item in items]
        numbered = [Row(*row) for row in enumerate(rows, 1)]
        return self._table(Table([column.lower() for column in columns], numbered))

    def _texts(self, texts: Sequence[str]) -> list[Arrays]:
        if not (texts := [text for text in texts if text.strip()]):
            raise InputError("it holds no text")
        if any(map(UNDECODED.search, texts)):
            raise InputError(NOT_UTF8)
        if strings := [spec for spec in self._needed if spec.dtype == ir.DataType.STRING]:
            shape = [axis.size or 1 for axis in strings[0].axes]
            return [{strings[0].name: np.full(shape, text, object)} for text in texts]
        takers = self._token_inputs()
        if "input_ids" not in takers or any(Hint.ENCODER.fits(spec.name) for spec in self._needed):
            raise InputError("it is text, and the model takes none")
        if (settings := find_beside(self.models, TOKENIZER)) is None or not self.processors:
            raise InputError("it is text, and there is no tokenizer.json beside the model")
        axes = takers["input_ids"].axes
        length = axes[-1].size if axes else 1
        limit = {"most": length or self.most_tokens, "is_padded": bool(length)}
        return [
            {spec.name: _fitted(tokens[name], spec) for name, spec in takers.items()}
            for tokens in self.processors.call("tokenize", settings, texts=texts, **limit)
        ]

    def _token_inputs(self) -> dict[str, InputSpec]:
        """Pair a tokenizer's outputs with inputs, by name or else by their use in the graph."""
        takers = {}
        for name, kind in _TOKENIZER_OUTPUTS.items():
            alike = [spec for spec in self._needed if spec.role.kind is kind]
            able = [spec for spec in self._needed if spec.name == name] or alike
            if len(able) == 1 and len(able[0].axes) <= 2:
                takers[name] = able[0]
        return takers

    def _sound(self, path: Path) -> list[Arrays]:
        sound, rate = read_sound(path)
        if (settings := find_beside(self.models, PREPROCESSOR)) is None or not self.processors:
            return waveform_feeds(sound, rate, self.specs)
        call = self.processors.call
        return [
            self._known(call("hear", settings, sound=s, rate=rate)) for s in pieces(sound, rate)
        ]

    def _picture(self, path: Path) -> Arrays:
        spec, settings = image_input(self.specs), find_beside(self.models, PREPROCESSOR)
        if self.image or spec.dtype.is_integer() or settings is None or not self.processors:
            return {spec.name: picture_feed(path, spec, self.image)}
        pixels = read_image(path, 3, None, None)
        features = self.processors.call("see", settings, pixels=pixels)
        values = features.pop("pixel_values", None)
        if values is not None and channel_axis([a.size for a in spec.axes]) == len(spec.axes) - 1:
            values = np.moveaxis(values, -3, -1)
        return {p.name: features[p.name] for p in self.specs if p.name in features} | {
            spec.name: values
        }

    def _known(self, features: Mapping[str, Any]) -> Arrays:
        """Keep the features that are inputs. If the first is none, it is left without a name."""
        known = {spec.name: features[spec.name] for spec in self.specs if spec.name in features}
        first = next(iter(features))
        if first not in known and len(self._needed) > len(known) + 1:
            raise InputError(f"it becomes {first}, and the model has no such input")
        return known if first in known else {"arr_0": features[first], **known}


def _passages(text: str) -> list[str]:
    """Split at empty lines, or else into lines."""
    text = "\n".join(text.splitlines()).strip()
    paragraphs = re.split(r"\n\s*\n", text)
    return [each.strip() for each in (paragraphs if len(paragraphs) > 1 else text.split("\n"))]


def _fitted(row: Any, spec: InputSpec) -> Any:
    if spec.role.kind is Kind.MASK:
        row = np.where(row, spec.role.high, spec.role.low)
    return np.repeat(row, spec.axes[0].size or 1, 0) if len(spec.axes) == 2 else row[0]
