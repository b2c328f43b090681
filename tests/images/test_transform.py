"""`Transform` against torchvision: pixels, types, errors and random draws."""

import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, default_collate

import fastcollate
from fastcollate import ArrayDataset, Collate, Transform, _core
from fastcollate._images.resizing import _RESIZING
from fastcollate._images.steps import _STEPS
from pictures import (
    assert_same_image,
    encoded,
    needs_torchvision,
    noise,
    opened,
    picture,
    seeded,
    to_floats,
    torchvision,
    training,
    v1,
    v2,
)
from support import Counts, assert_same, fetch

pytestmark = needs_torchvision
SIDE = st.integers(1, 70)
SIZE = st.one_of(SIDE, st.tuples(SIDE, SIDE))
PADDING = st.one_of(st.integers(0, 9), *(st.tuples(*[st.integers(0, 9)] * n) for n in (2, 4)))
BORDER = st.fixed_dictionaries(
    {
        "padding_mode": st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
        "fill": st.sampled_from([0, 0, 200, (1, 2, 3)]),
    }
)
FILTER = st.sampled_from(["nearest", "bilinear", "bicubic"])


@st.composite
def geometric(draw, version):
    def resizing():
        return {"interpolation": v1.InterpolationMode(draw(FILTER))}

    makers = [
        lambda: version.Resize(draw(SIZE), **resizing()),
        lambda: version.Resize(draw(SIDE), max_size=71, **resizing()),
        lambda: version.CenterCrop(draw(SIZE)),
        lambda: version.RandomCrop(
            draw(SIZE), draw(st.none() | PADDING), draw(st.booleans()), **draw(BORDER)
        ),
        lambda: version.RandomResizedCrop(
            draw(SIZE), draw(st.sampled_from([(0.08, 1), (0.9, 1)])), **resizing()
        ),
        lambda: version.RandomHorizontalFlip(0.7),
        lambda: version.RandomVerticalFlip(),
        lambda: version.Pad(draw(PADDING), **draw(BORDER)),
    ]
    return draw(st.sampled_from(makers))()


@st.composite
def jobs(draw):
    version, channels = draw(st.sampled_from([v1, v2])), draw(st.sampled_from([3, 3, 1]))
    steps = draw(st.lists(geometric(version), min_size=1, max_size=3))
    steps.insert(draw(st.integers(0, len(steps))), version.PILToTensor())
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]))
    tail = [
        version.ConvertImageDtype(dtype),
        version.Normalize([0.4] * channels, [0.3, 0.2, 0.7][:channels]),
    ]
    steps += tail[: draw(st.integers(0, 2))] + [version.RandomHorizontalFlip()] * draw(
        st.booleans()
    )
    sizes = draw(
        st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1, max_size=3)
    )
    arrays = [
        noise(*size, channels).squeeze(2) if channels == 1 else noise(*size) for size in sizes
    ]
    return version.Compose(steps), list(map(Image.fromarray, arrays))


def check(transform, images, samples=None):
    fast = Transform(transform)
    # The first call learns the layout from torchvision, so the second is the one that is native.
    for image, sample in [*zip(images, samples or images, strict=True)] * 2:
        (ours, our_state), (theirs, state) = (
            seeded(fast, sample),
            seeded(transform, image),
        )
        assert_same_image(ours, theirs)
        assert not torch.is_tensor(ours) or ours.stride() == theirs.stride()
        assert torch.equal(our_state, state)
    theirs, state = seeded(lambda: fastcollate.stack(list(map(transform, images))))
    assert_same(seeded(Collate({(): fast}), samples or images), (theirs, state))


@settings(max_examples=150)
@given(jobs())
def test_random_pipelines(kernel, job):
    check(*job)


@settings(max_examples=100)
@given(jobs())
def test_first_use_check_finds_nothing_to_refuse(job):
    """Or a fault would only show as a lost speed."""
    transform, images = job
    if isinstance(seeded(transform, Image.new(images[0].mode, (99, 99)))[0], tuple):
        return  # Torchvision refuses these settings.
    for each in (_STEPS, _RESIZING):
        each.answers.clear()
    seeded(Collate(default=Transform(transform)), images * 2)
    assert [key for key, passed in _STEPS.answers.items() if not passed] == []
    resizes = {key[:2] + key[2][:1] for key in _RESIZING.answers}
    assert resizes == {key[:2] + key[2][:1] for key, passed in _RESIZING.answers.items() if passed}


SIZES = [(90, 130), (131, 67), (20, 21), (1, 1), (400, 30)]
PICTURES = [picture(*size, seed) for seed, size in enumerate(SIZES)]


@pytest.mark.parametrize("form", ["pil", "bytes", "str", "path", "array", "tensor", "tv_image"])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_every_form_of_sample_is_native(version, form, tmp_path):
    files = [encoded(each) for each in PICTURES]
    images, transform = list(map(opened, files)), training(version)
    paths = [tmp_path / f"ф {n}.jpg" for n in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    samples = {"bytes": files, "str": list(map(str, paths)), "path": paths}.get(form)
    if form in ("array", "tensor", "tv_image"):
        convert = {"array": np.array, "tensor": v1.PILToTensor(), "tv_image": v2.ToImage()}[form]
        first = v1.ToPILImage() if version is v1 else v2.ToImage()
        images, transform = list(map(convert, images)), version.Compose([first, transform])
    counted = Counts()
    check(transform, images, samples)
    assert not counted.fallbacks("images transformed one by one")
    assert not (_core.jpeg_decoder() and counted.fallbacks("image decoded by Pillow"))


def test_many_draws_of_a_crop():
    images = [Image.fromarray(noise(37 + n % 50, 90 - n % 70)) for n in range(3000)]
    transform = v1.Compose(
        [v1.RandomResizedCrop(2, ratio=(0.2, 3)), v1.RandomCrop(1), v1.ToTensor()]
    )
    assert_same(
        seeded(Transform(transform), images),
        seeded(lambda: torch.stack(list(map(transform, images)))),
    )


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_other_steps_run_as_they_are_in_their_places(version):
    steps = [
        version.RandomResizedCrop(32),
        version.ColorJitter(0.4, 0.4, 0.4),
        version.RandomHorizontalFlip(),
        version.RandAugment(),
        version.Resize(24),
        *to_floats(version),
        version.RandomErasing(),
        version.CenterCrop(26),
        lambda image: image + torch.rand(()),
    ]
    files = list(map(encoded, PICTURES))
    counted = Counts()
    check(version.Compose(steps), list(map(opened, files)), files)
    assert counted.fallbacks("images transformed one by one")


@pytest.mark.parametrize("mode", ["RGBA", "P", "1", "I;16", "CMYK", "F"])
def test_other_modes(mode):
    images = [each.convert("L").convert(mode) for each in PICTURES]
    check(v1.Compose([v1.Resize((9, 9), v1.InterpolationMode.NEAREST), v1.ToTensor()]), images)


def test_boxes_and_masks_follow_their_image():
    wrap = torchvision.tv_tensors
    boxes = wrap.BoundingBoxes([[5, 5, 60, 70]], format="xyxy", canvas_size=SIZES[0])
    target = {"boxes": boxes, "mask": wrap.Mask(torch.randint(3, SIZES[0]))}
    transform, image = training(v2), PICTURES[0]
    expected = seeded(lambda: default_collate([transform(image, target) for _ in range(2)]))
    fast, data = Transform(transform), encoded(image, "PNG")
    assert_same(seeded(Collate({(): fast}), [(image, target), (data, target)]), expected)
    assert_same(
        seeded(lambda: default_collate([fast(image, target), fast((data, target))])), expected
    )


def test_as_a_collate_function_and_as_a_rule():
    transform, samples = training(), [(image, n) for n, image in enumerate(PICTURES)]
    expected = seeded(lambda: default_collate([(transform(image), n) for image, n in samples]))
    fast = pickle.loads(pickle.dumps(Transform(transform)))
    for collate in (fast, Collate({0: fast}), Collate(default=fast)):
        assert_same(seeded(collate, samples), expected)


def test_frames_of_a_memmap_are_read_where_they_lie(tmp_path):
    frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", np.uint8, (6, 40, 50, 3))
    frames[:] = noise(240, 50).reshape(frames.shape)
    transform = v1.Compose([v1.ToPILImage(), training()])
    expected = seeded(
        fetch,
        ArrayDataset(frames),
        [5, 0, 2],
        lambda samples: [torch.stack([transform(x) for (x,) in samples])],
    )
    assert_same(
        seeded(fetch, ArrayDataset(frames), [5, 0, 2], Collate({0: Transform(transform)})), expected
    )
    assert "images transformed one by one" not in fastcollate.stats()["fallbacks"]


def test_later_changes_hooks_and_subclasses_count():
    class Inverting(v1.ToTensor):
        def __call__(self, image):
            return 1 - super().__call__(image)

    transform = training()
    changes = [
        lambda steps: setattr(steps[0], "size", (9, 5)),
        lambda steps: setattr(steps[3], "mean", torch.tensor([0.1, 0.2, 0.3])),
        lambda steps: steps[1].register_forward_hook(lambda *call: call[2].rotate(180)),
        lambda steps: steps.__setitem__(2, Inverting()),
    ]
    for change in changes:
        check(transform, PICTURES)
        change(transform.transforms)
    check(transform, PICTURES)


def test_torchvision_that_has_changed_costs_only_speed(monkeypatch):
    monkeypatch.setattr(v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (0, 0, 1, 1)))
    counted = Counts()
    check(training(), PICTURES)
    assert counted.fallbacks("images transformed one by one")


def test_settings_of_torch_and_torchvision_count():
    with torchvision.tv_tensors.set_return_type("TVTensor"):
        assert (
            type(Collate(default=Transform(training(v2)))(PICTURES)) is torchvision.tv_tensors.Image
        )
    torch.set_default_dtype(torch.float64)
    try:
        check(training(), PICTURES)
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_draw_different_numbers():
    transform = Transform(v1.Compose([v1.RandomCrop(2), v1.PILToTensor()]))
    source = fastcollate.DataLoader(
        [picture(300, 300)] * 400, 4, collate_fn=transform, num_workers=4, worker_method="thread"
    )
    assert len({batch.numpy().tobytes() for batch in source}) == 100


def test_in_workers():
    transform, files = training(), list(map(encoded, PICTURES)) * 2
    ours = DataLoader(files, 4, collate_fn=Transform(transform), num_workers=2)
    theirs = DataLoader(
        files,
        4,
        num_workers=2,
        collate_fn=lambda data: torch.stack([transform(opened(x)) for x in data]),
    )
    assert_same(seeded(list, ours), seeded(list, theirs))


def test_anything_but_a_transform_is_refused():
    for given_value in (3, v1.ToTensor):
        with pytest.raises(TypeError, match="expected a transform"):
            Transform(given_value)


@pytest.mark.parametrize("tensors_first", [False, True])
def test_later_steps_get_torchvisions_layout(tensors_first):
    steps = [v2.RandomCrop(16, 4, True), v2.RandomResizedCrop(12)]
    steps.insert(0 if tensors_first else 2, v2.ToImage())
    check(v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]), PICTURES)


def test_later_steps_get_a_whole_pil_image():
    def marked(image):
        assert type(image) is Image.Image
        image.load()[0, 0] = 255
        return image

    exif = Image.Exif()
    exif[0x0112] = 6
    files = [encoded(PICTURES[0], exif=exif), encoded(PICTURES[0], "PNG", exif=exif)]
    steps = [v1.Resize((9, 12)), ImageOps.exif_transpose, marked, v1.ToTensor()]
    for transform in (v1.Compose(steps), v1.Compose(steps[2:])):
        check(transform, list(map(opened, files)), files)
    check(v1.Compose(steps), [PICTURES[0].convert("L")])


def test_fill_that_torchvision_refuses():
    crop = v1.RandomCrop(64, pad_if_needed=True, fill=(1, 2, 3))
    check(v1.Compose([v1.PILToTensor(), crop, v1.ConvertImageDtype(torch.float32)]), PICTURES[2:3])


@pytest.mark.parametrize("wrap", [lambda image: image, lambda image: [PICTURES[0], image]])
def test_image_that_is_only_opened_gives_its_error(wrap):
    data = bytearray(encoded(PICTURES[0], "PNG"))
    data[60:90] = bytes(range(200, 230))
    with pytest.raises(OSError, match="data stream"):
        Transform(training())(wrap(Image.open(io.BytesIO(data))))
