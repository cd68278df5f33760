"""What a conversion replaces, removes and leaves alone."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.files.publication import Publication
from tests.runtimes.installed import require
from tests.support import dense_model, normal, run

posix = pytest.mark.skipif(os.name == "nt", reason="it needs POSIX permissions and links")
SPLIT = {"external_data": 20_000, "verify": False}
"""Each of the dense model's two weights gets a data file."""


def snapshot(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("has_xml", [False, True])
def test_a_bin_file_is_replaced_only_with_its_own_ir(tmp_path, has_xml):
    require("openvino")
    source, output = dense_model(tmp_path), tmp_path / "m.xml"
    (tmp_path / "m.bin").write_text("firmware")
    if has_xml:
        output.write_text("<?xml version='1.0'?><settings/>")
    before = snapshot(tmp_path)
    with pytest.raises(onnxfit.UsageError, match=r"m\.bin, which is not part of an earlier m\.xml"):
        onnxfit.convert(source, output, target="openvino")
    assert snapshot(tmp_path) == before
    (tmp_path / "m.bin").unlink()
    sizes = [
        onnxfit.convert(source, output, target="openvino", precision=each, verify=False)
        .files[1]
        .stat()
        .st_size
        for each in ("keep", "fp16")
    ]
    assert sizes[1] < 0.6 * sizes[0]


@pytest.mark.parametrize("keep", [shutil.move, shutil.copy, os.link])
def test_data_that_another_model_reads_is_neither_replaced_nor_removed(tmp_path, keep):
    source, feed = dense_model(tmp_path), {"x": normal(2, 64)}
    output = onnxfit.convert(source, **SPLIT).path
    keep(output, tmp_path / "kept.onnx")
    before = snapshot(tmp_path)
    with pytest.raises(onnxfit.UsageError, match=r"onnx_data, which kept\.onnx reads"):
        onnxfit.convert(source, output, precision="fp16", **SPLIT)
    assert snapshot(tmp_path) == before
    onnxfit.convert(source, output, precision="fp16", verify=False)
    np.testing.assert_array_equal(run(tmp_path / "kept.onnx", feed)[0], run(source, feed)[0])


def test_a_later_data_file_is_not_replaced_either(tmp_path):
    source = dense_model(tmp_path)
    (tmp_path / "out.onnx_data_1").write_text("notes")
    before = snapshot(tmp_path)
    with pytest.raises(onnxfit.UsageError, match=r"out\.onnx_data_1"):
        onnxfit.convert(source, tmp_path / "out.onnx", **SPLIT)
    assert snapshot(tmp_path) == before


def test_an_outputs_stale_data_goes_with_it(tmp_path):
    source, output = dense_model(tmp_path), tmp_path / "out" / "m.onnx"
    assert len(onnxfit.convert(source, output, **SPLIT).files) == 3
    (output.parent / "m.onnx_data_7").write_text("not one of its files")
    onnxfit.convert(source, output, precision="fp16", **SPLIT)
    assert snapshot(output.parent).keys() == {"m.onnx", "m.onnx_data", "m.onnx_data_7"}
    onnxfit.convert(source, output, verify=False)
    assert snapshot(output.parent).keys() == {"m.onnx", "m.onnx_data_7"}


def test_a_replaced_model_takes_along_no_file_that_is_not_named_after_it(tmp_path):
    source, output = dense_model(tmp_path), tmp_path / "out.onnx"
    onnx.save(onnx.load(source), output, save_as_external_data=True, location="shared.bin")
    onnxfit.convert(source, output, verify=False)
    assert (tmp_path / "shared.bin").exists()


@posix
def test_replacing_a_link_leaves_the_model_behind_it_whole(tmp_path):
    source, link = dense_model(tmp_path), tmp_path / "m.onnx"
    onnxfit.convert(source, tmp_path / "m.onnx.v1.onnx", **SPLIT)
    before = snapshot(tmp_path)
    link.symlink_to("m.onnx.v1.onnx")
    onnxfit.convert(source, link, precision="fp16", verify=False)
    assert before.items() <= snapshot(tmp_path).items()


@posix
def test_a_file_has_ordinary_permissions_or_those_of_the_one_it_replaces(tmp_path):
    source, output, page = dense_model(tmp_path), tmp_path / "new" / "m.onnx", tmp_path / "r.html"
    (tmp_path / "plain").mkdir()
    onnxfit.convert(source, output, verify=False, report=page)
    assert mode(output) == mode(page) == mode(source)
    assert mode(output.parent) == mode(tmp_path / "plain")
    output.chmod(0o600)
    page.chmod(0o664)
    os.utime(output, (0, 0))
    files = onnxfit.convert(source, output, report=page, **SPLIT).files
    assert [mode(file) for file in (*files, page)] == [0o600, 0o600, 0o600, 0o664]
    assert output.stat().st_mtime >= source.stat().st_mtime


def test_a_failed_job_leaves_no_folder_that_it_made(tmp_path):
    source = dense_model(tmp_path)
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    with pytest.raises(onnxfit.VerificationError):
        onnxfit.convert(source, tmp_path / "empty/a/b/m.onnx", precision="fp16", tolerance=1e-9)
    assert snapshot(tmp_path) == before


def test_no_model_is_written_without_its_report(tmp_path):
    source, page = dense_model(tmp_path), tmp_path / "r.html"
    with pytest.raises(onnxfit.UsageError, match="is a folder"):
        onnxfit.convert(source, report=page, progress=lambda _: page.mkdir(exist_ok=True))
    assert snapshot(tmp_path).keys() == {"model.onnx", "r.html"}


def test_our_own_output_is_known_behind_long_metadata(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    onnx.helper.set_model_props(model, {"onnxfit_version": "0", "vocabulary": "word " * 9000})
    onnx.save(model, tmp_path / "model.onnx")
    for _ in range(2):
        assert onnxfit.convert(tmp_path / "model.onnx", verify=False).path.name == "model_fit.onnx"


def test_a_default_name_spares_a_file_that_comes_meanwhile(tmp_path):
    source, theirs = dense_model(tmp_path), tmp_path / "model_fit.onnx"
    with pytest.raises(onnxfit.UsageError, match="not from onnxfit"):
        onnxfit.convert(source, verify=False, progress=lambda _: theirs.write_text("theirs"))
    assert theirs.read_text() == "theirs"


def test_several_models_are_published_together_or_not_at_all(tmp_path, monkeypatch):
    source, folder = dense_model(tmp_path), tmp_path / "out"
    paths = [folder / "a.onnx", folder / "inner" / "b.onnx"]
    for path in paths:
        onnxfit.convert(source, path, **SPLIT)
    before, replace, countdown = snapshot(folder), Path.replace, [0]

    def fail_once(old, new):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise PermissionError(13, "Permission denied", old, None, new)
        return replace(old, new)

    def publish():
        with Publication() as publication:
            for path in paths:
                draft = publication.draft(path)
                drafts = [draft, draft.with_name(f"{draft.name}_data")]
                for each in drafts:
                    each.write_text("new")
                publication.keep(path, drafts)
            publication.publish()

    monkeypatch.setattr(Path, "replace", fail_once)
    for countdown[0] in range(1, 11):  # Six files leave, and four arrive.
        with pytest.raises(onnxfit.OutputError, match="Permission denied; nothing was written"):
            publish()
        assert snapshot(folder) == before
    publish()
    names = ("a.onnx", "a.onnx_data", "inner/b.onnx", "inner/b.onnx_data")
    assert snapshot(folder) == {"inner": False, **dict.fromkeys(names, b"new")}
