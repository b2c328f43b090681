"""A batch has the strides that torch gives it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, default_collate

import fastcollate
from fastcollate._collate import intercepting
from strategies import random_tensor, seeds
from support import Counts, assert_same, fetch, modes, stock_arguments

small_shapes = st.lists(st.sampled_from([1, 1, 2, 3, 5]), min_size=3, max_size=6)


def channels_last(rng, shape, channel_dim=1):
    """Cut from a larger tensor by chance, with any strides for dimensions of size 1."""
    order = [*(dim for dim in range(len(shape)) if dim != channel_dim), channel_dim]
    whole = torch.from_numpy(rng.random([shape[dim] + (rng.random() < 0.2) for dim in order], "f"))
    tensor = whole.permute(np.argsort(order).tolist())[tuple(map(slice, shape))]
    strides = [
        int(rng.integers(40)) if size == 1 and rng.random() < 0.2 else stride
        for size, stride in zip(shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(shape, strides)


def strided(rng, shape, channel_dim=1):
    if rng.random() < 0.85:
        return channels_last(rng, shape, channel_dim)
    return random_tensor(rng, shape, torch.int32).view(torch.float32)


@settings(max_examples=400)
@given(seeds, small_shapes, st.integers(1, 3))
def test_stack_has_torchs_strides(reader, rng, shape, count):
    samples = [strided(rng, shape) for _ in range(count)]
    arrays = [sample.numpy() for sample in samples]
    promoted = [*samples, channels_last(rng, shape).double()]
    for each in (samples, arrays, promoted, [*arrays, promoted[-1].numpy()]):
        assert_same(fastcollate.stack(each), default_collate(each))


@settings(max_examples=200)
@given(seeds, small_shapes)
def test_gathered_rows_have_torchs_strides(rng, shape):
    tensors = [strided(rng, [3, *shape], 2) for _ in range(2)]
    one, other = map(TensorDataset, tensors)
    for dataset in (one, ConcatDataset([one, other]), fastcollate.ArrayDataset(tensors[0].numpy())):
        loader = DataLoader(dataset, batch_sampler=[[2, 0, len(dataset) - 1]])
        expected = default_collate([dataset[index] for index in loader.batch_sampler[0]])
        assert_same(list(fastcollate.optimize(loader)), [expected])


@settings(max_examples=300)
@given(seeds, small_shapes, st.sampled_from([torch.stack, torch.cat]), st.integers(-3, 2))
def test_intercepted_calls_have_torchs_strides(monkeypatch, rng, shape, join, dim):
    monkeypatch.setattr(intercepting, "_LEAST_BYTES", 0)
    monkeypatch.setattr(intercepting, "_SHORTEST_RUN", 0)
    samples = [strided(rng, shape) for _ in range(2)]
    assert_same(intercepting.Intercepting(join)(samples, dim), join(samples, dim))


class Clips:
    """(T, C, H, W) clips, made anew from (T, H, W, C) frames. The `planar` ones are contiguous."""

    def __init__(self, channels=3, planar=()):
        self.channels, self.planar = channels, planar

    def __len__(self):
        return 18

    def __getitem__(self, index):
        frames = torch.arange(2 * 48 * 48 * self.channels).view(2, 48, 48, -1) + index
        clip = frames.permute(0, 3, 1, 2)
        return clip.clone(memory_format=torch.contiguous_format) if index in self.planar else clip


def own_stack(samples):
    return torch.stack(samples)


def own_default_collate(samples):
    return default_collate(samples)


@modes()
@pytest.mark.parametrize("channels", [1, 3])
def test_loader_has_the_strides_of_torchs_with_as_many_workers(mode, channels):
    dataset = Clips(channels, planar=[8])
    expected = list(DataLoader(dataset, 6, **stock_arguments(mode)))
    assert expected[0].is_contiguous() == (bool(mode) or channels == 1)
    assert_same(
        list(fastcollate.DataLoader(fastcollate.BatchDataset(dataset), 6, **mode)), expected
    )
    own = fastcollate.DataLoader(dataset, 6, collate_fn=own_stack, **mode)
    assert_same(list(fastcollate.optimize(own)), list(DataLoader(dataset, 6)))


@pytest.mark.parametrize("workers", [0, 1])
def test_intercepted_default_collate_has_torchs_strides(workers):
    loader = DataLoader(Clips(), 6, collate_fn=own_default_collate, num_workers=workers)
    counted = Counts()
    assert_same(list(fastcollate.optimize(loader)), list(loader))
    assert counted.allocated >= 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("planar", [(), (0,), (9,), range(6), range(6, 12)])
def test_early_copy_follows_the_format_of_each_batch(planar, threads):
    dataset = Clips(planar=planar)
    loader = fastcollate.DataLoader(fastcollate.BatchDataset(dataset, threads=threads), 6)
    counted = Counts()
    assert_same(list(loader), list(DataLoader(dataset, 6)))
    assert planar or not counted.fallbacks("samples differ")


@pytest.mark.parametrize("collate", [fastcollate.pad, fastcollate.Stack()])
def test_rules_give_contiguous_batches(collate):
    expected = torch.stack([Clips()[index] for index in range(6)])
    gathered = fastcollate.optimize(DataLoader(TensorDataset(expected))).dataset
    assert_same(fetch(gathered, range(6), collate), [expected.contiguous()])
    for dataset in (Clips(), fastcollate.BatchDataset(Clips())):
        assert_same(fetch(dataset, range(6), collate), expected.contiguous())


@pytest.mark.parametrize("offsets", [range(3), range(0, 4, 2), [2, 0], 0])
def test_windows_have_the_strides_of_their_stacked_samples(offsets):
    frames = torch.rand(9, 4, 5, 3).permute(0, 3, 1, 2)
    for series in (frames, frames.numpy()):
        dataset = fastcollate.WindowDataset(series, {"x": offsets})
        assert_same(fetch(dataset, [3, 1]), fetch(dataset, [3, 1], default_collate))
