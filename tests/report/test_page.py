import os
import re
import subprocess

import onnx
import pytest

import onnxfit
from tests.runtimes import installed
from tests.support import dense_model

HOSTILE = '</td><script>document.title="owned"</script><img src=x onerror="document.title=`owned`">'
TYPE_IN_THE_FILTER = """<script>
filter.value = "matmul second";
filter.dispatchEvent(new Event("input"));
</script>"""


def rendered(page, folder):
    """Return the page as Chromium has it after its scripts ran."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [installed.chromium(), *flags, "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.fixture
def page(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    model.graph.node[1].name = HOSTILE
    onnx.save(model, tmp_path / "model.onnx")
    onnxfit.convert(tmp_path / "model.onnx", precision="fp16", report=tmp_path / "report.html")
    return tmp_path / "report.html"


def test_the_page_is_whole_by_itself(page):
    text = page.read_text("utf-8")
    assert text.count("<svg") == 2
    assert text.count("<circle") == 8
    assert "--precision fp16" in text
    assert not re.search(r"https?:|<link|<img|@import", text)


def test_names_stay_text_and_the_filter_works_in_a_browser(page, tmp_path):
    page.write_text(
        page.read_text("utf-8").replace("</body>", f"{TYPE_IN_THE_FILTER}</body>"), "utf-8"
    )
    dom = rendered(page, tmp_path)
    assert "<title>model.onnx: onnxfit report</title>" in dom
    assert "&lt;script&gt;document.title" in dom
    assert ">1 of 3<" in dom
    assert dom.count("<tr hidden") == 2


def test_a_failure_is_reported_too(tmp_path):
    page = tmp_path / "report.html"
    with pytest.raises(onnxfit.VerificationError):
        onnxfit.convert(dense_model(tmp_path), precision="fp16", tolerance=1e-7, report=page)
    assert "verdict bad" in page.read_text("utf-8")
    assert "first value that diverges" in page.read_text("utf-8")
