"""The `Stack` rule, bit for bit against torch."""

import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcollate import Collate, CollateError, Stack, _core
from fastcollate._compat import tensors
from strategies import plain, random_ndarray, seeds, shapes
from support import assert_same, everywhere

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def assert_same_but_for_nan_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same(actual.masked_fill(actual.isnan(), 0), expected.masked_fill(actual.isnan(), 0))


def hard_values(dtype):
    """Every 16-bit pattern; for wider types, also those at and beside the ties of narrower ones."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype.itemsize <= 2:
        return patterns > 0 if dtype is torch.bool else patterns.view(dtype)
    random = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 80_008, np.uint8)).view(
        dtype
    )
    if not dtype.is_floating_point:
        return random
    grids = [patterns.view(narrow).to(dtype) for narrow in (torch.float16, torch.bfloat16)]
    ties = torch.cat([*(grid[1:] / 2 + grid[:-1] / 2 for grid in grids), torch.tensor([65520.0])])
    return torch.cat([random, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])


@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, *FLOATS])
def test_casts_round_as_torchs(kernel, source):
    values = hard_values(source)
    for dtype in FLOATS:
        assert_same_but_for_nan_bits(Stack(dtype=dtype)([values])[0], values.to(dtype))
    if source.is_floating_point:
        values = torch.linspace(0, 100, 999).to(source)
    for dtype in [torch.bool, *INTEGERS]:
        assert_same(Stack(dtype=dtype)([values])[0], values.to(dtype))


def test_doubles_round_once_where_torchs_do(kernel):
    values = hard_values(torch.float64)
    _core.set_rounds_once(True, False)
    try:
        halves = Stack(dtype=torch.float16)([values])[0]
    finally:
        tensors.bind()
    with np.errstate(all="ignore"):
        assert_same_but_for_nan_bits(halves, torch.from_numpy(values.numpy().astype(np.float16)))


def in_torch(samples, dtype, permute, scale, mean, std):
    batch = torch.stack([torch.as_tensor(sample).permute(permute) for sample in samples])
    batch = batch.to(torch.float64 if torch.float64 in (dtype, batch.dtype) else torch.float32)
    mean, std = (batch.new_tensor(x).view(-1, *[1] * (batch.ndim - 2)) for x in (mean, std))
    return ((batch * scale - mean) / std).to(dtype).contiguous()


@given(
    seeds,
    shapes.filter(lambda s: s and all(s)),
    st.sampled_from(["?", "u1", "i2", "u8", "f2", "f4", "f8"]),
    st.sampled_from(FLOATS),
)
def test_normalising_any_layout(kernel, rng, shape, source, dtype):
    samples = [random_ndarray(rng, shape, source) for _ in range(3)]
    permute = rng.permutation(len(shape)).tolist()
    mean, std = (rng.random(rng.choice([1, shape[permute[0]]])) + 0.1 for _ in range(2))
    arguments = {
        "dtype": dtype,
        "permute": permute,
        "scale": rng.random(),
        "mean": mean,
        "std": std,
    }
    last = {3: torch.channels_last, 4: torch.channels_last_3d}.get(len(shape))
    layout = last if last and rng.random() < 0.5 else torch.contiguous_format
    batch = Collate(default=Stack(**arguments, channel_dim=0, memory_format=layout), threads=3)(
        samples
    )
    assert batch.is_contiguous(memory_format=layout)
    assert batch._base is None
    assert_same_but_for_nan_bits(batch.contiguous(), in_torch(map(plain, samples), **arguments))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_images_larger_than_the_cache(kernel, dtype, layout):
    images = list(torch.randint(256, (45, 257, 255, 3), dtype=torch.uint8))
    batch = Stack(dtype=dtype, permute=(2, 0, 1), memory_format=layout, **IMAGENET)(images)
    assert_same(batch.contiguous(), in_torch(images, dtype, (2, 0, 1), **IMAGENET))


@everywhere
@pytest.mark.parametrize(("mode", "bands"), [("RGB", 3), ("RGBA", 4), ("L", 1), ("F", 1), ("1", 1)])
def test_pil_images(run, mode, bands):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    image = PIL.Image.fromarray(pixels).convert(mode)
    batch, _ = run([(image, 0)] * 2, Collate({0: Stack(permute=(2, 0, 1))}))
    expected = torch.tensor(
        [[[band.getpixel((x, y)) for x in range(5)] for y in range(4)] for band in image.split()]
    )
    assert batch.shape == (2, bands, 4, 5)
    assert_same(batch[1], expected.to(batch.dtype))


def test_lists_and_numbers():
    assert_same(Stack()([(1, 2), [3, 4]]), torch.tensor([[1, 2], [3, 4]]))
    assert_same(Stack(permute=(1, 0))([[[1.5, 2]]]), torch.tensor([[[1.5], [2]]]))
    assert_same(Stack(dtype=torch.float32)([1, 0.1]), torch.tensor([1, 0.1]))
    assert_same(Stack()([0.1]), torch.tensor([0.1], dtype=torch.float64))


def test_default_dtype_of_a_normalised_batch():
    assert_same(Stack(scale=0.5)([np.array([3], "u1")]), torch.tensor([[1.5]]))
    assert_same(Stack(mean=1)([np.array([3], "f2")]), torch.tensor([[2]], dtype=torch.float16))
    assert_same(Stack(scale=0)([np.array([3], "f4")]), torch.zeros(1, 1))


def test_samples_of_several_dtypes():
    samples = [torch.tensor([2**24 + 1]), torch.tensor([0.5])]
    assert Stack(dtype=torch.float64)(samples).tolist() == [[2**24 + 1], [0.5]]
    assert_same(Stack(std=2)([samples[1], np.array([3], "u1")]), torch.tensor([[0.25], [1.5]]))


def test_gradients_flow():
    image = torch.rand(4, 5, 3, requires_grad=True)
    rule = Stack(permute=(2, 0, 1), memory_format=torch.channels_last, **IMAGENET)
    batch = rule([image, image])
    assert torch.equal(batch, rule([image.detach()] * 2))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    batch.sum().backward()
    torch.testing.assert_close(image.grad[0, 0], 2 / 255 / torch.tensor(IMAGENET["std"]))


@pytest.mark.parametrize(
    ("rule", "samples", "message"),
    [
        (Stack(**IMAGENET), [np.ones((4, 4, 3))], r"mean has 3 values.*\(4, 4, 3\)"),
        (Stack(permute=(1, 0)), [np.ones(3)], r"permute=\(1, 0\) needs samples of rank 2"),
        (Stack(memory_format=torch.channels_last), [np.ones(3)], "needs samples of rank 3"),
        (Stack(), [[1, 2], [1]], r"(?s)sample 1: got shape \(1,\).*Pad\(\)"),
        (Stack(), [[[1], [1, 2]]], "inner lists differ"),
        (Stack(dtype=torch.uint8), [1, 256], "sample 1: torch.uint8 cannot hold 256"),
        (Stack(scale=2), [np.ones(1, "c8")], "cannot normalise"),
    ],
)
def test_bad_samples(rule, samples, message):
    with pytest.raises(CollateError, match=message):
        rule(samples)


@pytest.mark.parametrize(
    "arguments",
    [
        {"std": (1, 0, 1)},
        {"std": 1e-60},
        {"mean": (1, 2), "std": (1, 2, 3)},
        {"mean": "imagenet"},
        {"mean": float("nan")},
        {"mean": ()},
        {"scale": (1, 2)},
        {"dtype": torch.uint8, "scale": 2},
        {"dtype": "float32"},
        {"permute": (0, 0)},
        {"permute": (1, 2)},
        {"permute": 1},
        {"memory_format": torch.preserve_format},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(CollateError, match=f"^{next(iter(arguments))}"):
        Stack(**arguments)


CLIPS = list(torch.arange(2 * 3 * 3 * 4 * 5).view(2, 3, 3, 4, 5).byte())
MEAN = torch.tensor([1.0, 20, 50])


@pytest.mark.parametrize("memory_format", [None, torch.channels_last_3d])
@pytest.mark.parametrize(
    ("channel_dim", "shape"), [(0, (3, 1, 1, 1)), (1, (3, 1, 1)), (-3, (3, 1, 1))]
)
def test_channel_dim(kernel, channel_dim, shape, memory_format):
    rule = Stack(mean=MEAN, std=2, channel_dim=channel_dim, memory_format=memory_format)
    assert torch.equal(rule(CLIPS), (torch.stack(CLIPS) - MEAN.view(shape)) / 2)
    assert f"channel_dim={channel_dim}" in repr(pickle.loads(pickle.dumps(rule)))


def test_ambiguous_channel_gives_a_warning():
    with pytest.warns(UserWarning, match="Pass channel_dim"):
        batch = pickle.loads(pickle.dumps(Stack(mean=MEAN)))(CLIPS)
    assert torch.equal(batch, torch.stack(CLIPS) - MEAN.view(3, 1, 1, 1))


@pytest.mark.parametrize("channel_dim", [2, 4, -5])
def test_channel_dim_that_does_not_have_the_channels(channel_dim):
    with pytest.raises(CollateError, match=f"channel_dim={channel_dim}"):
        Stack(mean=MEAN, channel_dim=channel_dim)(CLIPS)
