"""Choosing the samples of a job, by trying them on the source."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfit.errors import InputError, RunnerError, VerificationError
from onnxfit.graph.scopes import fed_inputs
from onnxfit.options import Options, listing
from onnxfit.runtimes.session import Feed
from onnxfit.samples.context import Context
from onnxfit.samples.decoder import Decoder, find_decoder
from onnxfit.samples.generated.feeds import STEPS, Recipe, choose_shapes, make_steps
from onnxfit.samples.generated.geometry import longest_sequence
from onnxfit.samples.generated.recipes import Recipes, branches
from onnxfit.samples.given.conform import Given, given_samples
from onnxfit.samples.given.images import Normalization
from onnxfit.samples.given.media import MOST_TOKENS, Media
from onnxfit.samples.given.sample_files import find_records
from onnxfit.samples.inputs import Extent, InputSpec, read_inputs
from onnxfit.samples.io_change import IoChange
from onnxfit.samples.sample import Sample

Attempt = Callable[[Sample], None]
Flags = Mapping[str, float]
Steps = Callable[[], list[Feed]]

_KEPT_BYTES = 16 << 20
_NOTHING = Given("generated", frozenset(), dict, is_generated=True)


def gather_samples(
    model: ir.Model,
    options: Options,
    state: Mapping[str, str],
    attempt: Attempt,
    changes: Mapping[str, IoChange] | None = None,
    context: Context | None = None,
) -> list[Sample]:
    """Return the user's samples, or else a few generated ones that the source accepts.

    ``attempt`` runs the source on a sample and raises ``RunnerError`` if that is refused. It has
    succeeded exactly once on each sample that is returned, and on no other. The user's arrays
    may be in the form that an input has now, or had before its ``changes``.
    """
    context = context or Context()
    image = None if options.image is None else Normalization.parse(options.image)
    specs = read_inputs(model, options, state)
    specs = [replace(spec, change=(changes or {}).get(spec.name, spec.change)) for spec in specs]
    decoder = context.run and find_decoder(model, specs, state, context.run, context.models)
    search = _Search(model, specs, attempt, context, decoder)
    search.cache = frozenset(() if options.state else state.values())
    givens: list[Given] = []
    if records := find_records(
        options.data, fed_inputs(model.graph), context.ledger, context.models
    ):
        # Read every file before running any, so that a bad one is found at once.
        room = (longest_sequence(model) or math.inf) - (STEPS if state else 0)
        media = Media(specs, image, context.models, context.processors, int(min(room, MOST_TOKENS)))
        givens = list(given_samples(records, media, context.ledger))
    if givens and not context.shares_data:
        context.ledger.foresee([given.record for given in givens if given.record])
    search.complete(givens)
    if not search.accepted:
        search.complete(context.upstream())
    if not context.shares_data:
        context.ledger.settle()
    if not search.accepted:
        search.generate()
    return search.accepted


def _steps(
    specs: Sequence[InputSpec], recipe: Recipe, given: Given, text: Feed, most: int
) -> list[Feed]:
    return make_steps(specs, recipe, given.load() | text)[:most]


def _kept_if_small(make: Steps) -> Steps:
    """Drawing a picture takes longer than many models do."""
    kept: list[Feed] = []

    def steps() -> list[Feed]:
        made = kept or make()
        if sum(getattr(a, "nbytes", 0) for step in made for a in step.values()) <= _KEPT_BYTES:
            kept[:] = made
        return [dict(step) for step in made]

    return steps


class _Search:
    def __init__(
        self,
        model: ir.Model,
        specs: Sequence[InputSpec],
        attempt: Attempt,
        context: Context,
        decoder: Decoder | None,
    ) -> None:
        self.specs, self.attempt, self.context, self.decoder = specs, attempt, context, decoder
        self.accepted: list[Sample] = []
        self.refusals: list[RunnerError] = []
        self.recipes = Recipes(model, specs)
        self._outcomes: dict[str, dict[bool, str]] = {}
        self.cache: frozenset[str] = frozenset()
        """The inputs that are fed back although the user did not ask for it."""
        self.writer = decoder
        """None once the model has shown that it cannot write a text from its beginning."""

    def generate(self) -> None:
        """Take every branch that runs, and vary the sizes from one sample to the next."""
        self.refusals = []
        settings = branches(self.specs, _NOTHING.names)
        accepted: Recipe | None = None
        for flags in settings:
            accepted = self._generate_one(flags, accepted) or accepted
        if accepted is None:
            raise VerificationError(self._none_runs())
        if len(self.accepted) == 1 and not all(spec.has_default for spec in self.specs):
            self._first_that_runs(_NOTHING, self.recipes.variations(accepted, accepted.flags))

    def _none_runs(self) -> str:
        needed = [str(spec) for spec in self.specs if not (spec.has_default or spec.is_state)]
        first, last = str(self.refusals[0]), str(self.refusals[-1])
        reasons = last if first == last else f"first: {first}\nlast: {last}"
        if not needed:
            return f"the source does not run; --no-verify converts it unchecked\n{reasons}"
        return (
            f"the source runs on none of the inputs generated for {listing(needed)}\n{reasons}\n"
            "Give it a sample with --data, or sizes with --shape or --sample-shape."
        )

    def _generate_one(self, flags: Flags, like: Recipe | None) -> Recipe | None:
        similar = self.recipes.variations(like, flags) if like else ()
        return self._first_that_runs(
            _NOTHING, itertools.chain(similar, self.recipes.candidates(flags))
        )

    def complete(self, samples: Iterable[Given]) -> None:
        """Run each given sample, with the flags that it leaves out set in turn."""
        untaken: list[tuple[Given, Flags]] = []
        for index, given in enumerate(samples):
            settings = branches(self.specs, given.names)
            if not index:
                untaken = [(given, flags) for flags in settings if flags]
            turn = index % len(settings)
            self.refusals = []
            recipes = self._completions(given, settings[turn:] + settings[:turn])
            recipe = self._first_that_runs(given, recipes) or self._last_step(given, settings)
            if recipe is None:
                self._refuse(given)
                continue
            if given.record:
                self._note(given, ran=True)
                self.context.ledger.take(given.record)
            untaken = [each for each in untaken if each[1] != recipe.flags]
        for given, flags in untaken if self.accepted else ():
            # The user's sizes may suit one branch only, as a window suits one sample rate.
            if not self._first_that_runs(given, self._completions(given, [flags])):
                self._generate_one(flags, None)

    def _completions(self, given: Given, settings: Sequence[Flags]) -> Iterator[Recipe]:
        if all(spec.has_default or spec.name in given.names for spec in self.specs):
            return iter([Recipe(dict.fromkeys(Extent, 1))])
        return itertools.chain.from_iterable(map(self.recipes.candidates, settings))

    def _last_step(self, given: Given, settings: Sequence[Flags]) -> Recipe | None:
        """A sample that brings its own cache may have filled it, and have no step after it."""
        if not (self.cache and self.cache <= given.names):
            return None
        return self._first_that_runs(given, self._completions(given, settings), most_steps=1)

    def _note(self, given: Given, *, ran: bool, cause: str = "") -> None:
        """A file is for this model if any of its samples runs, and then they all have to."""
        assert given.record is not None
        outcomes = self._outcomes.setdefault(given.record.label, {})
        outcomes[ran] = cause
        if len(outcomes) > 1:
            raise InputError(outcomes[False])

    def _refuse(self, given: Given) -> None:
        """A sample that this model does not run on may be another's, or only a good guess."""
        made = [p.name for p in self.specs if not p.has_default and p.name not in given.names]
        beside = f", with {listing(made)} generated" if made else ""
        cause = f"the source does not run on the sample {given.label}{beside}: {self.refusals[0]}"
        if given.record and (self.context.shares_data or given.record.is_recorded):
            self._note(given, ran=False, cause=cause)
            self.context.ledger.refuse(given.record, InputError(cause))
        elif not given.is_generated:
            raise InputError(cause)

    def _first_that_runs(
        self, given: Given, recipes: Iterable[Recipe], most_steps: int = STEPS
    ) -> Recipe | None:
        """Attempt each distinct recipe until one runs, and keep its sample."""
        tried: list[Recipe] = []
        for recipe in recipes:
            if tried and self._repeats(recipe, tried, given):
                continue
            tried.append(recipe)
            sample = self._sample(given, replace(recipe, seed=len(self.accepted)), most_steps)
            try:
                self.attempt(sample)
            except RunnerError as error:
                self.refusals.append(error)
            else:
                self.accepted.append(sample)
                return recipe
        return None

    def _sample(self, given: Given, recipe: Recipe, most_steps: int) -> Sample:
        text = self._own_text(given, recipe)
        steps: Steps = partial(_steps, self.specs, recipe, given, text, most_steps)
        steps = steps if given.names else _kept_if_small(steps)
        names = frozenset() if given.is_generated else given.names
        sample = Sample(_label(given, recipe, is_own=bool(text)), steps, names)
        return self.decoder.continuing(sample, recipe.seed) if self.decoder else sample

    def _own_text(self, given: Given, recipe: Recipe) -> Feed:
        """Return the tokens of a first step, unless they are given or have to stay random."""
        if self.writer is None or (name := self.writer.tokens.name) in given.names:
            return {}
        feed, tokens = given.load(), None
        with suppress(RunnerError):
            tokens = self.writer.write(feed, choose_shapes(self.specs, recipe, feed)[name], recipe)
        if tokens is None:
            self.writer = None
        return {} if tokens is None else {name: tokens}

    def _repeats(self, recipe: Recipe, tried: Sequence[Recipe], given: Given) -> bool:
        """Say whether a recipe differs from an earlier one only in what this model does not use."""
        feed = given.load()
        made = [spec for spec in self.specs if not spec.has_default and spec.name not in feed]
        has_integers = any(p.dtype.is_integer() and p.name not in recipe.flags for p in made)

        def outcome(each: Recipe) -> object:
            shapes = choose_shapes(self.specs, each, feed)
            return [shapes[p.name] for p in made], each.flags, each.plain if has_integers else None

        return outcome(recipe) in map(outcome, tried)


def _label(given: Given, recipe: Recipe, *, is_own: bool) -> str:
    seed = [] if given.names else [f"seed {recipe.seed}"]
    flags = [f"{name}={value:g}" for name, value in recipe.flags.items()]
    return ", ".join([given.label, *seed, *flags, *["its own text"] * is_own])
