"""Wording that the terminal and the page share."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from onnxfit.options import listing
from onnxfit.report.result import Inputs, NodeRecord, OutputRecord

EVIDENCE = {
    "ran": "the file ran on the target's runtime and matched the source",
    "compiled": "the target's compiler accepted the file, and the simulation matched",
    "simulated": "the file fits the target's profile and matched the source, with any 16-bit"
    " rounding simulated",
    "partial": "it matched as far as it could be checked",
    "none": "nothing was compared",
}

_MEASURED = re.compile(r" \(.*?\)")


def printable(text: object) -> str:
    """Show control characters as escapes, so that a name can never drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def size(count: int, *, upwards: bool = False) -> str:
    unit = min(int(math.log10(max(count, 1)) // 3), 3)
    count += -count % (1000**unit // 10 or 1) if upwards else 0
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error(value: float) -> str:
    return "not comparable" if math.isinf(value) else f"{value:.1e}" if value else "0"


def output_line(record: OutputRecord) -> str:
    """Lead with the check that failed. Otherwise, lead with what a user would measure."""
    plain = f"error {error(record.error)}"
    if not record.ok and math.isinf(record.measured):
        what = "its shape or its finite elements differ"
        parts = [
            f"{record.measure} is not comparable, on {record.run} with {record.sample}: {what}"
        ]
    elif not record.ok and (record.measure != "error" or record.measured != record.error):
        allowed = f"{error(record.measured)} of {record.allowed:.2g} allowed"
        parts = [f"{record.measure} is {allowed}, on {record.run} with {record.sample}", plain]
    elif record.ok and not record.error <= record.tolerance < math.inf:
        parts = [f"{plain}, on {record.run}"]
    else:
        parts = [f"{plain} of {record.tolerance:.2g} allowed, on {record.run}"]
    if record.ok and record.measure == "divergence" and record.token_agreement is not None:
        limit = f" of {record.allowed:.2g} allowed" if record.allowed < math.inf else ""
        parts = [f"divergence {record.measured:.2g}{limit}, on {record.run}"]
        parts += [
            f"over {count(record.tokens, 'token')}, top-1 {record.token_agreement:.1%}",
            plain,
        ]
    elif record.token_agreement is not None and record.divergence is not None:
        parts.append(
            f"over {count(record.tokens, 'token')}, top-1 {record.token_agreement:.1%}"
            f" and divergence {record.divergence:.2g}"
        )
    elif record.top1_agreement is not None and not record.is_state:
        parts.append(f"top-1 {record.top1_agreement:.1%}")
    if record.choices_differing:
        parts.append(f"{record.choices_differing:.2%} of the choices differ")
    if record.ok and record.judged_by != "its values":
        parts.append(f"judged by {record.judged_by}")
    return "; ".join(parts)


def inputs_line(inputs: Inputs) -> str:
    origin = "of yours" if inputs.origin == "user" else "generated (--data gives your own)"
    line = f"{count(len(inputs.samples), 'sample')} {origin}"
    line += f"; also {listing(inputs.edges)}" if inputs.edges else ""
    return f"{line}; ranges also cover {listing(inputs.probes)}" if inputs.probes else line


def unmeasured(reason: str) -> str:
    return _MEASURED.sub("", reason)


def wide_reasons(nodes: Sequence[NodeRecord]) -> list[tuple[str, Counter[str]]]:
    """Group the float32 nodes by reason, the commonest first. Measured figures are left out."""
    groups: dict[str, Counter[str]] = {}
    for node in nodes:
        if node.dtype == "float32" and node.reason:
            reason = f"{unmeasured(node.reason)} [{node.rule}]"
            groups.setdefault(reason, Counter())[node.op_type] += 1
    return sorted(groups.items(), key=lambda group: -group[1].total())
