"""What every runtime offers once it has loaded a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

Feed = dict[str, Any]
"""Values by name: arrays, or lists of them for sequences."""

Step = Callable[[Feed, Mapping[str, str]], Feed]
"""Runs a model once. The outputs that are fed back may be left out, and then need no feeding."""


class Session(Protocol):
    def run(self, feed: Feed) -> Feed:
        """Return every output by name."""


class ClosingSession(ABC):
    """A session that is freed on leaving its ``with`` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def run(self, feed: Feed) -> Feed: ...

    @abstractmethod
    def close(self) -> None: ...
