"""The untouched source on its own runtime, which every result is compared with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from onnxfit.runtimes.session import Feed

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The relative error that is allowed by default, by the coarsest type that is computed in."""


@dataclass(frozen=True)
class Expected:
    """What the source gives for one sample, under the imported model's output names."""

    steps: Sequence[Feed]
    """The outputs at each step. Hidden state that the runtime does not show is left out."""

    tolerance: Mapping[str, float] = field(default_factory=dict)
    """For a quantised source, the relative error that its runtime's own spread justifies."""

    alternatives: Sequence[Sequence[Feed]] = ()
    """Equally right ``steps`` from the runtime's other kernels. The nearest one counts."""

    proven: bool = False
    """Whether the import was also checked layer by layer, on values that moved. Then an output
    that never moves does not weaken the evidence."""


class Reference(Protocol):
    def run(self, steps: Sequence[Feed]) -> Expected:
        """Run one sample from a fresh start; a model with no state gets one step.

        Feeds use the imported model's input names, and leave out the state ports that the importer
        added. Raises ``RunnerError`` if the source does not run on this sample, and
        ``VerificationError`` if a check layer by layer finds the import wrong.
        """

    def versions(self) -> Mapping[str, str]:
        """Return the packages that ran the source, by name."""
