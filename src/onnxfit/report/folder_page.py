"""A folder's result as one HTML file, which holds the page of each model."""

from html import escape
from pathlib import Path
from string import Template

from onnxfit.files.atomic import write_text
from onnxfit.report import words
from onnxfit.report.page import render_page
from onnxfit.report.result import Result
from onnxfit.report.together import FolderResult, heading, name_within, totals

_BODY = Template("""<style>
summary { padding: .5rem 0; cursor: pointer; overflow-wrap: anywhere; }
details { border-bottom: 1px solid var(--rule); }
iframe { width: 100%; height: 85vh; border: 0; }
</style>
<body>
<h1>$title</h1>
<p>$verdict <span class="quiet">$heading</span></p>
<dl>$facts</dl>
<h2>Models</h2>
$models
<h2>To do this again</h2>
<pre id="command">$command</pre>
</body>
</html>
""")


def write_folder_page(result: FolderResult, path: Path) -> None:
    head = Path(__file__).with_name("page.html").read_text("utf-8").partition("<body>")[0]
    title, sections = _text(Path(result.source).name), []
    for model in result.models:
        errors = [record.error for record in model.outputs]
        worst = f"largest error {words.error(max(errors))}" if errors else ""
        sections.append(
            f"<details><summary>{_verdict(model)} {_text(name_within(result, model))}"
            f' <span class="quiet">{worst}</span></summary>'
            f'<iframe srcdoc="{escape(render_page(model))}"></iframe></details>'
        )
    body = _BODY.substitute(
        title=title,
        verdict=_verdict(result),
        heading=_text(heading(result)),
        facts="".join(f"<dt>{_text(k)}</dt><dd>{_text(text)}</dd>" for k, text in totals(result)),
        models="\n".join(sections),
        command=_text(result.command),
    )
    write_text(path, Template(head).substitute(title=title) + body)


def _verdict(result: Result) -> str:
    if not result.ok:
        return f'<span class="verdict bad">{words.count(len(result.problems), "problem")}</span>'
    state = "unknown" if result.evidence == "none" else "good"
    return f'<span class="verdict {state}">{result.evidence}</span>'


def _text(text: str) -> str:
    return escape(words.printable(text))
