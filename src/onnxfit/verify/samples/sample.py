"""One set of inputs, as a way to get them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxfit.runtimes.session import Feed


@dataclass(frozen=True)
class Sample:
    """Inputs for one run from a fresh start."""

    label: str
    generated: bool
    """Whether none of the inputs came from the user."""
    steps: Callable[[], list[Feed]] = field(repr=False)
    """Loads or makes the feeds anew on each call. Only the first holds the state inputs."""
