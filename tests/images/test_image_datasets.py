"""`optimize` over torchvision's datasets and Hugging Face's image columns."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import fastcollate
from fastcollate import Collate, Transform
from optimized import assert_equivalent
from pictures import (
    assert_same_image,
    encoded,
    needs_torchvision,
    noise,
    picture,
    seeded,
    to_floats,
    torchvision,
    training,
    v1,
    v2,
)
from support import Counts, assert_same, modes

pytestmark = needs_torchvision


@pytest.fixture
def folder(tmp_path):
    for n in range(14):
        (directory := tmp_path / f"class {n % 3}").mkdir(exist_ok=True)
        image = picture(30 + 7 * n, 120 - 5 * n, n).convert("L" if n == 4 else "RGB")
        (directory / f"{n}.jpg").write_bytes(encoded(image, "PNG" if n == 9 else "JPEG"))
    return lambda *arguments, **options: torchvision.datasets.ImageFolder(
        tmp_path, *arguments, **options
    )


def check(dataset, whole=True, **options):
    counted = Counts()
    fast = assert_equivalent(DataLoader(dataset, 5, shuffle=True, **options), native=False)
    assert fast.dataset is not dataset
    assert bool(counted.fallbacks("images transformed one by one")) != whole
    return fast


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_image_folder(folder, version, workers):
    fast = check(folder(training(version)), num_workers=workers)
    assert fast.dataset.classes == ["class 0", "class 1", "class 2"]


@modes("threads", "split")
def test_other_ways_of_loading(folder, mode):
    dataset = folder(v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor()]))
    fast = fastcollate.optimize(fastcollate.DataLoader(dataset, 5, **mode))
    assert_same(list(fast), list(DataLoader(dataset, 5)))


def test_subsets_and_concatenations_draw_in_the_batchs_order(folder):
    validation = folder(v1.Compose([v1.Resize(30), v1.CenterCrop(24), *to_floats(v1)]))
    members = [folder(training()), Subset(validation, [3, 9, 1])]
    check(Subset(ConcatDataset(members), range(16, -1, -1)))
    check(ConcatDataset([ConcatDataset(members), folder(Transform(training()), abs)]))


def test_random_target_transform_draws_between_the_images(folder):
    dataset = folder(training(), lambda label: label + torch.rand(()) + random.random())
    loader, results = DataLoader(dataset, 5), []
    for each in (loader, fastcollate.optimize(loader)):
        random.seed(0)
        results.append(seeded(list, each))
    assert_same(*results)


def test_rules_apply_to_the_finished_images(folder):
    for rule in (fastcollate.Keep(), fastcollate.Stack(dtype=torch.float16)):
        check(folder(training()), collate_fn=Collate({0: rule}))


@pytest.mark.filterwarnings("ignore:The image decoding")
def test_other_steps_and_loaders(folder):
    check(folder(v1.Compose([v1.RandomResizedCrop(24), v1.RandAugment(), v1.ToTensor()])))
    check(folder(training(), loader=lambda path: Image.open(path).convert("RGB").rotate(9)))
    check(folder(v2.Compose([v2.RGB(), training(v2)]), loader=torchvision.io.decode_image))


@pytest.mark.parametrize("mixer", ["MixUp", "CutMix"])
def test_mixing_collate_function(folder, mixer):
    mix = getattr(v2, mixer)(num_classes=3)

    def compare(ours, theirs):
        for left, right in zip(ours, theirs, strict=True):
            assert_same_image(left, right)

    loader = DataLoader(
        folder(training(v2)), 5, True, collate_fn=lambda samples: mix(*default_collate(samples))
    )
    counted = Counts()
    assert_equivalent(loader, compare, native=False)
    assert not counted.fallbacks("images transformed one by one")


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [v1.Resize(20), v1.ToTensor()],
        lambda: [v1.CenterCrop(5)],
        lambda: [v2.CenterCrop(5), v2.ToImage()],
        list,
    ],
)
def test_collate_function_gets_the_samples_that_it_got_before(folder, steps):
    def compare(ours, theirs):
        for (image, label), (expected, its_label) in zip(ours, theirs, strict=True):
            assert_same_image(image, expected)
            assert label == its_label

    assert_equivalent(DataLoader(folder(v1.Compose(steps())), 5, collate_fn=list), compare, False)


def made_up(name, data, targets, transform, **attributes):
    dataset = object.__new__(getattr(torchvision.datasets, name))
    vars(dataset).update(
        data=data, targets=targets, transform=transform, target_transform=None, **attributes
    )
    return dataset


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar(name, version):
    steps = version.RandomCrop(32, 4), version.RandomHorizontalFlip(), *to_floats(version)
    frames = noise(20 * 3, 32, 32).reshape(20, 3, 32, 32).transpose(0, 2, 3, 1)  # as it stores them
    check(made_up(name, frames, list(range(20)), version.Compose(steps)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "compat"), [("MNIST", None), ("EMNIST", None), ("QMNIST", True), ("QMNIST", False)]
)
def test_mnist(name, compat):
    targets = torch.arange(20) if compat is None else torch.arange(160).view(20, 8)
    transform = v1.Compose([v1.Resize(32), v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))])
    check(made_up(name, torch.from_numpy(noise(20, 28, 28)), targets, transform, compat=compat))


def test_transform_that_is_set_later_counts(folder):
    loader = DataLoader(folder(training()), 5)
    fast = fastcollate.optimize(loader)
    fast.dataset.transform = training(size=8)
    assert_same(seeded(list, fast), seeded(list, loader))
    assert next(iter(fast))[0].shape == (5, 3, 8, 8)


def test_damaged_file_fails_its_batch_alone_after_the_same_draws(folder):
    dataset = folder(training())
    path = dataset.samples[7][0]
    with open(path, "r+b") as file:
        file.truncate(800)
    results = []
    for loader in (DataLoader(dataset, 5), fastcollate.optimize(DataLoader(dataset, 5))):
        torch.manual_seed(0)
        batches = iter(loader)
        first = next(batches)
        with pytest.raises(OSError, match="truncated") as caught:
            next(batches)
        results.append([first, next(batches)])
    assert_same(*results)
    assert caught.match(f"index 7, the image {path}")


def test_explain_names_the_steps_that_are_not_native(folder, capsys):
    transform = v1.Compose([v1.ElasticTransform(), training()])
    fastcollate.optimize(DataLoader(folder(transform)), explain=True)
    assert "because of ElasticTransform" in capsys.readouterr().out


def test_training_gives_the_same_losses(folder):
    def losses(loader):
        layers = (
            torch.nn.Conv2d(3, 2, 3),
            torch.nn.Dropout(),
            torch.nn.Flatten(),
            torch.nn.Linear(968, 3),
        )
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for images, labels in (batch for _ in range(3) for batch in loader):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            yield loss.item()

    loader = DataLoader(folder(training()), 4, shuffle=True)
    assert_same(seeded(list, losses(fastcollate.optimize(loader))), seeded(list, losses(loader)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [None, "RGB", "L"])
def test_hugging_face_image_column(tmp_path, mode):
    datasets = pytest.importorskip("datasets")
    turned = Image.Exif()
    turned[0x0112] = 6
    image = picture(50, 70)
    (tmp_path / "x.jpg").write_bytes(encoded(image))
    files = [encoded(image), encoded(image, exif=turned), encoded(image, "PNG")] + [
        encoded(image.convert("L"))
    ] * bool(mode)
    stored = [{"bytes": data, "path": None} for data in files] + [
        {"bytes": None, "path": str(tmp_path / "x.jpg")}
    ]
    dataset = datasets.Dataset.from_dict({"image": stored * 2, "label": np.arange(2 * len(stored))})
    dataset = dataset.cast_column("image", datasets.Image(mode=mode)).shuffle(0)
    transform = v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor()])

    def by_hand(samples):
        return default_collate([each | {"image": transform(each["image"])} for each in samples])

    counted = Counts()
    fast = fastcollate.optimize(
        DataLoader(dataset, 4, collate_fn=Collate({"image": Transform(transform)}))
    )
    assert_same(seeded(list, fast), seeded(list, DataLoader(dataset, 4, collate_fn=by_hand)))
    assert not counted.fallbacks("images transformed one by one")
    assert not counted.fallbacks("left to datasets")


def test_collate_function_gets_torchvisions_layout(folder):
    def noisy(samples):
        return torch.stack([image + torch.randn_like(image) for image, _ in samples])

    check(folder(training(v2)), collate_fn=noisy)


def test_patched_loader_is_used(folder, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.folder, "pil_loader", lambda _: picture(9, 9))
    check(folder(training()), False)
