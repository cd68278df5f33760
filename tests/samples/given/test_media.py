"""Text, sounds and images, with and without the processors that lie beside a model."""

import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from onnxfit.errors import InputError, UsageError
from tests.pipeline import ENCODER, save_model, save_tokenizer
from tests.samples.trial import chosen, first_steps, trial
from tests.support import dense_model, normal, save

PIXELS = "(float[N,3,H,W] pixel_values) => (float[N,3,H,W] y) { y = Neg(pixel_values) }"
SOUND = "(float[1,{0}] audio) => (float[1,{0}] y) {{ y = Neg(audio) }}"


@pytest.fixture
def with_transformers():
    from importlib.util import find_spec

    if not (find_spec("transformers") and find_spec("soxr")):
        pytest.skip("needs the extra: transformers")


def tone(rate, seconds=0.5):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype("f4")


def configure(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def test_text_goes_through_the_tokenizer_one_folder_up(tmp_path, with_transformers):
    model = save_model(tmp_path / "onnx", ENCODER)
    save_tokenizer(tmp_path)
    files = {
        "lines.txt": "w0 w1\r\nw2 what\r\n",
        "paragraphs.txt": "w0\nw1\n\nw2\n",
        "table.csv": "label,text\n1,w3 w4\n",
        "objects.jsonl": '{"text": "w5", "label": 0}\n',
        "long.json": json.dumps(["w6 " * 600]),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content, newline="")
    found = first_steps(model, "input_ids", data=[tmp_path / name for name in files])
    assert [ids[0].tolist() for ids in found] == [
        [2, 3],
        [4, 1],
        [2, 3],
        [4],
        [5, 6],
        [7],
        [8] * 512,
    ]
    ((step,),), _ = chosen(model, data={"text": "w7 w8"}, sample_shape={"length": 4})
    assert step["input_ids"][0, :2].tolist() == [9, 10]
    assert step["attention_mask"].tolist() == [[1, 1, 0, 0]]


def test_text_without_a_tokenizer_says_so(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json beside the model"):
        chosen(save_model(tmp_path, ENCODER), data={"text": "w1"})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("import not_installed")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    save_tokenizer(tmp_path)
    with pytest.raises(InputError, match=r'pip install "\.\[transformers\]"'):
        chosen(save_model(tmp_path, ENCODER), data={"text": "w1"})


def test_code_beside_the_model_is_never_run(tmp_path, with_transformers):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(tmp_path, auto_map={"AutoImageProcessor": "own.Own"}, image_processor_type="Own")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="custom code"):
        chosen(save(tmp_path, PIXELS), data=tmp_path / "a.png")
    assert not (tmp_path / "ran").exists()


def test_an_image_goes_through_the_preprocessor_unless_told_otherwise(tmp_path, with_transformers):
    Image.new("RGB", (30, 20), (255, 0, 51)).save(tmp_path / "a.png")
    model = save(tmp_path, PIXELS)
    with pytest.raises(UsageError, match="--image"):
        chosen(model, data=tmp_path / "a.png")
    configure(tmp_path, image_processor_type="ViTImageProcessor", size=16)
    (pixels,) = first_steps(model, "pixel_values", data=tmp_path / "a.png")
    assert pixels.shape == (1, 3, 16, 16)
    np.testing.assert_allclose(pixels[0, :, 0, 0], [1, -1, -0.6], 1e-5)
    (pixels,) = first_steps(model, "pixel_values", data=tmp_path / "a.png", image="range=0,1")
    np.testing.assert_allclose(pixels[0, :, 19, 29], [1, 0, 0.2], 1e-5)


def test_a_sound_is_resampled_for_the_preprocessor(tmp_path, with_transformers):
    soundfile.write(tmp_path / "a.wav", np.stack([tone(44100)] * 2, 1), 44100)
    configure(tmp_path, feature_extractor_type="Wav2Vec2FeatureExtractor", sampling_rate=16000)
    (heard,) = first_steps(save(tmp_path, SOUND.format("T")), "audio", data=tmp_path / "a.wav")
    np.testing.assert_allclose(
        heard[0, 99:-99], (tone(16000) / tone(16000).std())[99:-99], atol=1e-2
    )


@pytest.mark.parametrize("kind", ["a.wav:PCM_16", "a.wav:PCM_24", "a.wav:FLOAT", "a.flac:PCM_16"])
def test_a_waveform_input_takes_a_sound_whole_or_in_windows(kind, tmp_path):
    name, subtype = kind.split(":")
    soundfile.write(tmp_path / name, sound := tone(8000), 8000, subtype)
    (whole,) = trial(SOUND.format("T"), data=tmp_path).values("audio")
    np.testing.assert_allclose(whole[0], sound, atol=1e-4)
    windows = np.concatenate(trial(SOUND.format(1500), data=tmp_path).values("audio"), 1)
    np.testing.assert_allclose(windows[0], np.pad(sound, (0, 500)), atol=1e-4)


def test_a_damaged_sound_is_named(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVEfmt ")
    with pytest.raises(InputError, match=r"a\.wav: it is a damaged sound"):
        trial(SOUND.format("T"), data=tmp_path)


def test_every_usual_image_format_is_read(tmp_path):
    kinds = ("bmp", "gif", "ppm", "tga", "tiff", "webp")
    for kind in kinds:
        Image.new("RGB", (9, 8), (255, 0, 51)).save(tmp_path / f"a.{kind}", lossless=True)
    Image.fromarray(np.full((8, 9), 0.2, "f4")).save(tmp_path / "floats.tif")
    *colours, grey = trial(PIXELS, data=tmp_path, image="range=0,255").values("pixel_values")
    assert [each[0, :, 0, 0].tolist() for each in colours] == [[255, 0, 51]] * len(kinds)
    assert (grey == 51).all()


@pytest.mark.parametrize("padding", range(0, 256, 32))
def test_safetensors_hold_arrays_by_name(padding, tmp_path):
    from safetensors.numpy import save_file

    save_file({"audio": normal(1, 200)}, tmp_path / "a.safetensors", {"note": "." * padding})
    (value,) = trial(SOUND.format("T"), data=tmp_path).values("audio")
    np.testing.assert_array_equal(value, normal(1, 200))


def test_what_lies_beside_the_samples_is_skipped_and_named(tmp_path):
    (data := tmp_path / "data").mkdir()
    np.save(data / "features.npy", normal(64, 64))
    np.save(data / "labels.npy", np.arange(64))  # It would fit the input.
    (data / "meta.json").write_text('{"made": "today"}')
    (data / "notes.docx").write_text("notes")
    samples, notes = chosen(model := dense_model(tmp_path), data=data)
    assert len(samples) == 1
    assert all(name in notes for name in ("labels.npy", "meta.json", "notes.docx"))
    np.save(data / "more.npy", normal(2, 63))
    with pytest.raises(InputError, match=r"more\.npy does not fit"):
        chosen(model, data=data)
    with pytest.raises(InputError, match=r"meta\.json"):
        chosen(model, data=[data / "features.npy", data / "meta.json"])


def test_a_folder_of_nothing_usable_is_no_reason_to_generate(tmp_path):
    (tmp_path / "notes.docx").write_text("notes")
    with pytest.raises(InputError, match=r"(?s)no sample to use.*notes\.docx"):
        trial(PIXELS, data=tmp_path)
