import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from onnxfit.errors import InputError, UsageError
from onnxfit.samples.given.images import Normalization, read_image

GREY = np.array([[0, 50, 100], [150, 200, 255]], np.uint8)
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY], -1)


def reread(folder, image, channels=3, **settings):
    image.save(folder / "a.png", **settings)
    return read_image(folder / "a.png", channels, None, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rgb", [0, 51, 255]),
        ("range=0,1", [0, 0.2, 1]),
        ("range=-1, 1; BGR", [1, -0.6, -1]),
        ("scale=1/255 mean=0.5 std=0.25", [-2, -1.2, 2]),
        ("bgr mean=100,1,2", [155, 50, -2]),
        ("imagenet", [-0.485 / 0.229, -0.256 / 0.224, 0.594 / 0.225]),
    ],
)
def test_normalisation(text, expected):
    result = Normalization.parse(text).apply(np.array([0, 51, 255], np.uint8))
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(
    "text", ["", "mean", "mean=a", "mean=nan", "std=0", "scale=1/0", "range=1", "bgr=1", "size=3"]
)
def test_what_cannot_be_meant_is_refused_with_examples(text):
    with pytest.raises(UsageError, match="--image imagenet"):
        Normalization.parse(text)


def test_the_numbers_must_match_the_channels():
    with pytest.raises(UsageError, match="3 numbers where the model has 1"):
        Normalization.parse("imagenet").apply(GREY[..., None])


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    upright = reread(tmp_path, Image.fromarray(COLOUR), exif=exif)
    assert np.array_equal(upright, np.rot90(COLOUR, -1))


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_of_either_depth_fills_the_channels(pixels, channels, tmp_path):
    expected = np.stack([GREY] * channels, -1)
    assert np.array_equal(reread(tmp_path, Image.fromarray(pixels), channels), expected)


def test_a_palette_gives_its_colours(tmp_path):
    assert np.array_equal(reread(tmp_path, Image.fromarray(COLOUR).quantize()), COLOUR)


def test_transparency_shows_white_unless_the_model_takes_alpha(tmp_path):
    pixels = np.array([[[10, 20, 30, 255], [10, 20, 30, 0]]], np.uint8)
    assert reread(tmp_path, Image.fromarray(pixels)).tolist() == [[[10, 20, 30], [255] * 3]]
    assert np.array_equal(reread(tmp_path, Image.fromarray(pixels), 4), pixels)


def test_a_cmyk_jpeg_becomes_rgb(tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 50)).convert("CMYK").save(tmp_path / "a.jpg")
    assert np.allclose(read_image(tmp_path / "a.jpg", 3, 2, 2), [200, 100, 50], atol=2)


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="limit of 80,000,000 pixels"):
        read_image(path, 3, 8, 8)
