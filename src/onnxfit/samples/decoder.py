"""A decoder's own text, which is nearer to what it will read than random tokens are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.graph.names import name_of
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import Array
from onnxfit.runtimes.session import Feed, Step
from onnxfit.samples.generated.feeds import Recipe, endless_steps, first_step, new_tokens
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import Text, as_type, fill
from onnxfit.samples.given.processors import settings_beside
from onnxfit.samples.hints import Hint
from onnxfit.samples.inputs import Extent, InputSpec
from onnxfit.samples.sample import Sample
from onnxfit.samples.state import next_feed

_SMALLEST_VOCABULARY = 1000
"""Below this, only its name says that an output scores the next token."""
_PADDED_VOCABULARY = 0.1
_LOOKING_AHEAD = 1e-2
"""How far a later token may move the first one's logits, in a model that reads left to right."""
_WRITTEN_ROWS, _FED_ROWS = 64, 4
"""Writing is fastest with many rows, and a whole text's logits are large."""
_SIZES = {**dict.fromkeys(Extent, 1), Extent.PAST: 0}


@dataclass(frozen=True)
class Decoder:
    """A model that seems to score the token that follows its input."""

    specs: Sequence[InputSpec]
    state: Mapping[str, str]
    run: Step
    tokens: InputSpec
    logits: str
    start: int | None
    """The token that its texts begin with."""

    def text(self, rows: int, length: int, seed: int) -> Iterator[Feed]:
        """Yield whole feeds that hold ``rows`` texts of ``length`` tokens between them.

        Each text is sampled from the model, with no temperature and past any end mark. Nothing is
        yielded if the model turns out not to read left to right.
        """
        fixed = self.tokens.axes[0].size
        most, fed = fixed or _WRITTEN_ROWS, fixed or _FED_ROWS
        for done in range(0, rows, most):
            recipe = Recipe(_SIZES, seed + done, is_padded=False)
            shape = fixed or min(most, rows - done), length
            if (tokens := self.write({}, shape, recipe)) is None:
                return
            for row in range(0, len(tokens), fed):
                yield first_step(self.specs, recipe, {self.tokens.name: tokens[row : row + fed]})

    def write(self, given: Feed, shape: Sequence[int], recipe: Recipe) -> Array | None:
        """Return rows of text that go with the other inputs, or None if it cannot be had."""
        has_cache = any(p.dynamic(Extent.PAST) for p in self.specs)
        if self.tokens.axes[1].size or has_cache != bool(self.state):
            return None
        rng, name = np.random.default_rng(recipe.seed), self.tokens.name
        recipe = replace(recipe, is_padded=False).resized({Extent.PAST: 0})
        text = self._opening(shape[0], recipe.seed, rng)
        steps = endless_steps(self.specs, recipe, given | {name: text})
        feed: Feed = {}
        outputs: Feed = {}
        while text.shape[1] < shape[1]:
            if self.state:
                step = next(steps) | {name: text[:, -1:]}
                returned = {out: into for out, into in self.state.items() if out in outputs}
                feed = next_feed(step, feed, outputs, returned)
            else:
                feed = first_step(self.specs, recipe, given | {name: text})
            before, outputs = outputs, self.run(feed, self.state)
            chosen = self.choose(outputs, shape[0], rng)
            if chosen is None or (before and not self.state and self._looks_ahead(before, outputs)):
                return None
            text = np.concatenate([text, chosen], 1)
        return text

    def choose(self, outputs: Feed, rows: int, rng: np.random.Generator) -> Array | None:
        """Draw each row's next token, as a column."""
        logits = np.asarray(outputs.get(self.logits, ()), np.float32)
        if logits.ndim not in (2, 3) or len(logits) != rows or not logits.size:
            return None
        last = logits.reshape(rows, -1, logits.shape[-1])[:, -1, : int(self.tokens.role.high) + 1]
        with np.errstate(invalid="ignore"):
            sums = np.exp(last - last.max(-1, keepdims=True)).cumsum(-1)
        drawn = (sums < rng.random((rows, 1), np.float32) * sums[:, -1:]).sum(-1, keepdims=True)
        return as_type(drawn, self.tokens)

    def continuing(self, sample: Sample, seed: int) -> Sample:
        """Return a sample whose later tokens the source chooses as it first runs it, at no cost."""
        chosen: dict[int, Feed] = {}

        def steps() -> list[Feed]:
            return [step | chosen.get(at, {}) for at, step in enumerate(sample.steps())]

        def follow(at: int, step: Feed, before: Feed) -> None:
            tokens, rng = step[self.tokens.name], np.random.default_rng([seed, at])
            column = self.choose(before, len(tokens), rng)
            if column is not None and column.shape == tokens.shape:
                chosen.setdefault(at, {self.tokens.name: column})

        return replace(sample, steps=steps, follow=follow) if self.state else sample

    def _opening(self, rows: int, seed: int, rng: np.random.Generator) -> Array:
        """Texts that open alike go on alike, so without an encoder every other one opens freely."""
        column = fill(self.tokens, (rows, 1), rng, Text(1))
        if self.start is not None:
            is_prompted = any(Hint.ENCODER.fits(spec.name) for spec in self.specs)
            column[(np.arange(rows) % 2 == seed % 2) | is_prompted] = self.start
        return column

    def _looks_ahead(self, before: Feed, after: Feed) -> bool:
        old, new = (np.asarray(each[self.logits][:, 0], np.float32) for each in (before, after))
        return not np.linalg.norm(new - old) <= _LOOKING_AHEAD * np.linalg.norm(old)


def find_decoder(
    model: ir.Model,
    specs: Sequence[InputSpec],
    state: Mapping[str, str],
    run: Step,
    files: Sequence[Path] = (),
) -> Decoder | None:
    """Look for rows of tokens, and an output with a score for each word of their table."""
    takers = [spec for spec in specs if spec.role.kind is Kind.TOKENS and not spec.has_default]
    tokens = new_tokens(specs) or (takers[0] if len(takers) == 1 else None)
    if tokens is None or tokens.role.kind is not Kind.TOKENS or len(tokens.axes) != 2:
        return None
    words = int(tokens.role.high) + 1

    def scores_words(output: ir.Value) -> bool:
        width = (dims(output) or [None])[-1]
        is_near = width is not None and abs(width - words) <= _PADDED_VOCABULARY * words
        if Hint.LOGITS.fits(output.name):
            return width is None or is_near
        return is_near and words >= _SMALLEST_VOCABULARY

    floats = (out for out in model.graph.outputs if out.dtype and out.dtype.is_floating_point())
    if (logits := next(filter(scores_words, floats), None)) is None:
        return None
    return Decoder(specs, state, run, tokens, name_of(logits), _start_token(files, words))


def _start_token(files: Sequence[Path], words: int) -> int | None:
    settings = [settings_beside(files, name) for name in ("generation_config.json", "config.json")]
    found = (
        each.get(key) for key in ("decoder_start_token_id", "bos_token_id") for each in settings
    )
    return next((token for token in found if isinstance(token, int) and 0 <= token < words), None)
