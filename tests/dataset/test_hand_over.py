"""Random collate functions over random datasets: wrapping must change nothing that they see."""

import copy

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

import fastcollate
from fastcollate import ArrayDataset, BatchDataset, Collate, Concat, Keep, Pad, Stack, pad, stack
from support import Filled, assert_same, fetch, outcome

LENGTH, WIDTH = 8, 6000
SHAPES = [
    lambda x, i: (x, i),
    lambda x, i: {0: x.numpy(), 1: [x[:3], f"name {i}"]},
    lambda x, i: [x[: WIDTH - (i == 5)], x.double() if i == 6 else -x],
    lambda x, i: None if i == 2 else (x.view(2, -1).T, float(i)),
]


class Drawn:
    """Each load gives other values, so a second one would show."""

    def __init__(self, shape):
        self.shape, self.loads = shape, 0

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.loads += 1
        return self.shape(torch.arange(WIDTH) + 100.0 * self.loads, int(index))


def fill(index, row):
    row[0].fill_(index)
    row[1][...] = index


def table():
    return torch.arange(LENGTH * WIDTH).view(LENGTH, WIDTH).float(), torch.arange(LENGTH)


SOURCES = [
    *(lambda shape=shape: Drawn(shape) for shape in SHAPES),
    *(lambda shape=shape: list(map(Drawn(shape).__getitem__, range(LENGTH))) for shape in SHAPES),
    lambda: TensorDataset(*table()),
    lambda: ArrayDataset(*(column.numpy() for column in table())),
    lambda: Filled((torch.empty(WIDTH), 0), fill),
]
INDEX_TYPES = [list, np.array, torch.tensor, lambda indices: list(map(np.int32, indices))]
WRAPPERS = [
    lambda data, other: data,
    *(lambda data, other, kind=kind: Subset(data, kind(range(7, -1, -1))) for kind in INDEX_TYPES),
    lambda data, other: ConcatDataset([Subset(data, range(4)), other]),
]
OURS = [
    stack,
    pad,
    Keep(),
    Collate(drop_none=True),
    Collate(default=Stack(dtype=torch.float64)),
    Collate({0: Pad(multiple_of=7), 1: Keep()}, drop_none=True),
    Collate({0: Concat()}),
    Collate({0: lambda values: [negate(value) for value in values]}),
]


def negate(tree):
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and not leaf.is_inference():
            leaf.neg_()
        elif isinstance(leaf, (torch.Tensor, np.ndarray)):
            np.asarray(leaf)[...] *= -1  # which torch does not notice
    return tree


STEPS = [
    lambda samples, batches: batches.append(stack(samples)),
    lambda samples, batches: batches.append(pad(samples)),
    lambda samples, batches: batches.append(default_collate(samples)),
    lambda samples, batches: negate(batches[-1:]),
    lambda samples, batches: negate(tree_map_only(torch.Tensor, np.asarray, batches[:1])),
    lambda samples, batches: negate(samples[0]),
    lambda samples, batches: batches.append(copy.deepcopy(samples)),
    lambda samples, batches: samples.reverse(),
    lambda samples, batches: samples.append(samples[0]),
]


def made_of(steps):
    def collate(samples):
        batches = []
        for step in steps:
            step(samples, batches)
        return batches, samples

    return collate


def contiguous(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, tree)


@settings(max_examples=500)
@given(
    sources=st.lists(st.sampled_from(SOURCES), min_size=2, max_size=2),
    wrapper=st.sampled_from(WRAPPERS),
    index_type=st.sampled_from(INDEX_TYPES),
    batches=st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=6), min_size=1, max_size=2),
    collate=st.sampled_from(OURS) | st.lists(st.sampled_from(STEPS), max_size=5).map(made_of),
    inference=st.booleans(),
)
def test_wrapping_changes_nothing(sources, wrapper, index_type, batches, collate, inference):
    batches = list(map(index_type, batches))

    def run(wrapped):
        parts = [source() for source in sources]
        dataset = wrapper(*parts)
        if wrapped:
            source = fastcollate.DataLoader(
                BatchDataset(dataset), batch_sampler=batches, collate_fn=collate
            )
        else:
            source = DataLoader(dataset, batch_sampler=batches, collate_fn=lambda s: collate(s))
        with torch.inference_mode(inference):
            result = outcome(list, source)
        return contiguous(result), [getattr(part, "loads", None) for part in parts]

    assert_same(run(wrapped=True), run(wrapped=False))


def test_rule_gets_real_values_after_another_loader_has_stacked_them():
    class Transposed(Drawn):
        def __getitem__(self, index):
            return (torch.zeros(WIDTH, 2).T,)

    dataset = BatchDataset(Transposed(None), threads=2)
    fetch(dataset, [0, 1, 2, 3], stack)
    (kept,) = fetch(dataset, [0, 1, 2, 3], Collate({0: Keep()}))
    assert {value.stride() for value in kept} == {(1, 2)}
