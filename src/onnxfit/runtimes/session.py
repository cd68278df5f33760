"""What every runtime offers once it has loaded a model."""

from __future__ import annotations

from typing import Any, Protocol

Feed = dict[str, Any]
"""Values by name: arrays, or lists of them for sequences."""


class Session(Protocol):
    def run(self, feed: Feed) -> Feed:
        """Return every output by name."""
