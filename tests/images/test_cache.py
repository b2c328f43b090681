"""``optimize(cache=...)``: the same batches, with each file decoded once."""

import gc
import io
import os
import pickle
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset

import fastcollate
from fastcollate._images import executor
from fastcollate._memory import stores
from pictures import (
    described,
    encoded,
    needs_torchvision,
    picture,
    seeded,
    to_floats,
    torchvision,
    training,
    v1,
    v2,
)
from support import Counts, descriptors

pytestmark = needs_torchvision
FORMATS = ["JPEG"] * 3 + ["PNG", "PNG", "PNG", "WEBP", "BMP"]
MODES = ["RGB", "L", "RGB", "RGB", "P", "RGBA", "RGB", "L"]
COUNT, SIZE = len(FORMATS), "4MB"


def write(path, contents, age=60):
    Path(path).write_bytes(contents)
    os.utime(path, (time.time() - age,) * 2)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a").mkdir()
    for number, (kind, mode) in enumerate(zip(FORMATS, MODES, strict=True)):
        image = picture(100 + number, 120, number).convert(mode)
        write(tmp_path / "a" / f"{number}.{kind}", encoded(image, kind))
    gc.collect()  # The counts are those of the caches that exist.
    return tmp_path


class Own(Dataset):
    def __init__(self, root, transform, opening="chained"):
        self.paths, self.transform = sorted(root.glob("a/*")), transform
        self.opening, self.side = opening, 50

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        if self.opening == "chained":
            image = Image.open(path).convert("RGB")
        elif self.opening == "resized":
            image = Image.open(path).convert("RGB").resize((self.side, 40))
        elif self.opening == "loader":
            image = torchvision.datasets.folder.default_loader(path)
        else:
            with Image.open(
                io.BytesIO(path.read_bytes()) if self.opening == "bytes" else path
            ) as file:
                image = file.convert("RGB")
        return self.transform(image), index


def resizing(version=None):
    version = version or v1
    steps = version.Resize(48), version.CenterCrop(40), version.RandomHorizontalFlip()
    return version.Compose([*steps, version.ColorJitter(0.3), *to_floats(version)])


def datasets_in(root, transform):
    openings = "chained", "resized", "loader", "with", "bytes"
    return {name: Own(root, transform, name) for name in openings} | {
        "folder": torchvision.datasets.ImageFolder(root, transform)
    }


def assert_epochs_alike(fast, loader, epochs=3):
    for seed in range(epochs):
        ours, theirs = (described(seeded(list, each, seed=seed)) for each in (fast, loader))
        assert ours == theirs
        assert isinstance(theirs[1][0][1][0], tuple), "it must not merely fail alike"


def cached(dataset, size=SIZE, **options):
    loader = DataLoader(dataset, 4, True, **options)
    return fastcollate.optimize(loader, cache=size), loader


@pytest.mark.parametrize("name", ["chained", "resized", "loader", "with", "bytes", "folder"])
@pytest.mark.parametrize("steps", [training, resizing, lambda: resizing(v2)])
def test_later_epochs_decode_nothing(root, name, steps):
    fast, loader = cached(datasets_in(root, steps())[name])
    assert_epochs_alike(fast, loader)
    counted, refusal = Counts(), mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.object(Image, "_getdecoder", refusal),
        mock.patch.object(fastcollate._core, "read_jpegs", refusal),
    ):
        list(fast)
    assert (counted.cache_hits, counted.cache_misses, counted.cache_bytes) == (COUNT, 0, 0)


def test_only_what_the_leading_steps_leave_is_kept(root):
    list(fast := cached(Own(root, resizing()))[0])
    assert 40 * 40 * COUNT < fastcollate.stats()["cache_bytes"] < (40 * 40 * 3 + 1000) * COUNT
    del fast
    gc.collect()
    assert fastcollate.stats()["cache_bytes"] == 0


def random_scale(image):
    return image.resize((random.randrange(30, 90), 60))


@pytest.mark.parametrize(
    "first",
    [
        lambda: v1.RandomHorizontalFlip(),
        lambda: v1.RandomApply([v1.Resize(70)]),
        lambda: v2.RandomResize(50, 90),
        lambda: random_scale,
    ],
)
def test_nothing_random_is_kept(root, first):
    fast, loader = cached(Own(root, v1.Compose([first(), resizing()])))
    assert_epochs_alike(fast, loader, 2)
    counted = Counts()
    assert_epochs_alike(fast, loader, 6)
    assert counted.cache_bytes == 0


@pytest.mark.parametrize("name", ["chained", "resized", "with", "folder"])
def test_changed_file_and_edited_step_are_decoded_again(root, name):
    fast, loader = cached(dataset := datasets_in(root, resizing())[name])
    assert_epochs_alike(fast, loader, 2)
    path = root / "a" / "7.BMP"
    before = path.stat()
    path.write_bytes(encoded(picture(107, 120, 99).convert("L"), "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_epochs_alike(fast, loader, 2)
    dataset.transform.transforms[0].size, dataset.side = 64, 45
    assert_epochs_alike(fast, loader, 2)


def test_file_that_has_just_been_written_is_not_kept(root):
    for path in root.glob("a/*"):
        os.utime(path)
    fast, loader = cached(Own(root, resizing()))
    assert_epochs_alike(fast, loader, 2)
    assert fastcollate.stats()["cache_bytes"] == 0


def scribble(image):
    ImageDraw.Draw(image).point([(random.randrange(40), random.randrange(40))] * 2, "red")
    return image


@pytest.mark.parametrize("name", ["chained", "with", "folder"])
@pytest.mark.parametrize("position", [0, 1])
def test_step_that_edits_its_image_cannot_reach_the_stored_one(root, name, position):
    (transform := resizing()).transforms.insert(position, scribble)
    assert_epochs_alike(*cached(datasets_in(root, transform)[name]), 4)


class UsesTheOriginalAgain(Own):
    def __getitem__(self, index):
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB")
        return self.transform(image), self.transform(file.convert("RGB")), file.filename


def test_opened_image_can_be_used_after_it_was_converted(root):
    fast, loader = cached(UsesTheOriginalAgain(root, resizing()))
    assert_epochs_alike(fast, loader)
    assert fastcollate.stats()["cache_hits"] >= 2 * COUNT


def test_size_is_a_hard_bound_and_a_part_gains_in_proportion(root):
    fast, loader = cached(torchvision.datasets.ImageFolder(root, training()), 130_000)
    assert_epochs_alike(fast, loader, 1)
    counted = Counts()
    assert_epochs_alike(fast, loader, 1)
    assert (counted.cache_hits, counted.cache_misses) == (3, COUNT - 3)
    assert fastcollate.stats()["cache_bytes"] <= 130_000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        pytest.param({"multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_workers_share_one_store_that_outlives_them(root, options):
    fast, loader = cached(Own(root, resizing()), num_workers=2, **options)
    assert_epochs_alike(fast, loader, 2)
    found = fastcollate.stats()
    assert (found["cache_hits"], found["cache_misses"]) == (COUNT, COUNT)


def test_threads_and_a_loader_of_the_users_own(root):
    dataset = Own(root, v1.Compose([v1.Resize((30, 30)), v1.ToTensor()]))
    fast, expected = (
        fastcollate.optimize(dataset, cache=SIZE),
        described(list(DataLoader(dataset, 2))),
    )
    threaded = fastcollate.DataLoader(fast, 2, num_workers=3, worker_method="thread")
    assert [described(list(each)) for each in (threaded, DataLoader(fast, 2))] == [expected] * 2
    assert fastcollate.stats()["cache_hits"] == COUNT


def test_hugging_face_transform(root):
    library = pytest.importorskip("datasets")
    files, steps = [path.read_bytes() for path in sorted(root.glob("a/*"))], resizing()
    table = library.Dataset.from_dict({"image": files}).cast_column("image", library.Image("RGB"))
    dataset = table.with_transform(lambda batch: {"x": [steps(each) for each in batch["image"]]})
    fast, loader = cached(dataset)
    assert_epochs_alike(fast, loader, 2)
    counted = Counts()
    assert_epochs_alike(fast, loader, 1)
    assert (counted.cache_hits, counted.cache_misses) == (COUNT, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_writer_that_is_killed_leaves_no_half_image(root):
    fast, loader = cached(Own(root, resizing()))
    assert_epochs_alike(*cached(Own(root, resizing())), 1)  # which makes the first-use checks

    def die_halfway(source, run, destination):
        destination[:, :9] = 255
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        with mock.patch.object(executor, "_render_bytes", die_halfway):
            list(fast)
        os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    assert fast.dataset.__store__.native.counts()[2] > 0
    assert_epochs_alike(fast, loader)


def test_nothing_is_left_and_a_stored_pickle_gets_an_empty_cache(root):
    list(cached(Own(root, resizing()))[0])
    gc.collect()
    before = descriptors()
    list(fast := cached(dataset := Own(root, resizing()))[0])
    stored = pickle.dumps(fast.dataset)
    assert pickle.loads(stored).__store__ is fast.dataset.__store__
    del fast
    gc.collect()
    assert descriptors() == before
    assert_epochs_alike(DataLoader(reopened := pickle.loads(stored), 4), DataLoader(dataset, 4), 2)
    assert reopened.__store__.native.counts()[0] == COUNT


@pytest.mark.parametrize(
    ("size", "error", "words"),
    [
        ("900TB", ValueError, r"900,000.0 GB were asked for, but only [\d.,]+ [GM]B of memory"),
        (8, ValueError, "only 8 bytes. Give a unit"),
        ("much", ValueError, 'such as "8GB"'),
        (-1, ValueError, "expected a number of bytes"),
        (float("nan"), ValueError, "expected a number of bytes"),
        (True, TypeError, "expected a number of bytes"),
    ],
)
def test_bad_sizes_are_refused_at_once(root, size, error, words):
    with pytest.raises(error, match=words):
        cached(Own(root, resizing()), size)


def test_sizes_in_words():
    sizes = "8GB", "1.5 GiB", "512m", 2e9, 1 << 20
    assert [stores.size_argument("", each) for each in sizes] == [
        8e9,
        1.5 * 2**30,
        512e6,
        2e9,
        2**20,
    ]


def test_cache_that_cannot_be_used_is_warned_of():
    with pytest.warns(UserWarning, match="cache= does nothing") as caught:
        fastcollate.optimize(DataLoader([torch.zeros(1)]), cache=SIZE)
    assert caught[0].filename == __file__


def test_explain_and_tune_say_how_large_one_would_be(root, capsys):
    for dataset, words in [
        (Own(root, v1.Compose([v1.Resize((500, 500)), training()])), "about 6.0 MB for its 8"),
        (Own(root, training()), "3 bytes for each pixel"),
        (torchvision.datasets.ImageFolder(root, training()), "about 0.3 MB for its 8 images"),
    ]:
        fastcollate.optimize(DataLoader(dataset, 4), explain=True)
        assert words in capsys.readouterr().out
    fastcollate.optimize(DataLoader(dataset, 4), explain=True, cache=SIZE)
    assert "cache" not in capsys.readouterr().out
    report = fastcollate.tune(DataLoader(dataset, 4), seconds=3)
    assert words in " ".join(str(report).split())


def test_trials_leave_the_cache_alone(root):
    loader = fastcollate.DataLoader(Own(root, resizing()), 4, num_workers="auto")
    assert len(list(fast := fastcollate.optimize(loader, cache=SIZE, check=1))) == 2
    assert fast.dataset.__store__.native.counts()[:2] == (0, COUNT)
