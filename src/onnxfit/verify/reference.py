"""The untouched source on its own runtime, which every result is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from onnxfit.runtimes.session import Feed
from onnxfit.samples.io_change import IoChange

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The relative error that is allowed by default, by the coarsest type that is computed in."""


@dataclass(frozen=True)
class Expected:
    """What the source gives for one sample, under the imported model's output names."""

    steps: Sequence[Feed]
    """The outputs at each step. Hidden state that the runtime does not show is left out."""

    alternatives: Sequence[Sequence[Feed]] = ()
    """Equally right ``steps`` from the runtime's other kernels. The nearest one counts."""

    borrowed: Sequence[str] = ()
    """The outputs that the import answered, since the source's runtime could not."""


class Reference(Protocol):
    def run(self, steps: Sequence[Feed]) -> Expected:
        """Run one sample from a fresh start; a model with no state gets one step.

        Feeds use the imported model's input names, and leave out the state inputs that the importer
        added. Raises ``RunnerError`` if the source does not run on this sample.
        """

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        """Hold each layer of the import to the source's, on the source's own values.

        Say whether that could be done, on values that moved. A wrong layer raises
        ``VerificationError``.
        """

    def versions(self) -> Mapping[str, str]:
        """Return the packages that ran the source, by name."""


@runtime_checkable
class Stepping(Protocol):
    """A reference that can keep a model's state to itself, which saves two copies at each step."""

    def step(self, feed: Feed, carried: Mapping[str, str]) -> Feed:
        """Run one step. ``carried`` outputs that it leaves out are those inputs of the next."""


@dataclass(frozen=True)
class ChangedReference:
    """The source, seen through the result's inputs and outputs."""

    inner: Reference
    changes: Mapping[str, IoChange]

    def run(self, steps: Sequence[Feed]) -> Expected:
        same = IoChange()

        def seen(outputs: Sequence[Feed]) -> list[Feed]:
            return [
                {k: self.changes.get(k, same).from_source(v) for k, v in f.items()} for f in outputs
            ]

        expected = self.inner.run(self._fed(steps))
        alternatives = [seen(other) for other in expected.alternatives]
        return replace(expected, steps=seen(expected.steps), alternatives=alternatives)

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        return self.inner.check_layers(self._fed(steps))

    def _fed(self, steps: Sequence[Feed]) -> list[Feed]:
        same = IoChange()
        return [{k: self.changes.get(k, same).to_source(v) for k, v in f.items()} for f in steps]

    def versions(self) -> Mapping[str, str]:
        return self.inner.versions()
