import gzip
import io
import shutil
import tarfile
import zipfile

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.files import archives

MODEL = onnx.parser.parse_model(
    """<ir_version: 8, opset_import: ["": 17]>
    doubled (float[N, 2] x) => (float[N, 2] y) <float two = {2}> { y = Mul(x, two) }"""
)
CONTENT = MODEL.SerializeToString()


def tar_of(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def zip_of(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def assert_converts(source):
    result = onnxfit.convert(source, source.with_name("out.onnx"))
    assert [node.op_type for node in onnx.load(result.path).graph.node] == ["Mul"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_the_one_model_among_other_files_converts(tmp_path, kind):
    (folder := tmp_path / "packed" / "zoo").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(CONTENT)
    (folder / "._model.onnx").write_bytes(b"\0\5\26\7")
    (folder / "labels.pbtxt").write_text("item { id: 1 }")
    sample = onnx.numpy_helper.from_array(np.ones((1, 2), np.float32), "x")
    (folder / "input_0.pb").write_bytes(sample.SerializeToString())
    assert_converts(tmp_path / shutil.make_archive(tmp_path / "model", kind, folder.parent))


def test_a_compressed_file_converts(tmp_path):
    (path := tmp_path / "model.onnx.gz").write_bytes(gzip.compress(CONTENT))
    assert_converts(path)


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.onnx": CONTENT, "b/c.onnx": CONTENT}, "several models.*a.onnx.*b/c.onnx"),
        ({"README": b"hello", "labels.txt": b"cat"}, "no model, only .*README"),
        ({"../out.onnx": CONTENT}, "points outside"),
        ({"a\\..\\..\\out.onnx": CONTENT}, "points outside"),
        ({"C:out.onnx": CONTENT}, "points outside"),
    ],
)
def test_an_archive_without_one_model_of_its_own_is_refused(tmp_path, pack, files, cause):
    with pytest.raises(onnxfit.InputError, match=cause):
        onnxfit.convert(pack(tmp_path / "packed", files))


def test_a_link_is_not_followed(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    with tarfile.open(path := tmp_path / "packed.tar", "w") as tar:
        link = tarfile.TarInfo("inner")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("inner/file"), io.BytesIO())
    archives.unpack(path, tmp_path / "unpacked")
    assert not list(outside.iterdir())
    assert (tmp_path / "unpacked" / "inner" / "file").is_file()


@pytest.mark.parametrize("kind", ["tar", "zip", "gzip"])
def test_what_grows_past_the_limit_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "SPARE_UNPACKED_BYTES", 0)
    path, content = tmp_path / "packed", b"1" * (4 << 20)
    if kind == "gzip":
        path.write_bytes(gzip.compress(content))
    else:
        (tar_of if kind == "tar" else zip_of)(path, {"model.onnx": content})
    with pytest.raises(onnxfit.InputError, match="limit"):
        onnxfit.convert(path)


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_a_download_that_is_cut_short_says_so(tmp_path, pack):
    path = pack(tmp_path / "packed", {"model.onnx": np.random.default_rng(0).bytes(50_000)})
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(onnxfit.InputError, match="cut short"):
        onnxfit.convert(path)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["json", "pbtxt", "textproto", "onnxtxt"])
def test_each_text_format_converts(tmp_path, suffix, encoding):
    onnx.save(MODEL, path := tmp_path / f"model.{suffix}")
    text = path.read_text(encoding="utf-8")
    path.write_text(text, encoding, newline="\r\n")
    assert_converts(path)
    path.write_text(text[: len(text) * 3 // 4], encoding)
    with pytest.raises(onnxfit.InputError, match="its text is malformed"):
        onnxfit.convert(path)
