"""The place where models are run on a job's samples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfit.graph.clone import clone
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.runtimes.session import Feed, Session
from onnxfit.verify.cases import Answers, play
from onnxfit.verify.samples import Sample
from onnxfit.verify.simulate import simulate
from onnxfit.verify.stand_ins import compute_recasts, cut_before, seed_randomness

Opened = AbstractContextManager[Session]
Edit = Callable[[ir.Model], object]


@dataclass(frozen=True)
class Subject:
    """A model, and one way to run it."""

    title: str
    model: ir.Model
    load: Callable[[ir.Model], Opened]
    """Loads a private copy of the model, which may have been given more ports."""
    load_file: Callable[[], Opened] | None = None
    """Loads the written file itself."""
    transform: Edit | None = None
    """What makes a copy behave as this way of running should, before anything is added to it."""
    is_device: bool = False
    """Whether the target's own runtime does the arithmetic."""

    def running(self, model: ir.Model) -> Subject:
        """Return the same way of running, for a model that is only in memory."""
        return replace(self, model=model, load_file=None)


@dataclass(frozen=True)
class Bench:
    """The float32 model that results are planned from, its samples, and the source's answers."""

    runtime: OnnxRuntime
    baseline: ir.Model
    samples: Sequence[Sample]
    answers: Answers
    state: Mapping[str, str]
    tolerances: Mapping[str, float]
    """The user's, by output."""
    default_tolerance: float
    zero_points: Mapping[str, int] = field(default_factory=dict)
    """Of the quantised outputs."""
    unrunnable: Collection[str] = ()
    """Nodes that nothing here runs."""
    is_random: bool = False

    def on_cpu(self, model: ir.Model, title: str = "the float32 model") -> Subject:
        """Run a model on ONNX Runtime, node for node."""

        def load(copy: ir.Model) -> Opened:
            compute_recasts(copy, copy.graph)
            return self.runtime.load(copy, title=title)

        return Subject(title, model, load)

    def simulated(self, model: ir.Model, *, rounds_float32: bool = False) -> Subject:
        """Run a model with its 16-bit rounding simulated."""
        plain = self.on_cpu(model, "the simulation")
        return Subject(
            plain.title,
            model,
            plain.load,
            transform=lambda copy: simulate(copy, rounds_float32=rounds_float32),
        )

    def copy_of(self, subject: Subject) -> ir.Model:
        """Return a runnable copy of a subject's model, to add ports to."""
        copy = clone(subject.model)
        if self.is_random:
            seed_randomness(copy)
        if self.unrunnable:
            cut_before(copy, self.unrunnable)
        if subject.transform:
            subject.transform(copy)
        return copy

    def open(self, subject: Subject, copy: ir.Model | None = None) -> Player:
        """Prepare to run a subject as it is, or an edited copy of it."""
        if copy is None and subject.load_file and not (self.is_random or self.unrunnable):
            return Player(self, subject.load_file, list(subject.model.graph.inputs))
        model = copy or self.copy_of(subject)
        return Player(self, lambda: subject.load(model), list(model.graph.inputs))


class Player:
    """Runs one model on one sample after another, until its ``with`` block ends."""

    def __init__(self, bench: Bench, load: Callable[[], Opened], inputs: list[ir.Value]) -> None:
        self._bench, self._load, self._inputs = bench, load, inputs
        self._opened: Opened | None = None

    def __enter__(self) -> Player:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def play(self, steps: Iterable[Feed]) -> Iterator[Feed]:
        """Yield the outputs at each step of a sample."""
        return play(self, self._inputs, iter(steps), self._bench.state)

    def run(self, feed: Feed) -> Feed:
        if self._bench.is_random:
            self._close()  # Only a fresh session starts its generators from their seeds.
        if self._opened is None:
            self._opened = self._load()
            self._session = self._opened.__enter__()
        return self._session.run(feed)

    def _close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.__exit__(None, None, None)
