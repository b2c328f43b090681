"""Hugging Face's streams and MONAI's transforms resume to the unbroken run."""

import itertools

import pytest
import torch
from torch.utils.data import IterableDataset

from fastcollate import DataLoader
from resuming import PERSISTENT, check, stored
from support import modes

pytestmark = pytest.mark.slow


def rows(shards=4):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"i": range(48)}).to_iterable_dataset(shards)


def generated():
    def generate(shards):
        return ({"i": 10 * shard + row} for shard in shards for row in range(10))

    stream = pytest.importorskip("datasets").IterableDataset
    return stream.from_generator(generate, gen_kwargs={"shards": [0, 1, 2, 3]})


class Wrapping(IterableDataset):
    def __init__(self):
        self.inner = rows()

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


STREAMS = {
    "plain": rows,
    "one shard": lambda: rows(1),
    "generated": generated,
    "mapped": lambda: generated().map(lambda row: {"j": -row["i"]}).remove_columns("i"),
    "filtered": lambda: rows().filter(lambda row: row["i"] % 3).with_format("torch"),
    "mapped in batches": lambda: rows().map(
        lambda b: {"i": b["i"][1:]}, batched=True, batch_size=5
    ),
    "shuffled": lambda: rows().shuffle(seed=1, buffer_size=10),
    "wrapped": Wrapping,
}


@modes("inline", "processes", "threads", persistent=PERSISTENT)
@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_hugging_face_stream(mode, name, sets_epoch):
    def set_epoch(loader, epoch):
        if sets_epoch and name != "wrapped":
            loader.dataset.set_epoch(epoch)

    def make():
        return DataLoader(STREAMS[name](), 4, **mode)

    check(make, {3, 7, 15}, 3, ends={2}, before_epoch=set_epoch)


def test_hugging_face_stream_whose_state_is_exact_is_not_read_again():
    def make():
        return DataLoader(generated().map(lambda row: seen.append(row["i"]) or row), 4)

    seen = []
    list(itertools.islice(loader := make(), 6))
    (resumed := make()).load_state_dict(stored(loader.state_dict()))
    seen.clear()
    list(resumed)
    assert seen == list(range(24, 40))


@modes("inline", "processes", persistent=PERSISTENT)
@pytest.mark.parametrize("composed", [False, True])
def test_monai_transforms(mode, composed):
    monai = pytest.importorskip("monai")
    steps = monai.transforms

    def make():
        noise = steps.RandGaussianNoised("image", prob=0.8)
        choice = steps.OneOf([steps.RandFlipd("image", 0.5), steps.RandRotate90d("image", 0.9)])
        # Alone, a transform draws from a generator that belongs to its class.
        noise.R.seed(torch.initial_seed())
        images = [{"image": torch.arange(16.0).view(1, 4, 4) + n} for n in range(10)]
        dataset = monai.data.Dataset(images, steps.Compose([noise, choice]) if composed else None)
        dataset.transform.set_random_state(torch.initial_seed())
        dataset.transform = dataset.transform if composed else noise
        return DataLoader(
            dataset,
            2,
            shuffle=True,
            collate_fn=lambda samples: [sample["image"].tolist() for sample in samples],
            worker_init_fn=monai.data.utils.worker_init_fn,
            **mode,
        )

    check(make, {2, 8}, 3, ends={2})
