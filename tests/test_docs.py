import re
import runpy
import shlex
from pathlib import Path

import pytest

from onnxfit.arguments import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python-api.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/make_model.py")["main"](Path("model.onnx"))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    assert len(list(tmp_path.glob("*.onnx"))) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"^onnxfit (.*)", block.replace("\\\n", " "), re.MULTILINE):
            assert build_parser().parse_args(shlex.split(line.split(" > ")[0], comments=True)).verb
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]


def test_every_flag_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["convert", "--help"])
    flags = set(re.findall(r"--[a-z0-9-]+(?<!-)\b", capsys.readouterr().out)) - {"--help"}
    manual = (ROOT / "docs/options.md").read_text("utf-8")
    assert not {flag for flag in flags if flag not in manual}
