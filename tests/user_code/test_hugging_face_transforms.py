"""Hugging Face datasets of images under ``with_transform``, against torch's loader."""

from unittest import mock

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

import fastcollate
from pictures import described, encoded, needs_torchvision, picture, seeded, training

datasets = pytest.importorskip("datasets")
pytestmark = needs_torchvision
STEPS = needs_torchvision.args[0] or training()


def table(files, mode=None):
    stored = [each if isinstance(each, dict) or each is None else {"bytes": each} for each in files]
    rows = {"image": stored, "label": list(range(len(files)))}
    features = {"image": datasets.Image(mode), "label": datasets.Value("int64")}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


def add_pixels(batch):
    batch["pixels"] = [STEPS(image.convert("RGB")) for image in batch["image"] if image is not None]
    return batch


def only_pixels(batch):
    return {"x": [STEPS(each.convert("RGB")) for each in batch["image"]], "y": batch["label"]}


def stacked(batch):
    return {"x": torch.stack([STEPS(image.convert("RGB")) for image in batch.pop("image")])}


def repeated(batch):
    return {"x": [STEPS(batch["image"][0].convert("RGB"))] * 3, "first": batch["image"][:1] * 3}


def pick(samples):
    return torch.stack([each["pixels"] for each in samples]), [each["label"] for each in samples]


def shrink(samples):
    for each in samples:
        each["image"].thumbnail((9, 9))
    return described(samples), [getattr(each["image"], "filename", None) for each in samples]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    (path := tmp_path_factory.mktemp("files") / "0.jpg").write_bytes(encoded(picture(50, 60)))
    turned = Image.Exif()
    turned[0x0112] = 6
    return [
        *(encoded(picture(70, 90)), encoded(picture(80, 50).convert("L")), {"path": str(path)}),
        *(encoded(picture(40, 40), "PNG"), encoded(picture(40, 70), exif=turned)),
        *(encoded(picture(90, 90), progressive=True), None, encoded(picture(70, 90))[:900]),
    ]


@pytest.mark.parametrize("mode", [None, "RGB", "L"])
@pytest.mark.parametrize(
    ("transform", "collate"),
    [(add_pixels, each) for each in (pick, described, shrink)]
    + [(only_pixels, None), (stacked, None), (repeated, described)],
)
def test_batches_are_torchs(files, mode, transform, collate):
    dataset = table(files, mode).with_transform(transform)
    for indices in [5, 0, 1, 2, 3, 4], [0, 6], [0, 7]:
        loader = DataLoader(Subset(dataset, indices), 3, collate_fn=collate)
        fast = fastcollate.optimize(loader)
        for seed in range(2):
            ours, theirs = (described(seeded(list, each, seed=seed)) for each in (fast, loader))
            assert ours == theirs


@pytest.mark.skipif(not fastcollate._core.jpeg_decoder(), reason="needs libjpeg-turbo")
def test_originals_that_stay_in_the_batch_are_not_decoded(files):
    dataset = table(files[:3]).with_transform(add_pixels)
    list(fast := fastcollate.optimize(DataLoader(dataset, 3, collate_fn=pick)))
    with mock.patch.object(Image, "_getdecoder", side_effect=AssertionError):
        assert len(list(fast)) == 1
