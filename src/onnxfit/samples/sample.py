"""One set of inputs, as a way to get them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxfit.runtimes.session import Feed


@dataclass(frozen=True)
class Sample:
    """Inputs for one run from a fresh start."""

    label: str
    steps: Callable[[], list[Feed]] = field(repr=False)
    """Loads or makes the feeds anew on each call. Only the first holds the state inputs."""
    given: frozenset[str] = frozenset()
    """The inputs that came from the user."""
    follow: Callable[[int, Feed, Feed], None] | None = field(default=None, repr=False)
    """Is shown a later step's number and feed, and the source's outputs at the step before.

    It may then change that step, once and for good, as a decoder chooses its next token.
    """

    @property
    def generated(self) -> bool:
        return not self.given
