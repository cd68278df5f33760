"""A result as a few lines of text."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from onnxfit.options import listing
from onnxfit.report import words
from onnxfit.report.result import OutputRecord, Problem, Result

_MOST_OUTPUTS, _MOST_REASONS, _MOST_NODES, _MOST_PROBLEMS = 6, 6, 8, 12
_FIGURE = re.compile(r"(?<![\w'./])\d[\d.,]*(?:e[-+]\d+)?%?")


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
    rows = [*_problems(result.problems), *_loss(result), *_gains(result), *_weights(result)]
    rows += [*_wide(result), *_evidence(result)]
    labels = ["", *(label for label, _ in rows)]
    return [(label * (label != labels[index]), text) for index, (label, text) in enumerate(rows)]


def _table(heading: str, rows: Sequence[tuple[str, str]]) -> str:
    lines = [heading, *(f"  {label:<10}{text}" for label, text in rows)]
    return "\n".join(map(words.printable, lines))


def _loss(result: Result) -> Iterator[tuple[str, str]]:
    if result.ok and any(record.format != "float" for record in result.weights):
        main = [record for record in result.outputs if not record.is_state] or result.outputs
        if worst := max(main, key=_badness, default=None):
            yield "loss", f"{worst.name}: {words.output_line(worst)}"
        else:
            yield "loss", "not measured"


def _weights(result: Result) -> Iterator[tuple[str, str]]:
    groups: dict[tuple[str, str], list[int]] = {}
    for record in result.weights:
        reason = f"{words.unmeasured(record.reason)} [{record.rule}]"
        groups.setdefault((record.format, reason), []).append(record.elements)
    total = sum(record.elements for record in result.weights)
    for (format, reason), sizes in sorted(groups.items(), key=lambda group: -sum(group[1])):
        share = f"{sum(sizes) / total:.1%} in {format}"
        yield "weights", f"{share} ({words.count(len(sizes), 'tensor')}): {reason}"


def _gains(result: Result) -> Iterator[tuple[str, str]]:
    if result.source_bytes and result.result_bytes:
        before, after = result.source_bytes, result.result_bytes
        yield "size", f"{words.size(before)} -> {words.size(after)} ({after / before:.0%})"
    if result.narrow_share is not None:
        about = "about " if result.evidence == "none" else ""
        proved = math.floor((result.proved_share or 0) * 100)
        safety = f"; {proved}% of those proved unable to overflow" if result.narrow_share else ""
        yield "16-bit", f"{about}{math.floor(result.narrow_share * 100)}% of MACs{safety}"


def _wide(result: Result) -> Iterator[tuple[str, str]]:
    groups = words.wide_reasons(result.nodes)
    for reason, kinds in groups[:_MOST_REASONS]:
        commonest = [kind for kind, _ in kinds.most_common()]
        yield "float32", f"{words.count(kinds.total(), 'node')} ({listing(commonest, 3)}): {reason}"
    if rest := sum(kinds.total() for _, kinds in groups[_MOST_REASONS:]):
        yield "float32", f"{rest} more for other reasons; --report or --json lists them all"


def _problems(problems: Sequence[Problem]) -> Iterator[tuple[str, str]]:
    """Group problems that differ only in their figures, and give a fix that repeats once."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((_FIGURE.sub("", problem.cause), problem.fix), []).append(problem)
    shown = list(groups.values())[:_MOST_PROBLEMS]
    for group, following in itertools.zip_longest(shown, shown[1:]):
        first, nodes = group[0], [problem.node for problem in group]
        yield (
            "problem",
            f"{listing(nodes, _MOST_NODES)}: {first.cause}" if any(nodes) else first.cause,
        )
        if not following or following[0].fix != first.fix:
            yield "  fix", first.fix
    if rest := len(problems) - sum(map(len, shown)):
        yield "problem", f"{rest} more; --json lists them all"


def _evidence(result: Result) -> Iterator[tuple[str, str]]:
    runs: dict[str, list[OutputRecord]] = {}
    for record in result.outputs:
        runs.setdefault(record.name, []).append(record)
    worst = [max(records, key=_badness) for records in runs.values()]
    worst.sort(key=lambda record: (not record.is_state, _badness(record)), reverse=True)
    main = sum(not record.is_state for record in worst)
    shown = worst[: min(main + 1, _MOST_OUTPUTS)]
    for record in shown:
        line = f"{record.name}: {words.output_line(record)}"
        yield from [("output", line)] if ("loss", line) not in _loss(result) else ()
        # A quantised model's direct error says little without the tight check beside it.
        tight = min(runs[record.name], key=lambda other: other.tolerance)
        if record.ok and tight.tolerance < record.tolerance and not record.is_state:
            yield "output", f"{record.name}: {words.output_line(tight)}"
    if rest := worst[len(shown) :]:
        other = max(rest, key=_badness)
        yield "output", f"{len(rest)} more; the worst is {other.name}: {words.output_line(other)}"
    if result.inputs.samples:
        yield "inputs", words.inputs_line(result.inputs)
    if result.inputs.branches_never_run:
        yield "never ran", listing(result.inputs.branches_never_run, 3)
    if result.ok:
        yield "evidence", f"{result.evidence}: {words.EVIDENCE[result.evidence]}"
    if result.device_share is not None:
        yield "device", f"ran {math.floor(result.device_share * 100)}% of the nodes"
    yield from (("note", note) for note in result.notes)


def _badness(record: OutputRecord) -> tuple[bool, float]:
    return not record.ok, record.error
