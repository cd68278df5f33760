import json
import subprocess
import sys

import pytest

from onnxfit.options import Options
from onnxfit.report.command import command_line, join_for_windows


@pytest.mark.parametrize(
    "path", [r"C:\models\a.onnx", "my models\\", "a&echo b", "it's (1);^2.onnx", "a,b|c>d", "模型"]
)
def test_the_shell_hands_back_the_words(tmp_path, path):
    (script := tmp_path / "words.py").write_text("import json, sys; print(json.dumps(sys.argv))")
    line = command_line("convert", path, Options.from_keywords({"shape": {"x": (1, 3)}}))
    printed = subprocess.check_output(f'"{sys.executable}" "{script}" {line}', shell=True)
    assert json.loads(printed)[1:] == ["onnxfit", "convert", path, "--shape", "x=1,3"]


def test_windows_quotes_only_what_needs_it():
    words = ["onnxfit", r"C:\m\a.onnx", "-o", r"D:\my models\b.onnx"]
    assert join_for_windows(words) == r'onnxfit C:\m\a.onnx -o "D:\my models\b.onnx"'


@pytest.mark.parametrize(
    ("word", "quoted"),
    [("$(x)'s", "'$(x)''s'"), ("%PATH%", "'%PATH%'"), ('"\u2019', "'\"\u2019\u2019'")],
)
def test_what_double_quotes_would_expand_is_quoted_for_powershell(word, quoted):
    assert join_for_windows(["onnxfit", word]) == f"& 'onnxfit' {quoted}"
