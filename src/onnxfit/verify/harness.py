"""The place where models are run on a job's samples."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.graph.clone import clone
from onnxfit.graph.tensors import Array
from onnxfit.runtimes.background import one_ahead
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.runtimes.session import Feed, Session
from onnxfit.samples import Sample
from onnxfit.verify.answers import Answers, play
from onnxfit.verify.compare import is_float
from onnxfit.verify.decisions.find import Decisions, find_decisions
from onnxfit.verify.runnable import compute_recasts, cut_before, has_randomness, skip_transposes
from onnxfit.verify.simulate import simulate
from onnxfit.verify.unround import unround

Opened = AbstractContextManager[Session]
Edit = Callable[[ir.Model], object]

_POOLED = 32
_REMEMBERED_BYTES = 64 << 20


@dataclass(frozen=True)
class Subject:
    """A model, and one way to run it."""

    title: str
    model: ir.Model
    load: Callable[[ir.Model], Opened]
    """Loads a private copy of the model, which may have been given more inputs and outputs."""
    load_file: Callable[[], Opened] | None = None
    """Loads the written file itself."""
    transform: Edit | None = None
    """What makes a copy behave as this way of running should, before anything is added to it."""
    is_device: bool = False
    """Whether the target's own runtime does the arithmetic."""
    sums_narrow: bool = False
    """Whether it stands in for a device that sums in 16 bits."""
    is_thorough: bool = False
    """Whether decisions are looked into even where the outputs match. One way of running is."""

    def running(self, model: ir.Model) -> Subject:
        """Return the same way of running, for a model that is only in memory."""
        return replace(self, model=model, load_file=None)


class Memory:
    """What is known of the source, so that no later verdict of the job has to find it again."""

    def __init__(self) -> None:
        self.decisions: dict[tuple[ir.Model, bool], Decisions] = {}
        self.unrounded: dict[ir.Model, ir.Model] = {}
        self._runs: dict[Hashable, list[Feed]] = {}
        self._room = _REMEMBERED_BYTES

    def recall(self, key: Hashable, run: Callable[[], Iterable[Feed]]) -> list[Feed]:
        if key in self._runs:
            return self._runs[key]
        steps = list(run())
        size = sum(getattr(value, "nbytes", 0) for step in steps for value in step.values())
        if size <= self._room:
            self._runs[key], self._room = steps, self._room - size
        return steps


@dataclass(frozen=True)
class Harness:
    """A job's samples, the source's answers, and the float32 models that stand between."""

    runtime: OnnxRuntime
    original: ir.Model
    """The source as it was read, before any pass."""
    baseline: ir.Model
    """The model that results are planned from."""
    samples: Sequence[Sample]
    answers: Answers
    state: Mapping[str, str]
    tolerances: Mapping[str, float]
    """The user's, by output."""
    default_tolerance: float
    zero_points: Mapping[str, float] = field(default_factory=dict)
    """Of the outputs that are quantised numbers."""
    unrunnable: Collection[str] = ()
    """Nodes that nothing here runs."""
    fix_draws: Callable[[ir.Model, int], None] | None = None
    """If the source is random, what gives a copy the draws of that number."""
    logits: str | None = None
    """The output that scores the next token, if the model is a decoder."""
    make_exact: Edit | None = None
    """What a copy needs if this processor gets the source's integer products wrong."""
    unrounds: bool = False
    """Whether every model runs with its activations' quantisation taken out."""
    idle: Collection[str] = ()
    """The outputs whose answers prove nothing: they are empty, NaN or constant."""
    edges: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()
    """Samples that a search does not steer by."""
    memory: Memory = field(default_factory=Memory)

    @property
    def all_samples(self) -> list[Sample]:
        return [*self.samples, *self.edges, *self.held_out]

    @property
    def edits_models(self) -> bool:
        """Whether no file can run as it is."""
        return bool(self.fix_draws or self.unrunnable or self.unrounds)

    def samples_for(self, subject: Subject) -> Sequence[Sample]:
        """A device compiles anew for each shape, and its own sums show on the samples."""
        return self.samples if subject.is_device or subject.sums_narrow else self.all_samples

    def tolerance(self, output: str) -> float:
        return self.tolerances.get(output, self.default_tolerance)

    @cached_property
    def usual_sizes(self) -> Mapping[str, float]:
        """The root mean square of each output's finite elements, over the first samples."""
        totals: dict[str, Array] = {}
        for sample in [*self.samples[:_POOLED], *self.held_out]:
            for name, got in (pair for step in self.answers[sample].steps for pair in step.items()):
                if isinstance(got, np.ndarray) and is_float(got) and got.size:
                    some = np.ravel(got)[:: 1 + got.size // 4099].astype(float)
                    some = some[np.isfinite(some)]
                    totals[name] = totals.get(name, 0) + np.array([some @ some, some.size])
        return {name: math.sqrt(squares / n) for name, (squares, n) in totals.items() if n}

    @cached_property
    def decisions(self) -> Decisions:
        """Those of the original, as it is run."""
        known, way = self.memory.decisions, (self.original, self.unrounds)
        if way not in known:
            runs_edited = self.unrounds or self.unrunnable
            model = self.copy_of(self.on_cpu(self.original)) if runs_edited else self.original
            known.setdefault(way, find_decisions(model))
        return known[way]

    def on_cpu(
        self, model: ir.Model, title: str = "the float32 model", summarised: Sequence[str] = ()
    ) -> Subject:
        """Run a model on ONNX Runtime, node for node."""

        def load(copy: ir.Model) -> Opened:
            skip_transposes(copy)
            compute_recasts(copy, copy.graph)
            return self.runtime.load(copy, title=title, summarised=summarised)

        return Subject(title, model, load)

    def simulated(
        self, model: ir.Model, *, rounds_float32: bool = False, sums: bool = False
    ) -> Subject:
        """Run a model with its 16-bit rounding simulated, and with ``sums`` that of its sums."""
        plain = self.on_cpu(model, "the simulation")
        return Subject(
            plain.title,
            model,
            plain.load,
            transform=lambda copy: simulate(copy, rounds_float32=rounds_float32, sums=sums),
            sums_narrow=sums,
        )

    def copy_of(self, subject: Subject, draw: int = 0) -> ir.Model:
        """Return a runnable copy of a subject's model, to add inputs and outputs to."""
        model, known = subject.model, self.memory.unrounded
        # Unlike the others, the original never changes.
        if self.unrounds and model is self.original and not draw:
            copy = clone(known.get(model) or known.setdefault(model, self._runnable(model)))
        else:
            copy = self._runnable(model, draw)
        if subject.transform:
            subject.transform(copy)
        return copy

    def _runnable(self, model: ir.Model, draw: int = 0) -> ir.Model:
        copy = clone(model)
        if self.fix_draws:
            self.fix_draws(copy, draw)
        if self.unrunnable:
            cut_before(copy, self.unrunnable)
        if self.unrounds:
            unround(copy, keep=self.state)
        if self.make_exact:
            self.make_exact(copy)
        return copy

    def open(self, subject: Subject, copy: ir.Model | None = None) -> Player:
        """Prepare to run a subject as it is, or an edited copy of it."""
        if copy is None and subject.load_file and not self.edits_models:
            return Player(self, subject.load_file, subject.model)
        model = copy or self.copy_of(subject)
        return Player(self, lambda: subject.load(model), model)


class Player:
    """Runs one model on one sample after another, until its ``with`` block ends."""

    def __init__(self, harness: Harness, load: Callable[[], Opened], model: ir.Model) -> None:
        self._harness, self._load, self._inputs = harness, load, list(model.graph.inputs)
        self._has_seeds = harness.fix_draws is not None and has_randomness(model)
        self._session: Session | None = None
        self._cleanup = ExitStack()
        self._lock, self._has_ended = threading.Lock(), False

    def __enter__(self) -> Player:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        self._cleanup.close()

    def play(self, steps: Iterable[Feed]) -> Iterator[Feed]:
        """Yield the outputs at each step of a sample."""
        return play(self, self._inputs, iter(steps), self._harness.state)

    def each[T](
        self, work: Callable[[Sample], T], samples: Iterable[Sample], *, is_device: bool = False
    ) -> Iterator[tuple[Sample, T]]:
        """Do work that plays a sample, on two at a time unless a device runs them."""
        return ((s, work(s)) for s in samples) if is_device else one_ahead(work, samples)

    def run(self, feed: Feed) -> Feed:
        with ExitStack() as own:
            with self._lock:
                if self._has_ended:  # A sample that was ahead of a failure.
                    raise RunnerError("the model was closed")
                if self._has_seeds:  # Only a fresh session starts from its seeds.
                    session = own.enter_context(self._load())
                else:
                    session = self._session or self._cleanup.enter_context(self._load())
                    self._session = session
            return session.run(feed)
