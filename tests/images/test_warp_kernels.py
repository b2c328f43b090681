"""The warps and the resizes give the pixels of Pillow and of torch, in every build."""

import math

import numpy as np
import pytest
import torch

from fastcollate import _core
from fastcollate._images.kinds import Kind, Pillow
from fastcollate._images.recipe import identity

Image = pytest.importorskip("PIL.Image")

pytestmark = pytest.mark.usefixtures("kernel")
grey_and_colour = pytest.mark.parametrize("channels", [1, 3])
every_filter = pytest.mark.parametrize("filter_name", ["nearest", "bilinear", "bicubic"])
FILL = 201, 17, 96


def rendered(pixels, name, size, arguments):
    channels = pixels.shape[2]
    result = torch.empty(channels, *size, dtype=torch.uint8)
    table = identity(Kind(Pillow, channels)).entries
    job = pixels, False, channels, [(name, size, arguments)], table, result
    _core.render_images((job,), 0, _core.Target(1))
    return result.permute(1, 2, 0).numpy()


def random_size(draw, longest=80):
    return tuple(draw.integers(1, longest, 2).tolist())


def noise(draw, size, channels):
    """Half of these have few levels, so that many sums lie on the edge between two bytes."""
    levels = [0, 3, 100, 255] if draw.integers(2) else range(256)
    return draw.choice(np.array(levels, np.uint8), (*size, channels))


def as_image(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def assert_warps_as_pillow(pixels, size, filter_name, matrix):
    name = "affine" if len(matrix) == 6 else "perspective"
    expected = as_image(pixels).transform(
        size[::-1],
        Image.Transform[name.upper()],
        matrix,
        Image.Resampling[filter_name.upper()],
        fillcolor=FILL if pixels.shape[2] == 3 else FILL[0],
    )
    ours = rendered(pixels, name, size, (filter_name, *FILL, *map(float, matrix)))
    np.testing.assert_array_equal(ours, np.atleast_3d(expected), str(matrix))


def affine_matrices(draw):
    angle, amount = draw.uniform(-math.pi, math.pi), draw.uniform(-0.5, 0.5)
    cos, sin, (x, y) = math.cos(angle), math.sin(angle), draw.uniform(-10, 30, 2)
    return [
        (cos, sin, x, -sin, cos, y),
        (1, amount, 0, 0, 1, 0),
        (1, 0, 0, amount, 1, 0),
        (1, 0, x, 0, 1, 0),
        (1, 0, 0, 0, 1, y),
        (1, 0, round(x), 0, 1, round(y)),
        (3 * cos, 0, x, 0, 3 * sin, y),
        tuple(draw.integers(-10, 20, 6) / 10),
        tuple(draw.integers(-4, 8, 6) / 4),
        (0.1, 2000.2, -1000.1, 0.3, 0.1, 0.1),  # beyond fixed point, from 17 rows on
        (0, 0, 0, 0, 0, 0),
        (2**30, 1, -(2**29), 0, 1, 0),
    ]


@grey_and_colour
@every_filter
def test_affine_gives_the_pixels_of_pillow(channels, filter_name):
    draw = np.random.default_rng(0)
    for longest in [3, 80, 80, 150] * 5:
        pixels = noise(draw, random_size(draw, longest), channels)
        for matrix in affine_matrices(draw):
            assert_warps_as_pillow(pixels, random_size(draw, longest), filter_name, matrix)


@every_filter
def test_affine_reaches_columns_beyond_fixed_point(filter_name):
    pixels = noise(np.random.default_rng(1), (9, 40000), 1)
    for start in (32000.1, 32700.1, 39900.1):
        assert_warps_as_pillow(pixels, (20, 300), filter_name, (0.7, 0.1, start, 0.01, 0.3, 0.2))


@grey_and_colour
@every_filter
def test_perspective_gives_the_pixels_of_pillow(channels, filter_name):
    draw = np.random.default_rng(2)
    for tilt in [0, 0.003, 0.05] * 3:  # the last often has its horizon in the picture
        pixels = noise(draw, random_size(draw), channels)
        for matrix in affine_matrices(draw):
            whole = *matrix, *draw.uniform(-tilt, tilt, 2)
            assert_warps_as_pillow(pixels, random_size(draw), filter_name, whole)


@pytest.mark.parametrize("filter_name", ["bilinear", "bicubic"])
def test_perspective_divides_by_zero_as_pillow_does(filter_name):
    pixels = noise(np.random.default_rng(3), (9, 9), 3)
    assert_warps_as_pillow(pixels, (9, 9), filter_name, (1, 0, -0.5, 0, -1, 2.5, -2, 0))


@pytest.mark.parametrize("entry", [math.nan, math.inf, -1e300, 2.0**30 + 1])
def test_a_matrix_out_of_range_is_refused(entry):
    arguments = "bilinear", *FILL, 1.0, 0.0, entry, 0.0, 1.0, 0.0
    with pytest.raises(ValueError, match="too large or NaN"):
        rendered(np.zeros((4, 4, 3), np.uint8), "affine", (4, 4), arguments)


@grey_and_colour
def test_transpose_gives_the_pixels_of_pillow(channels):
    draw = np.random.default_rng(4)
    for _ in range(60):
        pixels = noise(draw, size := random_size(draw), channels)
        expected = np.atleast_3d(as_image(pixels).transpose(Image.Transpose.TRANSPOSE))
        np.testing.assert_array_equal(rendered(pixels, "transpose", size[::-1], ()), expected)


def resizes(channels):
    """Yields pixels and the size to give them."""
    draw = np.random.default_rng(5)
    for before, after in [(6, 40), (40, 6), (90, 90), (400, 30), (300, 300)] * 8:
        yield noise(draw, random_size(draw, before), channels), random_size(draw, after)
    for size in [(24, 36), (16, 24), (96, 144), (48, 31), (31, 72)]:
        yield noise(draw, (48, 72), channels), size


@grey_and_colour
@pytest.mark.parametrize("filter_name", ["box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_resize_gives_the_pixels_of_pillow(channels, filter_name):
    resample = Image.Resampling[filter_name.upper()]
    for pixels, (height, width) in resizes(channels):
        # One axis at a time, since releases of Pillow differ in which goes first.
        image = as_image(pixels)
        across_first = image.resize((width, image.height), resample)
        lost_rows, lost_cols = image.height - height, image.width - width
        down_first = image.resize((image.width, height), resample)
        tall_first = down_first if lost_rows > max(2 * lost_cols, 0) else across_first
        for resizer, halfway in ("pillow", across_first), ("pillow_tall_first", tall_first):
            ours = rendered(pixels, "resize", (height, width), (filter_name, resizer))
            expected = np.atleast_3d(halfway.resize((width, height), resample))
            np.testing.assert_array_equal(ours, expected)


@grey_and_colour
@pytest.mark.parametrize("mode", ["nearest-exact", "bilinear", "bicubic", "lanczos"])
def test_resize_gives_the_pixels_of_torch(channels, mode):
    def by_torch(pixels, size):
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()
        antialias = mode != "nearest-exact"
        resized = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=antialias)
        return resized[0].permute(1, 2, 0).numpy()

    try:
        by_torch(np.zeros((4, 4, 3), np.uint8), (3, 3))
    except (ValueError, RuntimeError):
        pytest.skip(f"this torch cannot resize bytes with {mode}")
    for pixels, size in resizes(channels):
        ours = rendered(pixels, "resize", size, (mode, "torch"))
        np.testing.assert_array_equal(ours, by_torch(pixels, size), f"{pixels.shape} to {size}")


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="other builds of torch may not fuse a multiplication with an addition",
)
@pytest.mark.parametrize("size", [(87, 41), (88, 41), (41, 87), (41, 88)])
def test_nearest_exact_changes_its_rounding_with_the_size_as_torch_does(size):
    pixels = np.arange(4, dtype=np.uint8).reshape(2, 2, 1)
    batch = torch.from_numpy(pixels).view(1, 1, 2, 2)
    expected = torch.nn.functional.interpolate(batch, size, mode="nearest-exact")[0, 0]
    ours = rendered(pixels, "resize", size, ("nearest-exact", "torch"))
    np.testing.assert_array_equal(ours[..., 0], expected)
