"""The engine's colour operations and filters give Pillow's pixels."""

import functools
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fastcollate import _core
from pictures import noise, picture

ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
FACTORS = [0.0, 1.0, 0.1, 0.6, 1 / 3, 1.1, 1.9, -0.7, 1e-9, -1e-9, 254.5, 600.0, -3e38]
SIZES = [(1, 1), (1, 40), (40, 1), (2, 5), (3, 3), (9, 10), (23, 33), (37, 131)]

# Such a Pillow rounds some blends differently, and is then left to do them itself.
pytestmark = pytest.mark.skipif(
    Image.blend(Image.new("L", (1, 1), 5), Image.new("L", (1, 1), 0), 0.6).getpixel((0, 0)) != 2,
    reason="Pillow was built with fused multiply-adds",
)


def shift_hue(image, shift):
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda h: (h + shift) % 256), *rest)).convert("RGB")


def blur(image, across, down):
    return image.filter(ImageFilter.GaussianBlur(across if across == down else (across, down)))


def map_bytes(image, entries):
    return image.point(list(entries) * (len(image.mode) * 256 // len(entries)))


IN_PILLOW = {
    **{
        name: lambda image, factor, kind=kind: kind(image).enhance(factor)
        for name, kind in ENHANCERS.items()
    },
    "hue": shift_hue,
    "gaussian_blur": blur,
    "map_bytes": map_bytes,
    "equalize": ImageOps.equalize,
    "autocontrast": ImageOps.autocontrast,
    "to_grey": lambda image: image.convert("L"),
    "to_colour": lambda image: image.convert("RGB"),
    "flip_across": ImageOps.mirror,
    "flip_down": ImageOps.flip,
    "crop": lambda image, top, left: image.crop((left, top, image.width, image.height)),
}


def check(pixels, *steps, dtype=np.uint8, interleaved=False):
    """Compares the engine with Pillow on (H, W, C) pixels. A step is a name and its arguments."""
    channels = min(pixels.shape[2], 3)
    before = pixels.copy()
    image = Image.fromarray(before[..., :3] if channels == 3 else before[..., 0])
    operations = []
    for name, *arguments in steps:
        image = IN_PILLOW[name](image, *arguments)
        operations.append((name, image.size[::-1], tuple(arguments)))
    expected = np.atleast_3d(image).transpose(2, 0, 1)
    table = np.tile(np.arange(256, dtype=dtype), (len(expected), 1))
    if dtype is not np.uint8:
        scales = np.arange(1, len(expected) + 1, dtype=dtype)
        table, expected = table * scales[:, None], expected * scales[:, None, None]
    result = np.zeros_like(expected, order="K" if interleaved else "C")
    entries = _core.ImageTable(table.tobytes(), len(expected))
    job = pixels, False, channels, operations, entries, result
    assert _core.render_images((job,), 0, _core.Target(1)) == []
    assert np.array_equal(result, expected), steps
    assert np.array_equal(pixels, before)


def samples(channels):
    for height, width in SIZES:
        yield noise(height, width, channels)
        yield np.asarray(picture(height, width))[..., :channels] // 2 + 40
    yield np.full((20, 20, channels), 77, np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ENHANCERS)
def test_enhancers_match_pillow(kernel, name, channels):
    for pixels in samples(channels):
        for factor in FACTORS:
            check(pixels, (name, factor))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["equalize", "autocontrast", "to_grey", "to_colour"])
def test_operations_without_arguments_match_pillow(kernel, name, channels):
    for pixels in samples(channels):
        check(pixels, (name,))


def test_hue_matches_pillow(kernel):
    for pixels in samples(3):
        for shift in (0, 1, 43, 128, 255):
            check(pixels, ("hue", shift))


@pytest.mark.parametrize("channels", [1, 3])
def test_blur_matches_pillow(kernel, channels):
    radii = [0.0, 1e-30, 0.1, 0.7, 1.0, 2**0.5, 1.5, 2.0, 6**0.5, 3.3, 5.0, 7.5, 12.1, 40.0, 127.0]
    for pixels in [*samples(channels), np.full((9, 9, channels), 255, np.uint8)]:
        for radius in radii:
            check(pixels, ("gaussian_blur", radius, radius))


def test_blur_takes_a_radius_for_each_axis(kernel):
    pytest.importorskip("PIL", minversion="10.1")
    for radii in [(0.0, 2.0), (2.0, 0.0), (0.4, 9.0), (-3.0, 1.0)]:
        check(noise(30, 41), ("gaussian_blur", *radii))


def random_steps(dice, pixels):
    height, width, channels = pixels.shape
    channels = min(channels, 3)
    for name in dice.choices(list(IN_PILLOW), k=dice.randrange(7)):
        if name in ENHANCERS:
            yield name, dice.uniform(-0.5, 2)
        elif name == "hue":
            if channels == 3:
                yield name, dice.randrange(256)
        elif name == "gaussian_blur":
            yield name, *[dice.uniform(0, 4)] * 2
        elif name == "map_bytes":
            yield name, dice.randbytes(256 * dice.choice([1, channels]))
        elif name == "crop":
            top, left = dice.randrange(height // 3 + 1), dice.randrange(width // 3 + 1)
            height, width = height - top, width - left
            yield name, top, left
        else:
            channels = {"to_grey": 1, "to_colour": 3}.get(name, channels)
            yield (name,)


def test_chains_match_pillow_in_every_layout(kernel):
    dice = random.Random(0)
    for seed in range(1000):
        pixels = noise(dice.randint(1, 40), dice.randint(1, 90), dice.choice([1, 3, 4]), seed)
        check(
            pixels[:, :: dice.choice([1, 1, -1])],
            *random_steps(dice, pixels),
            dtype=dice.choice([np.uint8, np.int16, np.float32, np.float64]),
            interleaved=dice.random() < 0.3,
        )


@functools.cache
def every_colour():
    return np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        ("to_grey",),
        ("equalize",),
        ("map_bytes", random.Random(0).randbytes(768)),
        *[(name, factor) for name in ENHANCERS for factor in (0.6, 1.4)],
        *[("hue", shift) for shift in (0, 25, 128, 231)],
    ],
    ids=lambda step: "-".join(str(each) for each in step if not isinstance(each, bytes)),
)
def test_every_colour_matches_pillow(kernel, step):
    check(every_colour(), step)


@pytest.mark.slow
def test_every_hue_saturation_and_value_comes_back_as_in_pillow(kernel):
    """These reds have every saturation and value that a colour can, and are given every hue."""
    value, least = np.tril_indices(256)
    reds = np.stack([value, least, least], axis=-1).astype(np.uint8)[None]
    for shift in range(256):
        check(reds, ("hue", shift))


@pytest.mark.slow
def test_autocontrast_matches_pillow_for_every_range():
    ramp = np.arange(256, dtype=np.uint8).reshape(1, -1, 1)
    for most, least in zip(*np.tril_indices(256), strict=True):
        check(ramp[:, least : most + 1], ("autocontrast",))


@pytest.mark.slow
def test_blur_matches_pillow_for_many_radii(kernel):
    dice, pixels = random.Random(0), noise(48, 48)
    for _ in range(3000):
        check(pixels, ("gaussian_blur", *[127 * dice.random() ** 4] * 2))
