"""Random pipelines of every step that we know, against torchvision and timm themselves."""

import collections
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import DataLoader

import fastcollate
from fastcollate import Collate, Transform
from fastcollate._images.deferred import ONE_BY_ONE
from fastcollate._images.pipeline import Pipeline
from pictures import (
    MEAN,
    STD,
    described,
    encoded,
    needs_torchvision,
    noise,
    picture,
    seeded,
    to_floats,
    torchvision,
    v1,
    v2,
)
from support import Counts, assert_same

pytestmark = needs_torchvision
LEFT_TO_LIBRARY = "image operation left to its library"
VERSIONS = pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
FILTER = st.sampled_from(["nearest", "bilinear", "bicubic"])
FILL = st.sampled_from([0, 0, 77, (1, 2, 3), 300])
CHANCE = st.sampled_from([0.5, 0.9, 1.0])


def check(transform, *inputs, seeds=range(3)):
    """Compares results, errors, warnings and generators. A first call may use the library."""
    fast = Transform(transform)
    for seed in [*seeds, *seeds]:
        outcomes = []
        for each in (fast, transform):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = described(seeded(each, *inputs, seed=seed))
            outcomes.append((result, {str(warning.message) for warning in caught}))
        assert outcomes[0] == outcomes[1]


@st.composite
def augmentation(draw, version, depth=0):
    def some(*values):
        return draw(st.sampled_from(values))

    def warping():
        return {"interpolation": v1.InterpolationMode(draw(FILTER)), "fill": draw(FILL)}

    def inner():
        return draw(st.lists(augmentation(version, depth + 1), min_size=1, max_size=3))

    filters = list(v1.InterpolationMode)
    makers = [
        lambda: version.ColorJitter(some(0, 0.4), some(0, 2), some(0, 0.9), some(0, 0.1, 0.5)),
        lambda: version.Grayscale(some(1, 3)),
        lambda: version.RandomGrayscale(draw(CHANCE)),
        lambda: version.RandomInvert(draw(CHANCE)),
        lambda: version.RandomPosterize(some(0, 1, 4, 8, 9), draw(CHANCE)),
        lambda: version.RandomSolarize(some(0, 0.5, 128, 255, 256), draw(CHANCE)),
        lambda: version.RandomAdjustSharpness(some(0, 0.3, 2, -1, 1e9), draw(CHANCE)),
        lambda: version.RandomAutocontrast(draw(CHANCE)),
        lambda: version.RandomEqualize(draw(CHANCE)),
        lambda: version.GaussianBlur(some(3, 9)),
        lambda: version.RandomRotation(
            some(30, 180, (90, 90), (0, 0)),
            expand=some(False, True),
            center=some(None, None, (3, 5)),
            **warping(),
        ),
        lambda: version.RandomAffine(
            some(0, 20),
            some(None, (0.1, 0.3)),
            some(None, (0.5, 2)),
            some(None, 10, (0, 5, -20, 20)),
            center=some(None, (0, 0)),
            **warping(),
        ),
        lambda: version.RandomPerspective(some(0.5, 1), draw(CHANCE), **warping()),
        lambda: version.RandomErasing(draw(CHANCE), value=some(0, "random", (1, 2, 3))),
        lambda: version.AutoAugment(some(*v1.AutoAugmentPolicy), **warping()),
        lambda: version.RandAugment(some(1, 3), some(9, 30), **warping()),
        lambda: version.TrivialAugmentWide(**warping()),
        lambda: version.AugMix(some(3, 10), all_ops=some(True, False), **warping()),
        lambda: version.Resize(some(20, (33, 17)), some(*filters)),
        lambda: version.RandomResizedCrop(some(16, 25), interpolation=some(*filters)),
        lambda: version.RandomCrop(12, 2, pad_if_needed=True),
        lambda: version.RandomHorizontalFlip(),
        lambda: version.RandomVerticalFlip(),
        lambda: version.CenterCrop(some(9, 40)),
        lambda: version.Pad(some(2, (1, 2, 3, 4)), some(0, 9), some("constant", "reflect")),
    ]
    if version is v2:
        makers += [
            lambda: v2.RGB(),
            lambda: v2.RandomPhotometricDistort(),
            lambda: v2.RandomZoomOut(draw(FILL), (1, 2)),
            lambda: v2.ScaleJitter((30, 30), (0.5, 1.5)),
            lambda: v2.RandomShortestSize([20, 30], 45),
            lambda: v2.RandomResize(10, 30),
        ]
    if depth < 1:
        makers += [
            lambda: version.RandomApply(inner(), draw(CHANCE)),
            lambda: version.RandomChoice(inner()),
            lambda: version.RandomOrder([*inner(), lambda *x: x[0] if len(x) == 1 else x]),
            lambda: version.Compose(inner()),
        ]
    return some(*makers)()


@st.composite
def pipelines(draw, versions=(v1, v2)):
    version = draw(st.sampled_from(versions))
    steps = draw(st.lists(augmentation(version), min_size=1, max_size=4))
    converting = draw(st.sampled_from([[], [version.PILToTensor()], to_floats(version)[:-1]]))
    at = draw(st.just(len(steps)) | st.integers(0, len(steps)))
    return version.Compose([*steps[:at], *converting, *steps[at:]])


@st.composite
def images(draw):
    side = st.sampled_from([1, 2, 19, 32, 45, 130])
    image = picture(draw(side), draw(side)).convert(
        draw(st.sampled_from(["RGB"] * 5 + ["L", "RGBA"]))
    )
    image.info.update(draw(st.sampled_from([{}, {"dpi": (1, 2)}, {"transparency": 7}])))
    return image


@settings(max_examples=500)
@given(pipelines(), images())
def test_random_pipelines(transform, image):
    check(transform, image)


@settings(max_examples=150)
@given(pipelines(), st.sampled_from([32, 150]), st.booleans())
def test_random_pipelines_in_a_batch(transform, side, is_encoded):
    files = [encoded(picture(side, side, seed)) for seed in range(5)]
    loaded = [fastcollate._images.pillow.open_rgb(each) for each in files]
    transform = v1.Compose([transform, v2.ToImage(), v2.ToPureTensor()])
    collate = Collate({(): Transform(transform)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = seeded(lambda: fastcollate.stack(list(map(transform, loaded))))
        for _ in range(2):
            assert_same(seeded(collate, files if is_encoded else loaded), theirs)


@settings(max_examples=300)
@given(pipelines([v2]), images(), st.data())
def test_random_pipelines_with_masks_and_boxes(transform, image, data):
    wrap, size = torchvision.tv_tensors, image.size[::-1]
    labels = torch.from_numpy(noise(*size, 1)[..., 0] % 5)
    mask = data.draw(
        st.sampled_from([labels, labels[None], labels.long(), labels.expand(2, *size)])
    )
    target = {"mask": wrap.Mask(mask), "label": 3, "weights": torch.ones(3, *size)}
    if data.draw(st.booleans()):
        target["boxes"] = wrap.BoundingBoxes([[0, 0, 9.0, 7]], format="xyxy", canvas_size=size)
        target["points"] = wrap.KeyPoints([[1, 1.0]], canvas_size=size)
    other = Image.fromarray(labels.numpy())
    inputs = [
        (image, target),
        ({"image": image, **target},),
        (image, other),
        (v2.ToImage()(image), target),
    ]
    check(transform, *data.draw(st.sampled_from(inputs)), seeds=range(2))


def usual_steps(version):
    bicubic, lanczos = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.LANCZOS
    jitter = version.ColorJitter(0.4, 0.4, 0.4, 0.1)
    return {
        "jitter": [version.RandomApply([jitter], 0.8), version.RandomGrayscale(0.5)],
        "rotation": [version.RandomRotation(30, bicubic, fill=128)],
        "affine": [version.RandomAffine(10, (0.1, 0.1), (0.9, 1.1), 5)],
        "perspective": [version.RandomPerspective(p=0.8)],
        "tables": [
            *(version.RandomInvert(), version.RandomPosterize(3), version.RandomSolarize(100)),
            *(version.RandomEqualize(), version.RandomAutocontrast()),
        ],
        "choices": [version.RandomOrder([version.RandomChoice([jitter, version.Grayscale(3)])])],
        "sharpness": [version.RandomAdjustSharpness(2), version.Resize(20, lanczos)],
        "auto": [version.AutoAugment(v1.AutoAugmentPolicy.CIFAR10), version.AutoAugment()],
        "rand": [version.RandAugment(3, interpolation=bicubic)],
        "trivial": [version.TrivialAugmentWide(fill=(9, 8, 7))],
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(24):
        (tmp_path / "a" / f"{number}.jpg").write_bytes(encoded(picture(70 + number, 90, number)))
    return functools.partial(torchvision.datasets.ImageFolder, tmp_path)


def assert_loads_alike(dataset, fast=None, **options):
    fast = fast or fastcollate.optimize(DataLoader(dataset, 12, **options))
    for seed in range(3):
        ours, theirs = (
            seeded(list, x, seed=seed) for x in (fast, DataLoader(dataset, 12, **options))
        )
        assert_same(ours, theirs)


def assert_is_native(dataset, capsys):
    counted = Counts()
    assert_loads_alike(dataset, fastcollate.optimize(DataLoader(dataset, 12), explain=True))
    assert not counted.fallbacks(ONE_BY_ONE)
    assert not counted.fallbacks(LEFT_TO_LIBRARY)
    assert "its images are transformed natively" in capsys.readouterr().out


@pytest.mark.parametrize("name", usual_steps(v1) if v1 else [])
@VERSIONS
def test_usual_steps_are_native(folder, capsys, version, name):
    steps = version.RandomResizedCrop(32), *usual_steps(version)[name], *to_floats(version)
    assert_is_native(folder(version.Compose([*steps, version.RandomErasing()])), capsys)


@pytest.mark.parametrize("name", ["auto", "rand", "trivial"])
@VERSIONS
def test_choices_and_erasing_are_planned_with_no_python_for_each_image(folder, version, name):
    erasing = version.RandomErasing(0.9, (0.3, 0.9), value=(0.5, -1, 2))
    steps = version.RandomCrop(32), *usual_steps(version)[name], *to_floats(version), erasing
    with mock.patch.object(Pipeline, "record", side_effect=AssertionError):
        assert_loads_alike(folder(version.Compose(steps)))


@pytest.mark.parametrize("value", [0, "random"])
def test_users_collate_function_gets_the_strides_of_erased_images(folder, value):
    transform = v2.Compose([v2.CenterCrop(32), *to_floats(v2), v2.RandomErasing(value=value)])
    assert_loads_alike(folder(transform), collate_fn=described)


def test_preset_of_pretrained_weights_is_native(folder, capsys):
    assert_is_native(folder(torchvision.models.ResNet50_Weights.DEFAULT.transforms()), capsys)


@pytest.mark.parametrize("name", ["FiveCrop", "TenCrop"])
def test_crops_of_one_file_decode_it_once(folder, name):
    assert_loads_alike(folder(v2.Compose([v2.Resize(40), getattr(v2, name)(24), *to_floats(v2)])))

    def to_batch(crops):
        return torch.stack([v1.ToTensor()(each) for each in crops])

    dataset = folder(v1.Compose([v1.Resize(40), getattr(v1, name)(24), to_batch]))
    assert_loads_alike(dataset)
    render = mock.Mock(wraps=fastcollate._core.render_images)
    with mock.patch.object(fastcollate._core, "render_images", render):
        list(fastcollate.optimize(DataLoader(dataset, 12)))
    sources = [job[0] for call in render.call_args_list for job in call.args[0]]
    assert sum(isinstance(each, fastcollate._core.Jpeg) for each in sources) <= len(dataset)


@VERSIONS
def test_steps_in_floating_point_are_recorded_for_the_library(folder, capsys, version):
    steps = version.CenterCrop(32), version.GaussianBlur(5), version.AugMix(), version.PILToTensor()
    dataset, counted = folder(version.Compose([*steps, version.ColorJitter(0.1, 0.2)])), Counts()
    assert_loads_alike(dataset, fastcollate.optimize(DataLoader(dataset, 12), explain=True))
    assert counted.fallbacks(LEFT_TO_LIBRARY)
    assert not counted.fallbacks(ONE_BY_ONE)
    said = capsys.readouterr().out
    assert all(f"the library runs {name}" in said for name in ("GaussianBlur", "AugMix", "ColorJ"))


def test_image_and_mask_are_native():
    mask = torchvision.tv_tensors.Mask(torch.from_numpy(noise(90, 120, 1)[..., 0]))
    steps = v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3), *to_floats(v2)
    counted = Counts()
    check(v2.Compose(steps), picture(90, 120), mask)
    assert not counted.fallbacks(ONE_BY_ONE)
    assert not counted.fallbacks(LEFT_TO_LIBRARY)


@pytest.mark.parametrize(
    "place",
    [
        lambda: (ImageOps, "equalize", lambda image: image),
        lambda: (ImageEnhance.Color, "enhance", lambda self, factor: self.image),
        lambda: (Image.Image, "rotate", lambda self, *_, **__: self),
        lambda: (v1.functional, "adjust_brightness", lambda image, factor: image),
        lambda: (v1.autoaugment, "_apply_op", lambda image, *_, **__: image),
    ],
)
def test_patch_of_an_operation_counts(folder, place):
    dataset = folder(v1.Compose([v1.CenterCrop(32), v1.RandAugment(5), v1.ToTensor()]))
    assert_loads_alike(dataset, fast := fastcollate.optimize(DataLoader(dataset, 12)))
    with mock.patch.object(*place()):
        assert_loads_alike(dataset, fast)


def test_edited_settings_count(folder):
    steps = [v1.CenterCrop(32), augment := v1.RandAugment(), v1.ToTensor(), v1.RandomErasing()]
    fast = fastcollate.optimize(DataLoader(dataset := folder(v1.Compose(steps)), 12))
    for step, name, value in [(augment, "magnitude", 25), (steps[3], "p", 1), (augment, "fill", 9)]:
        list(fast)
        setattr(step, name, value)
        assert_loads_alike(dataset, fast)


@pytest.mark.parametrize("shape", [(3, 16, 16), (3, 16, 1), (3, 1, 1)])
@VERSIONS
def test_mean_for_each_pixel(version, shape):
    mean = torch.linspace(0, 1, int(np.prod(shape))).view(shape)
    check(version.Compose([v1.ToTensor(), version.Normalize(mean, STD)]), picture(16, 16))


@VERSIONS
def test_none_among_the_steps_raises(version):
    check(version.Compose([None, version.PILToTensor()]), picture(9, 9))
    check(version.RandomApply([None]), picture(9, 9))


def test_blur_under_autocast_has_its_dtype(folder):
    dataset = folder(v2.Compose([v2.CenterCrop(32), *to_floats(v2), v2.GaussianBlur(3)]))
    fast = fastcollate.optimize(DataLoader(dataset, 12))
    assert_loads_alike(dataset, fast)
    with torch.autocast("cpu"):
        assert_loads_alike(dataset, fast)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide", "AugMix"])
def test_edited_choice_of_operations_counts(folder, name):
    step = getattr(v2, name)()
    dataset = folder(v2.Compose([v2.CenterCrop(32), step, v2.PILToTensor()]))
    list(fast := fastcollate.optimize(DataLoader(dataset, 12)))
    step._AUGMENTATION_SPACE = dict(list(step._AUGMENTATION_SPACE.items())[1:])
    assert_loads_alike(dataset, fast)
    del step._AUGMENTATION_SPACE["Rotate"]
    assert_loads_alike(dataset, fast)


def test_setting_that_is_assigned_during_a_batch_spares_earlier_images(folder):
    def load(wrap):
        normalize = v1.Normalize([0.0], [1.0])

        def shift_mean(label):
            normalize.mean = [normalize.mean[0] + 1]
            return label

        steps = v1.CenterCrop(32), v1.ToTensor(), v1.GaussianBlur(3), normalize
        return list(wrap(DataLoader(folder(v1.Compose(steps), shift_mean), 12)))

    assert_same(seeded(load, fastcollate.optimize), seeded(load, iter))


def _stamp(image):
    image.putpixel((0, 0), (image.getpixel((0, 0))[0] // 2, 0, 0))
    return image


@pytest.mark.parametrize("name", ["lambda", "erasing", "normalize"])
def test_image_that_comes_twice_and_is_edited_in_place(name):
    steps = {
        "lambda": [v1.RandomApply([_stamp]), v1.ToTensor()],
        "erasing": [v1.RandomErasing(inplace=True)],
        "normalize": [v1.RandomApply([v1.Normalize(MEAN, STD, inplace=True)])],
    }
    transform = v1.Compose([v1.RandomHorizontalFlip(), *steps[name]])

    def load(collate):
        image = Image.new("RGB", (20, 20), "white") if name == "lambda" else torch.ones(3, 20, 20)
        return collate([image] * 16)

    theirs = seeded(load, lambda images: torch.stack(list(map(transform, images))))
    assert_same(seeded(load, Collate({(): Transform(transform)})), theirs)


@pytest.mark.parametrize("name", ["ToPILImage", "ToPureTensor", "ConvertImageDtype"])
def test_step_that_passes_a_pil_image_on_returns_that_object(name):
    image = picture(140, 150)
    assert Transform(getattr(v2, name)())(image) is image


def test_pillow_with_other_arithmetic_loses_only_that_operation(folder, monkeypatch):
    from fastcollate._integrations.torchvision.functions import WAYS

    blend = Image.core.blend
    monkeypatch.setattr(Image.core, "blend", lambda a, b, alpha: blend(a, b, alpha * 1.01))
    kernel = WAYS["adjust_brightness"][0].kernel_of(v1.functional.adjust_brightness)
    monkeypatch.setattr(kernel.check, "answers", {})
    steps = v1.CenterCrop(32), v1.RandomRotation(9), v1.ColorJitter(0.4), v1.ToTensor()
    counted = Counts()
    assert_loads_alike(folder(v1.Compose(steps)))
    assert counted.fallbacks(LEFT_TO_LIBRARY) == 3 * 24
    assert not counted.fallbacks(ONE_BY_ONE)


TIMM_OPTIONS = {
    "deit": {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"},
    "weighted": {"auto_augment": "rand-m7-n4-t3aw", "interpolation": "random", "re_prob": 0.9},
    "policy": {"auto_augment": "v0-mstd0.5", "re_prob": 1, "re_count": 3, "re_mode": "rand"},
    "three": {"auto_augment": "3a", "grayscale_prob": 0.3, "color_jitter_prob": 0.8},
    "keep_ratio": {"train_crop_mode": "rkrc", "vflip": 0.5},
    "keep_ratio_random": {"train_crop_mode": "rkrr", "use_prefetcher": True},
    "validation": {"is_training": False},
    "border": {"is_training": False, "crop_mode": "border", "crop_border_pixels": 2},
}


@pytest.mark.parametrize("name", TIMM_OPTIONS)
def test_transforms_of_timm_are_native(folder, capsys, name):
    timm = pytest.importorskip("timm")
    options = {"is_training": True, "interpolation": "bicubic", "mean": MEAN, "std": STD}
    transform = timm.data.create_transform(32, **options | TIMM_OPTIONS[name])
    assert_is_native(folder(transform), capsys)
    for image in picture(1, 1), picture(40, 50).convert("L"), picture(9, 90).convert("P"):
        check(transform, image, seeds=range(8))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_timms_arrays_have_its_strides(mode):
    timm = pytest.importorskip("timm")
    steps = v1.RandomResizedCrop(20), timm.data.transforms.ToNumpy()
    check(v1.Compose(steps), picture(140, 150).convert(mode))


def test_explaining_draws_nothing(folder):
    timm = pytest.importorskip("timm")
    transform = timm.data.create_transform(32, is_training=True, **TIMM_OPTIONS["deit"])
    loader = DataLoader(folder(v1.Compose([v1.AugMix(), v2.ColorJitter(1), transform])), 2)
    explained = seeded(lambda: fastcollate.optimize(loader, explain=True))
    assert torch.equal(explained[1], seeded(collections.Counter)[1])


def test_overlapping_views_are_edited_in_place_in_sample_order():
    erasing = v1.RandomApply([v1.RandomErasing(1, inplace=True)])
    transform = v1.Compose([erasing, v1.ConvertImageDtype(torch.float32)])

    def views():
        strip = torch.from_numpy(noise(40, 90)).permute(2, 0, 1)
        return [strip[..., left : left + 40] for left in range(0, 50, 5)]

    theirs = seeded(lambda: torch.stack(list(map(transform, views()))))
    assert_same(seeded(Collate(default=Transform(transform)), views()), theirs)
