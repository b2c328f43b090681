"""Unusual code of the user's, which gives under ``optimize`` what it gives under torch."""

import contextlib
import dataclasses
import functools
import importlib
import typing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastcollate
from pictures import needs_torchvision
from written import LENGTH, dataset_class


def first_batch(body, wrap=fastcollate.optimize, **held):
    return next(iter(wrap(DataLoader(dataset_class(body)(**held), 4))))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_list_after_a_slice_is_placed_as_its_library_places_it(convert):
    cubes = convert(np.arange(LENGTH * 4).reshape(LENGTH, 2, 2))
    expected = [[0, 1], [2, 3]] if convert is torch.tensor else [[0, 2], [1, 3]]
    assert first_batch("return self.x[i, :, [0, 1]]", x=cubes)[0].tolist() == expected


def test_missing_category_makes_only_its_own_row_float():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"group": pd.Categorical([1, None] * 6), "id": range(LENGTH)})
    batch = first_batch("return str(self.frame.iloc[i]['id'])", frame=frame)
    assert batch == [str(frame.iloc[row]["id"]) for row in range(4)]


def test_row_of_a_frame_takes_an_ellipsis():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": range(LENGTH), "b": range(LENGTH)})
    assert first_batch("return self.frame.iloc[i][...]['b']", frame=frame).tolist() == [0, 1, 2, 3]


def first_batch_of_images(body, **held):
    """The body starts with a pending ``image``, and with ``x``, which is its pending tensor."""
    from PIL import Image
    from torchvision.transforms import functional

    start = "image = self.Image.fromarray(self.pixels)\nx = self.TF.to_tensor(image)\n"
    pixels = np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8)
    return first_batch(start + body, Image=Image, TF=functional, pixels=pixels, **held)


@typing.runtime_checkable
class HasShape(typing.Protocol):
    shape: tuple


@needs_torchvision
@pytest.mark.parametrize("kind", [torch.FloatTensor, (int, torch.FloatTensor), HasShape])
def test_class_with_its_own_instance_check_gets_the_real_value(kind):
    assert first_batch_of_images("return isinstance(x, self.kind)", kind=kind).all()


@needs_torchvision
def test_eval_in_a_comprehension_sees_the_real_value():
    (names,) = first_batch_of_images("return [eval('type(each).__name__') for each in [x]]")
    assert set(names) == {"Tensor"}


@needs_torchvision
@pytest.mark.parametrize(
    "body",
    [
        "with torch.inference_mode():\n    x.sum()\nreturn not x.is_inference()",
        "with torch.inference_mode():\n    y = x * 2\nreturn y.is_inference()",
        "torch.set_default_dtype(torch.float64)\n"
        "try:\n    y = self.TF.pil_to_tensor(image) / 255\n"
        "finally:\n    torch.set_default_dtype(torch.float32)\n"
        "return y.clone().dtype is torch.float64",
    ],
)
def test_tensor_is_made_under_the_settings_of_its_own_line(body):
    assert first_batch_of_images(body).all()


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@needs_torchvision
@pytest.mark.parametrize("header", ["with self.context():", "with self.context() as self.entered:"])
@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, in_float64, functools.partial(torch.autocast, "cpu"), torch.no_grad],
)
def test_context_that_the_dataset_holds_acts_on_its_own_block(header, context):
    body = (
        f"{header}\n    x.sum()\n    y = self.TF.gaussian_blur(self.TF.to_tensor(image), 3)\n"
        "z = self.TF.to_tensor(image)\n"
        "return [(each.is_inference(), str(each.dtype), each) for each in (x, y, z)]"
    )
    ours = first_batch_of_images(body, context=context)
    theirs = first_batch_of_images(body, wrap=iter, context=context)
    for (flags, dtypes, pixels), expected in zip(ours, theirs, strict=True):
        assert (flags.tolist(), dtypes) == (expected[0].tolist(), expected[1])
        assert torch.equal(pixels, expected[2])


@dataclasses.dataclass(frozen=True)
class MissingError(Exception):
    index: int


def test_frozen_exception_arrives_as_it_was_raised():
    with pytest.raises(MissingError) as caught:
        first_batch("raise self.kind(i)", kind=MissingError)
    assert caught.value.index == 0


def assert_same_images(body, make_held):
    """Each loader gets its own attributes from `make_held`, since the body edits them."""
    batches = []
    for wrap in fastcollate.optimize, iter:
        torch.manual_seed(0)
        batches.append(first_batch_of_images(body, wrap=wrap, **make_held()))
    assert torch.equal(*batches)


@needs_torchvision
@pytest.mark.parametrize("version", ["torchvision.transforms", "torchvision.transforms.v2"])
@pytest.mark.parametrize("kind", [list, torch.tensor, np.array])
def test_mean_that_is_edited_in_place_spares_earlier_images(version, kind):
    from torchvision import transforms

    library = importlib.import_module(version)

    def make_held():
        normalize = library.Normalize(kind([0.0] * 3), [1.0] * 3)
        steps = [transforms.ToTensor(), normalize, library.Resize(9)]
        return {"normalize": normalize, "steps": library.Compose(steps)}

    assert_same_images("self.normalize.mean[0] = i\nreturn self.steps(image)", make_held)


@needs_torchvision
def test_fill_of_augmix_that_is_edited_in_place_spares_earlier_images():
    from torchvision import transforms

    def make_held():
        mix = transforms.AugMix(10, 9, fill=[0, 0, 0])
        return {"mix": mix, "steps": transforms.Compose([mix, transforms.ToTensor()])}

    assert_same_images("self.mix.fill[0] = 9 * i\nreturn self.steps(image)", make_held)
