"""Which of the source's answers could show a fault. NaN, no rows and a constant could not."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.graph.names import name_of
from onnxfit.samples import Sample
from onnxfit.verify.compare import is_float, measure
from onnxfit.verify.harness import Harness


class _Variety:
    """What one output has shown."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._questions: set[bytes] = set()
        self._has_content = False

    def add(self, value: Any, question: bytes = b"") -> None:
        """``question`` tells one feed from another."""
        if (picks := _picks(value)).size and not (is_float(picks) and not np.isfinite(picks).any()):
            self._digests.add(_digest(value))
            self._questions.add(question)
            is_number = picks.size == 1 and is_float(picks) and picks[0] not in (0, 1)
            self._has_content |= is_number or bool((picks != picks[0]).any())

    @property
    def is_informative(self) -> bool:
        """One answer to one question counts if it has content, and one answer to several never."""
        return len(self._digests) > 1 or (self._has_content and len(self._questions) == 1)


def is_informative(answers: Sequence[Any]) -> bool:
    """Say whether answers show anything, once the decisions before them have been compared."""
    variety = _Variety()
    for answer in answers:
        variety.add(answer)
    is_count = all(picks.size == 1 and 0 < picks[0] < np.inf for picks in map(_picks, answers))
    return variety.is_informative or is_count


def idle_outputs(harness: Harness) -> set[str]:
    """Return the outputs that depend on the inputs, and that the samples do not move."""
    varieties: dict[str, _Variety] = {}
    for sample in harness.samples:
        for feed, outputs in zip(sample.steps(), harness.answers[sample].steps, strict=True):
            question = _digest(feed)
            for name, value in outputs.items():
                varieties.setdefault(name, _Variety()).add(value, question)
    idle = {name for name, variety in varieties.items() if not variety.is_informative}
    hidden = {
        name_of(output) for output in harness.original.graph.outputs if 0 in (output.shape or ())
    }
    return idle and idle - harness.decisions.constant - hidden


def borrow_answers(harness: Harness, sample: Sample) -> None:
    """Let the import answer where the source's runtime cannot, so that all later steps are checked.

    No two runtimes draw the same random numbers. But a draw may not matter, as in a dropout that is
    switched off, and a second draw tells.
    """
    expected = harness.answers[sample]
    outputs = [name_of(p) for p in harness.original.graph.outputs if p.name not in harness.state]
    missing = [name for name in outputs if name not in expected.steps[0]]
    if not (missing or harness.fix_draws):
        return
    subject, runs = harness.on_cpu(harness.original, "the import"), []
    for draw in range(2 if harness.fix_draws else 1):
        with harness.open(subject, harness.copy_of(subject, draw)) as player:
            runs.append(list(player.play(sample.steps())))
    drawn = [
        name
        for name in expected.steps[0]
        if any(measure(a[name], b[name]).error for a, b in zip(runs[0], runs[-1], strict=True))
    ]
    borrowed = [*missing, *drawn]
    steps = [
        {**theirs, **{name: ours[name] for name in borrowed}}
        for theirs, ours in zip(expected.steps, runs[0], strict=True)
    ]
    harness.answers[sample] = replace(expected, steps=steps, borrowed=borrowed)


def _picks(value: Any) -> Any:
    """Return a value's elements in a row."""
    if isinstance(value, dict | list):
        parts = list(map(_picks, value.values() if isinstance(value, dict) else value))
        is_alike = len({part.dtype for part in parts}) == 1
        return np.concatenate(parts) if is_alike else np.frombuffer(_digest(value), np.uint8)
    return np.ravel([] if value is None else value)


def _digest(value: Any) -> bytes:
    digest = hashlib.blake2b()
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            digest.update(_digest(each))
    else:
        flat = _picks(value)
        # A large tensor of floats differs everywhere or nowhere, but for specks in a mask.
        some = flat[:: flat.size // 65537 | 1] if is_float(flat) else flat
        digest.update(repr(some.tolist()).encode() if flat.dtype == object else some.tobytes())
        digest.update(repr(np.shape(value)).encode())
    return digest.digest()
