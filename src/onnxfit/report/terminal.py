"""A result as a few lines of text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from onnxfit.options import listing
from onnxfit.report import words
from onnxfit.report.result import OutputRecord, Problem, Result

_MOST_OUTPUTS, _MOST_REASONS = 6, 6


def summarise_conversion(result: Result) -> str:
    heading = f"Wrote {listing([str(file) for file in result.files])}"
    kind = f"{result.precision} for {result.target}, opset {result.opset}"
    return _table(f"{heading} ({kind})", facts(result))


def summarise_check(result: Result) -> str:
    found = words.count(len(result.problems), "problem") if result.problems else "no problem"
    heading = f"{result.source} has {found} on {result.target}"
    return _table(heading, facts(result))


def facts(result: Result) -> list[tuple[str, str]]:
    """Return the summary as lines under labels. A label that repeats is given once."""
    rows = [*_problems(result.problems), *_gains(result), *_wide(result), *_evidence(result)]
    labels = ["", *(label for label, _ in rows)]
    return [(label * (label != labels[index]), text) for index, (label, text) in enumerate(rows)]


def _table(heading: str, rows: Sequence[tuple[str, str]]) -> str:
    lines = [heading, *(f"  {label:<10}{text}" for label, text in rows)]
    return "\n".join(map(words.printable, lines))


def _gains(result: Result) -> Iterator[tuple[str, str]]:
    if result.source_bytes and result.result_bytes:
        before, after = result.source_bytes, result.result_bytes
        yield "size", f"{words.size(before)} -> {words.size(after)} ({after / before:.0%})"
    if result.narrow_share is not None:
        about = "about " if result.evidence == "none" else ""
        yield "16-bit", f"{about}{math.floor(result.narrow_share * 100)}% of the multiplying"


def _wide(result: Result) -> Iterator[tuple[str, str]]:
    groups = words.wide_reasons(result.nodes)
    for reason, kinds in groups[:_MOST_REASONS]:
        commonest = [kind for kind, _ in kinds.most_common()]
        yield "float32", f"{words.count(kinds.total(), 'node')} ({listing(commonest, 3)}): {reason}"
    if rest := sum(kinds.total() for _, kinds in groups[_MOST_REASONS:]):
        yield "float32", f"{rest} more for other reasons; --report or --json lists them all"


def _problems(problems: Sequence[Problem]) -> Iterator[tuple[str, str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for problem in problems:
        groups.setdefault((problem.cause, problem.fix), []).append(problem.node)
    for (cause, fix), nodes in groups.items():
        yield "problem", f"{listing(nodes, len(nodes))}: {cause}" if any(nodes) else cause
        yield "  fix", fix


def _evidence(result: Result) -> Iterator[tuple[str, str]]:
    worst: dict[str, OutputRecord] = {}
    for record in result.outputs:
        if record.name not in worst or _badness(record) > _badness(worst[record.name]):
            worst[record.name] = record
    shown = sorted(worst.values(), key=_badness, reverse=True)
    for record in shown[:_MOST_OUTPUTS]:
        yield "output", f"{record.name}: {words.output_line(record)}"
    if len(shown) > _MOST_OUTPUTS:
        yield "output", f"{len(shown) - _MOST_OUTPUTS} more, none of them worse"
    if result.inputs.samples:
        yield "inputs", words.inputs_line(result.inputs)
    if result.inputs.branches_never_run:
        yield "never ran", listing(result.inputs.branches_never_run, 3)
    if result.ok:
        yield "evidence", f"{result.evidence}: {words.EVIDENCE[result.evidence]}"
    yield from (("note", note) for note in result.notes)


def _badness(record: OutputRecord) -> tuple[bool, float]:
    return not record.ok, record.error / record.tolerance
