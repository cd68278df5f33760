"""The step that ``--weights`` adds: a format for each weight, before the types are planned."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.commands.drafts import Drafts, Outcome
from onnxfit.commands.preparation import Preparation, Prepared
from onnxfit.commands.sampling import own_text, release
from onnxfit.errors import UnsupportedError
from onnxfit.graph.floats import FLOAT, NARROW, narrow_compute_type
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.importers import read_source
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import Options
from onnxfit.passes.prepare import choose_type
from onnxfit.precision.analysis.observe import Observations
from onnxfit.precision.plan import Plan, kept_nodes
from onnxfit.precision.weights.candidates import round_weights
from onnxfit.precision.weights.find import Weight, find_weights, stored_bits
from onnxfit.precision.weights.formats import BITS, Format
from onnxfit.precision.weights.ladder import Choice, Ladder
from onnxfit.precision.weights.search import FormatSearch, with_weights
from onnxfit.precision.weights.sizes import other_bytes
from onnxfit.precision.weights.support import Support
from onnxfit.report import words
from onnxfit.report.records import weight_records
from onnxfit.report.result import Problem, WeightRecord
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.samples.state import next_feed
from onnxfit.targets import Profile, load_profile
from onnxfit.verify.examine import Examination, Examiner
from onnxfit.verify.harness import Harness
from onnxfit.verify.loss import LOSS_TOLERANCES, LossExaminer

_TEXTS, _TEXT_LENGTH = 32, 64
_MOST_FEEDS, _MOST_FEED_BYTES = 256, 32 << 20
_ONE_ASIDE_IN = 4


class TooLarge(UnsupportedError):
    def __init__(self, budget: int, least: int) -> None:
        super().__init__(
            f"nothing fits in --max-size {words.size(budget)}; the least size is about"
            f" {words.size(least, upwards=True)}"
        )


def compresses(source: Source, options: Options) -> bool:
    return options.weights is not None and stored_bits(source.model) is None


def ready_for_weights(preparation: Preparation, scratch: Path) -> Preparation:
    """Have the passes give float32 weights to round, at an opset that has the formats."""
    model, options, dtype = preparation.source.model, preparation.options, preparation.dtype
    if dtype is None and any(value.dtype in NARROW for value in all_values(model.graph)):
        dtype = narrow_compute_type(model) or FLOAT
    needed = Support(preparation.profile, options.weights or "", dtype, scratch).opset(
        options.opset
    )
    if options.opset is None and model.opset_imports.get("", 0) < needed:
        options = replace(options, opset=needed)
    return replace(preparation, options=options, dtype=dtype)


@dataclass
class CompressingDrafts(Drafts):
    """Plans types for the model with its weights rounded, so that its bounds are the file's."""

    workspace: Workspace = field(kw_only=True)
    source: Source = field(kw_only=True)
    records: Sequence[WeightRecord] = ()

    def settle(self, prepared: Prepared, examiner: Examiner | None) -> Outcome:
        model, options = prepared.model, self.options
        formats = _formats(model, options, self.profile, self.narrow, self.workspace.scratch)
        rest = other_bytes(model, formats, self.narrow)
        least = _fewest_bytes(formats)
        if options.max_size and least + rest.least > options.max_size:
            raise TooLarge(options.max_size, least + rest.likely)
        feeds: list[Feed] = []
        source = None
        if examiner is not None and formats:
            if (verdict := examiner.judge_float32(model)).excess > 1:
                seen, found = Observations(), Examination([verdict])
                return Outcome(model, Plan(), seen, None, found, [self._explain(verdict, seen)])
            examiner = replace(examiner, standard=examiner.standard.with_held_out())
            source, feeds = self._for_the_loss(examiner.harness)
            release(self.source)
        candidates = round_weights(formats, source, feeds, self.workspace.scratch, options.progress)
        ladder = Ladder(candidates, 4 if self.narrow is None else 2)
        search = FormatSearch(ladder, candidates, source, feeds, options.progress)
        budget = (options.max_size or 0) - rest.likely
        choice = search.within(budget) if options.max_size else search.smallest()
        while True:
            self.records = weight_records(model, candidates, choice, bool(options.max_size))
            outcome = self._settle_with(choice, prepared, examiner, source)
            size = sum(file.stat().st_size for file in self.files)
            if outcome.problems or size <= (options.max_size or size):
                return outcome
            if ladder.size(choice) == ladder.size(ladder.within(0)):
                raise TooLarge(options.max_size or 0, size)
            # The plan kept more in float32 than was foreseen.
            choice = ladder.within(ladder.size(choice) - 2 * (size - (options.max_size or 0)))

    def _settle_with(
        self, choice: Choice, prepared: Prepared, examiner: Examiner | None, source: Harness | None
    ) -> Outcome:
        rounded = with_weights(prepared.model, choice)
        if examiner is not None and source is not None:
            examiner = LossExaminer.chained(examiner, source, rounded)
        outcome = super().settle(replace(prepared, model=rounded), examiner)
        if choice and not any(choice.values()) and not self.options.max_size:
            cause = f"the tolerance is met only by storing no weight in {self.options.weights}."
            fix = "--max-size gives the most accurate result of a size, and says what it loses"
            return replace(outcome, problems=[Problem("", cause, fix)])
        return outcome

    def _for_the_loss(self, harness: Harness) -> tuple[Harness, list[Feed]]:
        """Return what the loss is judged by, and the feeds to round by, which leave some out."""
        options, samples = self.options, harness.samples
        tolerance = math.inf if options.max_size else LOSS_TOLERANCES[BITS[options.weights or ""]]
        shown = [each for at, each in enumerate(samples, 1) if at % _ONE_ASIDE_IN]
        feeds, tokens, size = [], 0, 0
        for feed, outputs in (step for sample in shown for step in _steps(harness, sample)):
            feeds.append(feed)
            size += sum(getattr(each, "nbytes", 0) for each in feed.values())
            tokens += math.prod(np.shape(outputs.get(harness.logits or "", 0))[:-1])
            if len(feeds) >= _MOST_FEEDS or size > _MOST_FEED_BYTES:
                break
        if harness.logits and tokens < _TEXTS * _TEXT_LENGTH:
            options.progress("writing text to round by")
            # With no cache, a text costs the square of its length.
            length = _TEXT_LENGTH // (1 if harness.state else 2)
            if text := list(own_text(harness, self.workspace, _TEXTS, length, seed=0)):
                unseen = text.pop()
                harness.answers.ask(sample := Sample("its own text", lambda: [unseen]))
                is_ours = all(each.generated for each in samples)
                samples, feeds = [*samples, sample], [*text, *(() if is_ours else feeds)] or feeds
        tolerance = max(tolerance, harness.default_tolerance)
        return replace(harness, samples=samples, default_tolerance=tolerance), feeds


def least_size(path: Path, workspace: Workspace) -> int:
    """Estimate a model's smallest result, with nothing run."""
    options, scratch = replace(workspace.options, verify=False), workspace.scratch
    source = read_source(path, replace(workspace, options=options))
    profile = load_profile(options.target, options.target_python)
    preparation = Preparation(source, options, profile, choose_type(source.model, options, profile))
    if is_compressed := compresses(source, options):
        preparation = ready_for_weights(preparation, scratch)
    model, narrow = preparation.run().model, preparation.narrow
    formats = _formats(model, options, profile, narrow, scratch) if is_compressed else {}
    return _fewest_bytes(formats) + other_bytes(model, formats, narrow).likely


def _formats(
    model: ir.Model, options: Options, profile: Profile, narrow: ir.DataType | None, scratch: Path
) -> dict[Weight, list[Format]]:
    support, opset = (
        Support(profile, options.weights or "", narrow, scratch),
        model.opset_imports[""],
    )
    kept = set(kept_nodes(all_nodes(model.graph), options.keep_fp32))
    found = {weight: support.formats(weight, opset) for weight in find_weights(model, kept)}
    return {weight: formats for weight, formats in found.items() if formats}


def _fewest_bytes(formats: Mapping[Weight, Sequence[Format]]) -> int:
    return sum(own[0].size(weight.rows, weight.depth) for weight, own in formats.items())


def _steps(harness: Harness, sample: Sample) -> Iterator[tuple[Feed, Feed]]:
    """Yield each step's whole feed with the source's answers, as far as those show the state."""
    feed: Feed = {}
    before: Feed = {}
    for step, outputs in zip(sample.steps(), harness.answers[sample].steps, strict=True):
        feed, before = next_feed(step, feed, before, harness.state) if feed else step, outputs
        yield feed, outputs
