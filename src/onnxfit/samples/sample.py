"""One set of inputs, as a way to get them."""

from __future__ import annotations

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

    @property
    def generated(self) -> bool:
        return not self.given
