"""A result as one self-contained HTML file. Everything from the model goes in as text."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from string import Template

from onnxfit.files.atomic import write_text
from onnxfit.report import words
from onnxfit.report.plots import error_plot, range_plot
from onnxfit.report.result import Result
from onnxfit.report.terminal import facts

_WEIGHT_HEADINGS = ("Weight", "Format", "Elements", "Error in its layer", "Rule", "Reason")


def write_page(result: Result, path: Path) -> None:
    write_text(path, render_page(result))


def render_page(result: Result) -> str:
    template = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    tolerance = min((record.tolerance for record in result.outputs), default=1e-2)
    passed = f"Checked ({result.evidence})" if result.evidence != "none" else "Not checked"
    return template.substitute(
        title=_text(Path(result.source).name),
        state=("good" if result.evidence != "none" else "unknown") if result.ok else "bad",
        verdict=passed if result.ok else words.count(len(result.problems), "problem"),
        subtitle=_text(f"{result.precision} for {result.target}, opset {result.opset}"),
        facts="".join(
            f"<dt>{_text(label)}</dt><dd>{_text(text)}</dd>" for label, text in facts(result)
        ),
        outputs=_outputs(result),
        range_plot=range_plot(result.nodes, result.precision),
        error_plot=error_plot(result.nodes, tolerance),
        nodes=_nodes(result),
        weights=_weights(result),
        command=_text(result.command),
        versions=_text(", ".join(f"{name} {number}" for name, number in result.versions.items())),
    )


def _outputs(result: Result) -> str:
    return _rows(
        (
            record.name,
            record.run,
            *map(words.error, (record.error, record.centred_error, record.channel_error)),
            "" if record.top1_agreement is None else f"{record.top1_agreement:.1%}",
            f"{record.tolerance:.2g}",
            f"matches, by {record.judged_by}" if record.ok else f"DIFFERS: {record.measure}",
        )
        for record in result.outputs
    )


def _nodes(result: Result) -> str:
    return _rows(
        (
            node.name,
            node.op_type,
            node.dtype,
            "" if node.peak is None else f"{node.peak:.3g}",
            "" if node.bound is None else f"{node.bound:.3g}",
            "" if node.error is None else words.error(node.error),
            node.rule,
            node.reason,
        )
        for node in result.nodes
    )


def _weights(result: Result) -> str:
    headings = "".join(f"<th>{each}</th>" for each in _WEIGHT_HEADINGS)
    rows = _rows(
        (
            record.name,
            record.format,
            f"{record.elements:,}",
            "" if record.error is None else words.error(record.error),
            record.rule,
            record.reason,
        )
        for record in result.weights
    )
    table = f'<table id="weights"><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table>'
    return f'<h2>Weights</h2><div class="scroll">{table}</div>' if rows else ""


def _rows(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows
    )


def _text(text: str) -> str:
    return escape(words.printable(text))
