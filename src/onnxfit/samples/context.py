"""What surrounds a model, and makes its samples more like real ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxfit.runtimes.session import Step
from onnxfit.samples.given.conform import Given
from onnxfit.samples.given.processors import Processors
from onnxfit.samples.given.records import Ledger


@dataclass(frozen=True)
class Context:
    models: Sequence[Path] = ()
    """The source's file, and that of a model that is checked against it."""
    processors: Processors | None = None
    ledger: Ledger = field(default_factory=Ledger)
    shares_data: bool = False
    """Whether ``--data`` is for other models too. Then whoever runs them settles the ledger."""
    run: Step | None = None
    """Runs the source for one step, so that a decoder can write its own text."""
    upstream: Callable[[], Sequence[Given]] = tuple
    """Returns what the model before this one hands on, as an encoder does to its decoder."""
