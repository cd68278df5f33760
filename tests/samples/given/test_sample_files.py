import io
import os
import pickle
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxfit.errors import InputError, UsageError
from onnxfit.samples.given.images import read_image
from onnxfit.samples.given.records import Picture
from onnxfit.samples.given.sample_files import find_records
from tests.support import normal, parse

INPUTS = parse("(float[N] a, seq(float[N]) b) => (float[N] y) { y = Neg(a) }").graph.inputs
ARRAY = normal(6, 5)


def load(*paths):
    return [record.load() for record in find_records(paths, INPUTS)]


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def picture(kind):
    image = Image.fromarray((ARRAY * 40 + 128).astype(np.uint8)).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image.save, kind, exif=exif)


def npy_with_header(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(64)


def zipped(name, content, claimed_size=None):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
        archive.getinfo(name).file_size = claimed_size or len(content)
    return buffer.getvalue()


def test_a_folder_is_read_in_natural_order_without_its_litter(tmp_path):
    names = ["2.NPZ", "10.npy", "café au lait/1.JPG", "no_extension"]
    contents = [saved(np.savez, a=ARRAY), saved(np.save, ARRAY), picture("jpeg"), picture("png")]
    litter = [".DS_Store", "._2.NPZ", "__MACOSX/2.npz", "labels.txt", "Thumbs.db", "LICENSE"]
    for name, content in [*zip(names, contents, strict=True), *((n, b"\0\5") for n in litter)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    records = find_records([tmp_path], INPUTS)
    assert [record.label for record in records] == [str(tmp_path / name) for name in names]
    named, bare, *pictures = (record.load() for record in records)
    assert np.array_equal(named["a"], ARRAY) and np.array_equal(bare["arr_0"], ARRAY)
    assert pictures == [Picture(tmp_path / name) for name in names[2:]]


def test_files_named_after_inputs_make_one_sample(tmp_path):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        for name in "ab":
            np.save(tmp_path / folder / name, ARRAY)
    assert [list(sample) for sample in load(tmp_path)] == [["a", "b"], ["a", "b"]]


def test_onnx_test_data_is_matched_by_position_when_it_has_no_names(tmp_path):
    (folder := tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(ARRAY), folder / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(-ARRAY), folder / "output_0.pb")
    items = onnx.numpy_helper.from_list([ARRAY, ARRAY[:1]])
    (folder / "input_1.pb").write_bytes(items.SerializeToString())
    for (sample,) in (load(tmp_path), load(folder)):
        assert list(sample) == ["a", "b"] and np.array_equal(sample["a"], ARRAY)
        assert [item.shape for item in sample["b"]] == [(6, 5), (1, 5)]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_arrays_read_as_numpy_reads_them(save, order, tmp_path):
    array = np.arange(1 << 20, dtype=np.int32).reshape(64, -1, order=order)
    (tmp_path / "large").write_bytes(saved(save, array))
    np.testing.assert_array_equal(load(tmp_path / "large")[0]["arr_0"], array, strict=True)


class Touch:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [np.save, np.savez, lambda file, item: pickle.dump(item, file)])
def test_pickles_are_never_loaded(save, tmp_path):
    (tmp_path / "x.npy").write_bytes(saved(save, np.array([Touch(tmp_path / "ran")])))
    with pytest.raises(InputError, match=r"pickle.*never loaded"):
        load(tmp_path / "x.npy")
    assert not (tmp_path / "ran").exists()


HUGE = "{'descr': '<f4', 'fortran_order': False, 'shape': (1000000, 1000000)}"
BAD_FILES = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "web page": b"\n<!DOCTYPE html><title>404</title>",
    "no known format": b"\0\5\6",
    "cut short: the shape": saved(np.save, ARRAY)[:-1],
    "damaged or cut short": saved(np.savez, a=ARRAY)[:-30],
    r"shape \[1000000, 1000000\] needs more": npy_with_header(HUGE),
    "impossible": npy_with_header(HUGE.replace("(", "(-")),
    "longer than any": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
    "limit of 4 GiB": zipped("a.npy", npy_with_header(HUGE), claimed_size=1 << 42),
    "PyTorch": zipped("archive/data.pkl", b"\x80"),
    "no arrays": saved(np.savez),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(cause, tmp_path):
    (tmp_path / "bad.npz").write_bytes(BAD_FILES[cause])
    with pytest.raises(InputError, match=rf"bad\.npz.*{cause}"):
        load(tmp_path)


def test_a_tensor_may_not_point_to_another_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(ARRAY)
    onnx.external_data_helper.set_external_data(tensor, "elsewhere")
    onnx.save_tensor(tensor, tmp_path / "input_0.pb")
    with pytest.raises(InputError, match="another file"):
        load(tmp_path)


def test_what_holds_no_sample_is_refused(tmp_path):
    with pytest.raises(InputError, match="folder holds none"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"absent\.npz"):
        load(tmp_path / "absent.npz")
    with pytest.raises(UsageError, match="not int"):
        load(3)


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and links")
def test_pipes_and_circular_links_do_not_hang(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.npy")
    (record,) = find_records([tmp_path], INPUTS)
    with pytest.raises(InputError, match="not an ordinary file"):
        record.load()


SOUND_FILES = {
    "a.npy": saved(np.save, ARRAY),
    "stored.npz": saved(np.savez, a=ARRAY, b=np.array(["text"])),
    "packed.npz": saved(np.savez_compressed, a=ARRAY),
    "input_0.pb": onnx.numpy_helper.from_array(ARRAY[:2], "a").SerializeToString(),
    "input_1.pb": onnx.numpy_helper.from_list([ARRAY[:1]]).SerializeToString(),
    "a.png": picture("png"),
    "a.jpg": picture("jpeg"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SOUND_FILES)
def test_a_mutated_file_is_read_or_refused(name, tmp_path):
    rng, read, rounds = np.random.default_rng(0), 0, 400
    for _ in range(rounds):
        content = bytearray(SOUND_FILES[name])
        for at in rng.integers(len(content), size=rng.integers(1, 4)):
            content[at : at + rng.choice([1, 1, 1, 0, 8])] = rng.bytes(1)
        (tmp_path / name).write_bytes(content[: rng.integers(1, 10 * len(content))])
        with suppress(InputError):
            if isinstance(load(tmp_path)[0], Picture):
                assert read_image(tmp_path / name, 3, 4, 4).shape == (4, 4, 3)
            read += 1
    assert 0 < read < rounds
