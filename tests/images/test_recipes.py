"""Recording and executing: hand-overs, guards, trust, damaged files and the deferred image."""

import functools
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import fastcollate
from fastcollate import Collate, Transform
from fastcollate._images import batch, executor, resizing, sources, steps
from fastcollate._images.deferred_image import DeferredImage
from fastcollate._images.recipe import Recipe, source_of
from pictures import (
    assert_same_image,
    encoded,
    needs_torchvision,
    opened,
    picture,
    seeded,
    to_floats,
    torchvision,
    training,
    v1,
    v2,
)
from support import Counts, assert_same

pytestmark = needs_torchvision
IMAGES = [picture(150, 170, seed) for seed in range(4)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    for number, image in enumerate(IMAGES):
        (tmp_path / "a" / f"{number}.jpg").write_bytes(encoded(image))
    return functools.partial(torchvision.datasets.ImageFolder, tmp_path)


def assert_loads_alike(dataset, fast=None):
    fast = fast or fastcollate.optimize(DataLoader(dataset, 4))
    assert_same(seeded(list, fast), seeded(list, DataLoader(dataset, 4)))


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_unknown_step_gets_the_same_image_between_the_same_draws(folder, version, position):
    seen = []

    def unknown(image):
        details = image.stride() if torch.is_tensor(image) else image.info
        seen.append((type(image), details, np.array(image).tobytes(), torch.rand(()).item()))
        return image

    transform = training(version)
    transform.transforms.insert(position, unknown)
    assert_loads_alike(folder(transform))
    assert seen[:4] == seen[4:]


def test_step_that_refills_one_image_is_read_in_its_turn(folder):
    canvas = Image.new("RGB", (30, 30))
    assert_loads_alike(folder(v1.Compose([lambda x: canvas.paste(x) or canvas, v1.ToTensor()])))


@pytest.mark.parametrize("name", ["blur", "floats"])
def test_operation_without_a_kernel_is_recorded_and_explained(folder, capsys, name):
    chosen = {"blur": [v1.GaussianBlur(3), v1.ToTensor()], "floats": [v1.ToTensor(), v1.Resize(9)]}[
        name
    ]
    dataset, counted = folder(v1.Compose(chosen)), Counts()
    assert_loads_alike(dataset, fastcollate.optimize(DataLoader(dataset, 4), explain=True))
    assert counted.fallbacks("image operation left to its library")
    assert not counted.fallbacks(batch.ONE_BY_ONE)
    said = capsys.readouterr().out
    assert "not native: the library runs" in said
    assert "transformed natively" not in said


@pytest.mark.parametrize(
    "place",
    [
        lambda: (v1.RandomHorizontalFlip, "forward", lambda self, image: image),
        lambda: (v1.functional, "hflip", lambda image: image),
        lambda: (v1.functional, "normalize", lambda tensor, *_: tensor),
        lambda: (v1.Compose, "__call__", lambda self, image: torch.zeros(1)),
        lambda: (Image.Image, "transpose", lambda self, method: self),
        lambda: (Image, "open", lambda file, opens=Image.open: opens(file).rotate(180)),
        lambda: (torch, "rand", lambda *size: torch.ones(*size)),
    ],
)
def test_patch_after_the_first_batch_counts(folder, place):
    fast = fastcollate.optimize(DataLoader(dataset := folder(training()), 4))
    list(fast)
    with mock.patch.object(*place()):
        assert_loads_alike(dataset, fast)
    counted = Counts()
    assert_loads_alike(dataset, fast)
    assert not counted.fallbacks(batch.ONE_BY_ONE)


def test_edits_in_place_and_derived_settings_count(folder):
    crop, mean = v2.RandomCrop(180, pad_if_needed=True), torch.zeros(3)
    chosen = [crop, *to_floats(v2)[:2], v1.Normalize(mean, [1, 1, 1]), v2.ToPureTensor()]
    fast = fastcollate.optimize(DataLoader(dataset := folder(v2.Compose(chosen)), 4))
    for edit in (
        lambda: setattr(crop, "fill", 200),
        lambda: mean.add_(1),
        lambda: chosen[3].std.__setitem__(0, 2),
    ):
        list(fast)
        edit()
        assert_loads_alike(dataset, fast)


def test_pillows_constant_for_a_filter_is_native(folder):
    counted = Counts()
    assert_loads_alike(folder(v2.Compose([v2.Resize((8, 8), Image.BICUBIC), v2.PILToTensor()])))
    assert not counted.fallbacks(batch.ONE_BY_ONE)
    assert not counted.fallbacks("image operation left to its library")


def test_pillow_that_rounds_differently_loses_only_its_resize(folder, monkeypatch):
    resize = Image.core.new("L", (1, 1)).__class__.resize

    def rounding_otherwise(self, size, resample=None):  # only when it shrinks to that size
        result = self._new(resize(self.im, size, resample, (0, 0, *self.size)))
        return result.point(lambda x: x | 1) if size[0] == 24 < self.width else result

    as_built = type(resize_in := rounding_otherwise)(
        resize_in.__code__, vars(Image), closure=resize_in.__closure__
    )
    monkeypatch.setattr(Image.Image, "resize", as_built)
    monkeypatch.setattr(resizing._RESIZING, "answers", {})
    monkeypatch.setattr(resizing, "_checked_sizes", {})
    monkeypatch.setattr(steps._STEPS, "answers", {})
    counted = Counts()
    assert_loads_alike(folder(training()))
    assert counted.fallbacks("image operation left to its library")
    assert not counted.fallbacks(batch.ONE_BY_ONE)


def test_bug_of_ours_is_not_reported_as_a_fallback(folder, monkeypatch):
    monkeypatch.setattr(executor, "_for_engine", mock.Mock(side_effect=NameError("ours")))
    with pytest.raises(NameError, match="ours"):
        list(fastcollate.optimize(DataLoader(folder(training(), abs), 4)))


def with_bad_table(image):
    data = bytearray(encoded(image))
    start = data.index(b"\xff\xc4") + 5
    data[start], data[start + 2] = 3, data[start + 2] - 3  # more codes of one bit than there are
    return bytes(data)


DAMAGES = {
    "png": lambda image: encoded(image, "PNG")[:2000],
    "progressive": lambda image: encoded(image, progressive=True)[:2000],
    "table": with_bad_table,
    "photoshop": lambda image: (
        b"\xff\xd8\xff\xed\x00\x16Photoshop 3.0\x008BIM\x04\x04" + encoded(image)[2:]
    ),
}


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_file_stops_the_draws_where_torch_stops_them(folder, damage, labelled):
    draws = []

    def label(value):  # The other thread stands for the training loop.
        (other := threading.Thread(target=lambda: draws.append(torch.rand(()).item()))).start()
        other.join()
        return value

    dataset = folder(training(), label if labelled else None)
    with open(dataset.samples[2][0], "wb") as file:
        file.write(DAMAGES[damage](IMAGES[0]))
    theirs = seeded(list, DataLoader(dataset, 4))
    assert_same(seeded(list, fastcollate.optimize(DataLoader(dataset, 4))), theirs)
    assert draws[: len(draws) // 2] == draws[len(draws) // 2 :]


def test_files_that_wait_are_bounded(monkeypatch):
    files = [encoded(image, format) for image in IMAGES for format in ("JPEG", "PNG")] * 3
    monkeypatch.setattr(batch, "BYTES_FOR_A_THREAD", 1)
    loads = mock.Mock(wraps=sources.pillow.open_rgb)
    monkeypatch.setattr(sources.pillow, "open_rgb", loads)
    ahead = []
    transform = v1.Compose([training(), lambda x: ahead.append(loads.call_count) or x])
    sources.decoder_obstacle()
    ours = seeded(Collate(default=Transform(transform), threads=1), files)
    assert max(np.diff(ahead[2:])) == 1
    assert_same(ours, seeded(lambda: torch.stack([transform(opened(each)) for each in files])))


def test_direct_call_does_what_the_transform_does():
    transform = v2.Compose([v2.RandomCrop(32), v2.PILToTensor()])
    assert_same(seeded(Transform(transform), IMAGES[:2]), seeded(transform, IMAGES[:2]))
    assert Transform(lambda *, image, self: (image, self))(image=1, self=2) == (1, 2)


@pytest.mark.parametrize("loader", [DataLoader, fastcollate.DataLoader])
def test_as_the_collate_function_it_still_makes_a_batch(loader):
    transform = v2.Compose([v2.RandomCrop(32), v2.PILToTensor()])
    expected = DataLoader(IMAGES, 4, collate_fn=lambda x: torch.stack(list(map(transform, x))))
    ours = loader(IMAGES, 4, collate_fn=Transform(transform))
    for each in (ours, fastcollate.optimize(ours)):
        assert_same(seeded(list, each), seeded(list, expected))


def test_deferred_image_extends_its_recipe_until_pixels_are_needed():
    def steps_of(image):
        cropped = image.crop((3, 5, 160, 90)).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return cropped.resize((40, 30)).resize((21, 20), Image.Resampling.LANCZOS)

    deferred, expected = steps_of(DeferredImage(Recipe(source_of(IMAGES[0])))), steps_of(IMAGES[0])
    assert (type(deferred), deferred.size, deferred.mode) == (DeferredImage, (21, 20), "RGB")
    assert_same_image(deferred.crop((-1, 0, 30, 9)), expected.crop((-1, 0, 30, 9)))
    assert type(deferred) is Image.Image
    assert deferred == expected
    transform = v2.Compose([v2.Resize(None, max_size=50), v2.PILToTensor()])
    assert_same(Transform(transform)(IMAGES[0]), transform(IMAGES[0]))


@pytest.mark.parametrize("kept", [torch.zeros(2, 3, 150, 170), np.zeros((2, 3, 150, 170), "f")])
def test_result_that_the_step_keeps_is_read_when_torch_would_stack_it(folder, kept):
    transform = v1.Compose([v1.ToTensor(), lambda image: torch.as_tensor(kept[1]).copy_(image)])
    assert_loads_alike(folder(transform))


@pytest.mark.parametrize("name", ["Resize", "CenterCrop"])
def test_step_of_v1_drops_the_class_of_a_tv_tensor(name):
    step = getattr(v1, name)((16, 20))
    transform = v1.Compose([v2.ToImage(), step, v2.ToDtype(torch.float32, scale=True)])
    fast = Transform(transform)
    assert [type(fast(image)) for image in IMAGES] == [type(transform(each)) for each in IMAGES]


def test_unknown_first_step_gets_an_image_that_is_only_opened(folder):
    def draft(image):
        image.draft("RGB", (30, 30))
        return image

    assert_loads_alike(folder(v1.Compose([draft, v1.ToTensor()]), loader=Image.open))


def test_step_that_edits_the_original_tensor_runs_in_its_turn():
    transform = v1.Compose([v1.CenterCrop(8), v1.Normalize([0.5] * 3, [0.3] * 3, inplace=True)])
    ours, theirs = torch.ones(2, 3, 8, 8)
    transform(theirs)
    with pytest.raises(TypeError):
        Collate({0: Transform(transform)})([(ours, 0), (None, 0)])
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torchvision.tv_tensors.set_return_type("TVTensor"),
        lambda: mock.patch.object(v2.Transform, "_call_kernel", lambda _, __, x, *a, **k: x),
    ],
    ids=["return_type", "dispatch"],
)
def test_change_to_the_dispatch_of_v2_counts(folder, change):
    chosen = [v2.CenterCrop(9), v2.ToImage(), v1.ConvertImageDtype(torch.float32)]
    dataset = folder(v1.Compose(chosen))
    assert_loads_alike(dataset, fast := fastcollate.optimize(DataLoader(dataset, 4)))
    with change():
        assert_loads_alike(dataset, fast)


def test_step_that_sets_the_size_of_a_later_one_counts_at_once(folder):
    resize = v1.Resize(20)

    def choose_scale(image):
        resize.size = int(torch.randint(20, 60, ()))
        return image

    assert_loads_alike(folder(v1.Compose([choose_scale, resize, v1.CenterCrop(16), v1.ToTensor()])))


def test_crop_of_a_tensor_that_the_step_keeps_stays_a_view(folder):
    kept = torch.zeros(3, 150, 170, dtype=torch.uint8)
    assert_loads_alike(folder(v1.Compose([v1.PILToTensor(), kept.copy_, v1.CenterCrop(16)])))
