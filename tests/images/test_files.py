"""Image files as they turn up in real folders. The right result is Pillow's, errors included."""

import re
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile

import fastcollate
from fastcollate import Transform, _core
from pictures import encoded, needs_torchvision, opened, picture, seeded, training, v1
from support import Counts, assert_same

pytestmark = needs_torchvision
IMAGE = picture(83, 101)
EXIF = Image.Exif()
EXIF[0x0112] = 6  # turned by a quarter


def check(files, transform):
    def addresses_aside(result):
        outcome, state = result
        return (outcome[0], re.sub("0x\\w+", "", outcome[1])) if type(
            outcome
        ) is tuple else outcome, state

    theirs = seeded(lambda: torch.stack([transform(opened(data)) for data in files]))
    assert_same(addresses_aside(seeded(Transform(transform), files)), addresses_aside(theirs))


PLAIN = {
    **{f"subsampling-{n}": lambda i, n=n: encoded(i, subsampling=n) for n in range(3)},
    **{
        f"progressive-{n}": lambda i, n=n: encoded(i, subsampling=n, progressive=True)
        for n in range(3)
    },
    "restarts": lambda i: encoded(i, restart_marker_blocks=3),
    "grey": lambda i: encoded(i.convert("L")),
    "optimized": lambda i: encoded(i, optimize=True, quality=100),
    "rgb": lambda i: encoded(i, keep_rgb=True),
    "exif": lambda i: encoded(i, exif=EXIF),
    "icc": lambda i: encoded(
        i, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
    "trailer": lambda i: encoded(i) + b"\xff\xc0 more",
}
OTHERS = {
    "cmyk": lambda i: encoded(i.convert("CMYK")),
    "webp": lambda i: encoded(i, "WEBP"),
    "png": lambda i: encoded(i, "PNG"),
    "palette": lambda i: encoded(i.convert("P"), "PNG"),
    "transparent": lambda i: encoded(i, "PNG", transparency=(1, 2, 3)),
    "alpha": lambda i: encoded(i.convert("RGBA"), "PNG"),
    "16-bit": lambda i: encoded(i.convert("L").convert("I;16"), "PNG"),
    "arithmetic": lambda i: encoded(i).replace(b"\xff\xc0", b"\xff\xc9", 1),
    "few-scans": lambda i: (
        b"\xff\xda".join(encoded(i, progressive=True).split(b"\xff\xda")[:4]) + b"\xff\xd9"
    ),
}


@pytest.mark.parametrize("size", [(83, 101), (32, 48), (17, 19), (3, 2), (1, 1), (40, 5)])
@pytest.mark.parametrize("name", PLAIN)
def test_crops_of_a_jpeg_touch_each_edge(name, size):
    data, counted = PLAIN[name](picture(*size)), Counts()
    for crop in {
        size,
        (1, 1),
        (max(size[0] - 2, 1), max(size[1] - 2, 1)),
        (min(size[0], 16), min(size[1], 9)),
    }:
        check([data] * 40, v1.Compose([v1.RandomCrop(crop), v1.PILToTensor()]))
    assert not counted.fallbacks("images transformed one by one")
    assert not (_core.jpeg_decoder() and counted.fallbacks("image decoded by Pillow"))


@pytest.mark.parametrize("name", OTHERS)
def test_other_formats_among_jpegs(name):
    counted = Counts()
    check([encoded(IMAGE), OTHERS[name](IMAGE)] * 3, training())
    assert not counted.fallbacks("images transformed one by one")


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", ["subsampling-2", "progressive-2", "restarts", "png"])
def test_truncated_files(name, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = (PLAIN | OTHERS)[name](picture(200, 60))
    top_rows = v1.Compose([v1.Pad((0, 190, 0, 0)), v1.CenterCrop(4), v1.ToTensor()])
    for kept in (0, 1, 30, 400, len(data) // 2, -20, -2, -1):
        for transform in (training(), top_rows):
            check([data, data[:kept], data], transform)


@pytest.mark.parametrize("name", ["subsampling-2", "progressive-0", "restarts", "grey", "exif"])
def test_mutated_files(name):
    whole, draw = PLAIN[name](picture(40, 48)), np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(400):
            data = bytearray(whole)
            for at in draw.integers(0, draw.choice([250, len(data)]), draw.integers(1, 4)):
                data[at] = draw.choice([0, 0xFF, draw.integers(256)])
            header = _core.read_jpegs((bytes(data),), 0, 1e9, _core.Target(1))[0]
            if header is None or max(header.size) < 2000:
                check([bytes(data)], training())


def with_size(data, height, width):
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + height.to_bytes(2, "big") + width.to_bytes(2, "big") + data[at + 4 :]


def test_header_that_claims_billions_of_pixels():
    with pytest.raises(Image.DecompressionBombError):
        Transform(training())([with_size(encoded(IMAGE), 65_000, 65_000)])


def test_pillows_limit_is_read_for_each_batch(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 8000)
    with pytest.warns(Image.DecompressionBombWarning):
        Transform(training())([encoded(IMAGE)])


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (None, FileNotFoundError),
        (b"", Image.UnidentifiedImageError),
        (encoded(IMAGE)[:-900], OSError),
    ],
    ids=["missing", "empty", "truncated"],
)
def test_error_has_the_path_and_the_sample_and_the_buffer_goes_back(tmp_path, content, error):
    good, bad = tmp_path / "good.jpg", tmp_path / "bad one.jpg"
    good.write_bytes(encoded(IMAGE))
    if content is not None:
        bad.write_bytes(content)
    with pytest.raises(error, match=r"(?s)bad one\.jpg.*sample 2"):
        Transform(training(size=128))([good, good, bad])
    assert fastcollate.stats()["bytes_in_use"] == 0
