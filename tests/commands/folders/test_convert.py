import json
import os
import shutil
import zipfile

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.cli import main
from onnxfit.errors import InputError, UsageError, VerificationError
from tests.importers.tflite.flatbuffer import Net
from tests.pipeline import DECODERS, LANGUAGE_MODEL, save_model, save_pipeline
from tests.support import dense_model, normal, relative_error, run, save

WIDE = "(float[N,3] z) => (float[N,3] wide) { wide = Exp(z) }"


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def tflite():
    net = Net()
    net.returns(net.op("TANH", [net.input(normal(1, 8), name="x")]))
    return bytes(net.content())


@pytest.fixture
def folder(tmp_path):
    (source := tmp_path / "source" / "deep").mkdir(parents=True)
    dense_model(source.parent, name="a.onnx")
    save(source, WIDE, name="b.onnx")
    (source / "words.txt").write_text("words")
    return source.parent


def test_each_model_keeps_its_name_and_place_and_the_rest_is_copied(folder, tmp_path):
    model = onnx.load(folder / "a.onnx")
    onnx.save(model, folder / "a.onnx", save_as_external_data=True, location="weights.bin")
    (folder / "a.tflite").write_bytes(tflite())
    (folder / "deep" / "c.tflite").write_bytes(tflite())
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("main")
    before = files(folder)
    result = onnxfit.convert(folder, precision="fp16")
    assert result.path == tmp_path / "source_fp16" and files(folder) == before
    models = ["a.onnx", "a.tflite.onnx", "deep/b.onnx", "deep/c.onnx"]
    assert sorted(files(result.path)) == [*models, "deep/words.txt"]
    assert result.files == [result.path / name for name in models] and ".git" in result.notes[0]
    feed = {"x": normal(5, 64)}
    assert 0 < relative_error(*run(result.files[0], feed), *run(folder / "a.onnx", feed)) < 1e-2
    assert onnxfit.check(result.path, against=folder).ok


def test_there_is_one_summary_one_json_and_one_report(folder, tmp_path, capsys):
    (folder / "a.onnx").rename(folder / "a&b.onnx")
    command = ["convert", str(folder), "-o", str(tmp_path / "out"), "--precision", "fp16"]
    assert main([*command, "--report", str(tmp_path / "r.html")]) == 0
    out, page = capsys.readouterr().out, (tmp_path / "r.html").read_text("utf-8")
    assert "2 models" in out and "a&b.onnx" in out and "1 other file" in out
    assert page.count("<iframe") == 2 and "a&amp;b.onnx" in page and "a&b" not in page
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["result_bytes"] == sum(model["result_bytes"] for model in report["models"])
    assert report["folder"] == str(tmp_path / "out") and len(report["copied"]) == 1


def test_nothing_is_published_unless_every_model_passes(folder, tmp_path):
    with pytest.raises(VerificationError, match=r"a\.onnx") as caught:
        onnxfit.convert(folder, tmp_path / "out", precision="fp16", tolerance={"y": 1e-9})
    assert [(m.ok, m.files) for m in caught.value.result.models] == [(False, ()), (True, ())]
    assert list(tmp_path.iterdir()) == [folder]
    earlier = files(onnxfit.convert(folder, tmp_path / "out").path)
    (folder / "deep" / "b.onnx").write_bytes(b"\x08\x07\x3a\x7f")
    with pytest.raises(InputError, match=r"b\.onnx"):
        onnxfit.convert(folder, tmp_path / "out", precision="fp16")
    assert files(tmp_path / "out") == earlier


@pytest.mark.parametrize("name", ["a.onnx", "deep/words.txt"])
def test_no_file_of_the_users_is_replaced(name, folder, tmp_path):
    (out := tmp_path / "out" / "deep").mkdir(parents=True)
    (out.parent / name).write_text("mine")
    with pytest.raises(UsageError, match="name another folder"):
        onnxfit.convert(folder, out.parent)
    assert files(out.parent) == {name: b"mine"}


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("source", {}, "overwrite the source"),
        ("a.onnx", {}, "-o names a folder"),
        ("out", {"outputs": "y"}, "part of one model"),
        ("out", {"shape": {"M": 1}}, "matches nothing in any model"),
    ],
)
def test_wrong_usage_writes_nothing(output, options, cause, folder, tmp_path):
    before = files(tmp_path)
    with pytest.raises(UsageError, match=cause):
        onnxfit.convert(folder, tmp_path / output, **options)
    assert files(tmp_path) == before


def test_an_output_inside_the_source_is_not_converted_again(folder):
    first = files(onnxfit.convert(folder, folder / "out").path)
    assert files(onnxfit.convert(folder, folder / "out").path) == first


def test_globs_and_samples_go_to_the_models_that_they_fit(folder, tmp_path):
    options = {
        "precision": "fp16",
        "io": {"x": "narrow"},
        "keep_fp32": "Exp",
        "shape": {"z": (2, 3)},
    }
    a, b = onnxfit.convert(folder, data={"x": normal(2, 64)}, **options).models
    assert (a.inputs.origin, b.inputs.origin) == ("user", "generated") and "Nothing in" in b.notes[
        0
    ]
    assert onnx.load(a.path).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    with pytest.raises(InputError, match=r"data\[1\] does not fit"):
        onnxfit.convert(folder, tmp_path / "out", data=[{"x": normal(2, 64)}, {"x": normal(7)}])
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_snapshots_links_become_files_and_others_stay_links(folder, tmp_path):
    (blobs := tmp_path / "hub" / "blobs").mkdir(parents=True)
    (snapshot := tmp_path / "hub" / "snapshots" / "abc").mkdir(parents=True)
    for name, file in {"model.onnx": "a.onnx", "words.txt": "deep/words.txt"}.items():
        shutil.copy(folder / file, blobs / name[:3])
        (snapshot / name).symlink_to(f"../../blobs/{name[:3]}")
    (blobs / "wor").chmod(0o400)
    (snapshot / "secret").symlink_to(folder / "deep" / "words.txt")
    (snapshot / "again").symlink_to(".")
    for _ in range(2):
        out = onnxfit.convert(snapshot, tmp_path / "out").path
    assert sorted(path.name for path in out.iterdir() if path.is_symlink()) == ["again", "secret"]
    assert (out / "words.txt").stat().st_mode & 0o777 == 0o600 and (out / "again").samefile(out)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_file_from_a_private_subfolder_stays_private(folder):
    (folder / "deep" / "words.txt").chmod(0o644)
    (folder / "deep").chmod(0o750)
    assert onnxfit.convert(folder).copied[0].stat().st_mode & 0o777 == 0o640


def test_a_bundle_becomes_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "inner", "w") as inner:
        inner.writestr("b.tflite", tflite())
    with (tmp_path / "face.task").open("wb") as file:
        file.write(b"\0\0")  # MediaPipe aligns its bundles.
        with zipfile.ZipFile(file, "w") as bundle:
            bundle.writestr("a.tflite", tflite())
            bundle.writestr("geometry.binarypb", "geometry")
            bundle.write(tmp_path / "inner", "hand.task")
    result = onnxfit.convert(tmp_path / "face.task")
    assert sorted(files(result.path)) == ["a.onnx", "geometry.binarypb", "hand.task/b.onnx"]
    x = normal(1, 8)
    np.testing.assert_allclose(run(result.files[1], {"x": x})[0], np.tanh(x), 1e-5)
    assert onnxfit.check(result.path, against=tmp_path / "face.task").ok


def test_an_archive_of_several_models_is_a_folder(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "gztar", folder)
    result = onnxfit.convert(archive, tmp_path / "out")
    assert sorted(files(result.path)) == sorted(files(folder))
    alone = shutil.make_archive(tmp_path / "alone", "gztar", folder / "deep")
    assert onnxfit.convert(alone).path == tmp_path / "alone_fit.onnx"


def test_transformers_js_gets_the_names_and_the_forms_that_it_loads(tmp_path):
    model = save_model((source := tmp_path / "source") / "onnx", LANGUAGE_MODEL)
    dense_model(source / "onnx", name="head.onnx")
    shutil.copy(model, source / "onnx" / "model_q4.onnx")
    settings = {"kv_cache_dtype": {"fp16": "float16"}, "use_external_data_format": {"head": 1}}
    (source / "config.json").write_text(json.dumps({"transformers.js_config": settings}))
    result = onnxfit.convert(source, precision="fp16")
    names = [
        "config.json",
        "onnx/head_fp16.onnx",
        "onnx/head_fp16.onnx_data",
        "onnx/model_fp16.onnx",
        "onnx/model_q4.onnx",
    ]
    assert sorted(files(result.path)) == names and not result.models[0].notes
    cache = onnx.load(result.files[2]).graph.input[1]
    assert cache.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    checked = onnxfit.check(result.path, against=source)
    assert checked.ok and len(checked.models) == 2
    for _ in range(2):
        onnxfit.convert(source, source, precision="fp16")
    assert sorted(files(source)) == sorted([*names, "onnx/head.onnx", "onnx/model.onnx"])


def test_every_decoder_of_a_folder_is_fed_by_the_model_before_it(tmp_path):
    result = onnxfit.convert(save_pipeline(tmp_path / "source", DECODERS), precision="fp16")
    labels = [model.inputs.samples[0] for model in result.models]
    assert [label.count("through") for label in labels] == [1, 1, 2, 0]
    assert {model.inputs.origin for model in result.models} == {"generated"}


def test_check_finds_a_wrong_a_damaged_and_a_missing_model(folder, tmp_path, capsys):
    out = onnxfit.convert(folder, precision="fp16").path
    save(out / "deep", WIDE.replace("Exp", "Abs"), name="b.onnx")
    (out / "a.onnx").write_bytes(b"\x08\x07\x3a\x7f")
    dense_model(folder, name="new.onnx")
    assert main(["check", str(out), "--against", str(folder)]) == 1
    summary = capsys.readouterr().out
    assert all(words in summary for words in ("is wrong", "cannot read", "new.onnx has no result"))
    with pytest.raises(UsageError, match="--against names a folder"):
        onnxfit.check(out, against=folder / "a.onnx")
