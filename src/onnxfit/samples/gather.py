"""Choosing the samples of a job, by trying them on the source."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfit.errors import InputError, RunnerError, VerificationError
from onnxfit.graph.scopes import fed_inputs
from onnxfit.options import Options, listing
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.feeds import Recipe, choose_shapes, make_steps
from onnxfit.samples.generated.recipes import Recipes, branches
from onnxfit.samples.given.conform import Given, given_samples
from onnxfit.samples.given.images import Normalization
from onnxfit.samples.given.sample_files import find_records
from onnxfit.samples.inputs import Extent, InputSpec, read_inputs
from onnxfit.samples.io_change import IoChange
from onnxfit.samples.sample import Sample

Attempt = Callable[[Sample], None]
Flags = Mapping[str, float]

_NOTHING = Given("generated", frozenset(), dict)


def gather_samples(
    model: ir.Model,
    options: Options,
    state: Mapping[str, str],
    attempt: Attempt,
    changes: Mapping[str, IoChange] | None = None,
) -> list[Sample]:
    """Return the user's samples, or else a few generated ones that the source accepts.

    ``attempt`` runs the source on a sample and raises ``RunnerError`` if that is refused. It has
    succeeded exactly once on each sample that is returned, and on no other. The user's arrays
    may be in the form that a port has now, or had before its ``changes``.
    """
    image = None if options.image is None else Normalization.parse(options.image)
    ports = read_inputs(model, options, state)
    ports = [replace(port, change=(changes or {}).get(port.name, port.change)) for port in ports]
    search = _Search(model, ports, attempt)
    if records := find_records(options.data, fed_inputs(model.graph)):
        # Read every file before running any, so that a bad one is found at once.
        search.complete(list(given_samples(records, search.ports, image)))
    else:
        search.generate()
    return search.accepted


def _steps(ports: Sequence[InputSpec], recipe: Recipe, given: Given) -> list[Feed]:
    return make_steps(ports, recipe, given.load())


class _Search:
    def __init__(self, model: ir.Model, ports: Sequence[InputSpec], attempt: Attempt) -> None:
        self.ports, self.attempt = ports, attempt
        self.accepted: list[Sample] = []
        self.refusals: list[RunnerError] = []
        self.recipes = Recipes(model, ports)

    def generate(self) -> None:
        """Take every branch that runs, and vary the sizes from one sample to the next."""
        settings = branches(self.ports, _NOTHING.names)
        accepted: Recipe | None = None
        for flags in settings:
            accepted = self._generate_one(flags, accepted) or accepted
        if accepted is None:
            raise VerificationError(self._none_runs())
        if len(self.accepted) == 1 and not all(port.has_default for port in self.ports):
            self._first_that_runs(_NOTHING, self.recipes.variations(accepted, accepted.flags))

    def _none_runs(self) -> str:
        needed = [str(port) for port in self.ports if not (port.has_default or port.is_state)]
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
        """Run each of the user's samples, with the flags that it leaves out set in turn."""
        untaken: list[tuple[Given, Flags]] = []
        for index, given in enumerate(samples):
            settings = branches(self.ports, given.names)
            if not index:
                untaken = [(given, flags) for flags in settings if flags]
            turn = index % len(settings)
            self.refusals = []
            recipes = self._completions(given, settings[turn:] + settings[:turn])
            if (recipe := self._first_that_runs(given, recipes)) is None:
                raise InputError(self._refusal(given))
            untaken = [each for each in untaken if each[1] != recipe.flags]
        for given, flags in untaken:
            # The user's sizes may suit one branch only, as a window suits one sample rate.
            if not self._first_that_runs(given, self._completions(given, [flags])):
                self._generate_one(flags, None)

    def _completions(self, given: Given, settings: Sequence[Flags]) -> Iterator[Recipe]:
        if all(port.has_default or port.name in given.names for port in self.ports):
            return iter([Recipe(dict.fromkeys(Extent, 1))])
        return itertools.chain.from_iterable(map(self.recipes.candidates, settings))

    def _refusal(self, given: Given) -> str:
        made = [p.name for p in self.ports if not p.has_default and p.name not in given.names]
        beside = f", with {listing(made)} generated" if made else ""
        return f"the source does not run on the sample {given.label}{beside}: {self.refusals[0]}"

    def _first_that_runs(self, given: Given, recipes: Iterable[Recipe]) -> Recipe | None:
        """Attempt each distinct recipe until one runs, and keep its sample."""
        tried: list[Recipe] = []
        for recipe in recipes:
            if tried and self._repeats(recipe, tried, given):
                continue
            tried.append(recipe)
            seeded = replace(recipe, seed=len(self.accepted))
            steps = partial(_steps, self.ports, seeded, given)
            sample = Sample(_label(given, seeded), steps, given.names)
            try:
                self.attempt(sample)
            except RunnerError as error:
                self.refusals.append(error)
            else:
                self.accepted.append(sample)
                return recipe
        return None

    def _repeats(self, recipe: Recipe, tried: Sequence[Recipe], given: Given) -> bool:
        """Say whether a recipe differs from an earlier one only in what this model does not use."""
        feed = given.load()
        made = [port for port in self.ports if not port.has_default and port.name not in feed]
        has_integers = any(p.dtype.is_integer() and p.name not in recipe.flags for p in made)

        def outcome(each: Recipe) -> object:
            shapes = choose_shapes(self.ports, each, feed)
            return [shapes[p.name] for p in made], each.flags, each.plain if has_integers else None

        return outcome(recipe) in map(outcome, tried)


def _label(given: Given, recipe: Recipe) -> str:
    seed = [] if given.names else [f"seed {recipe.seed}"]
    flags = [f"{name}={value:g}" for name, value in recipe.flags.items()]
    return ", ".join([given.label, *seed, *flags])
