import copy
import mmap
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, random_split

from fastcollate import (
    ArrayDataset,
    BatchDataset,
    Collate,
    CollateError,
    Concat,
    DataLoader,
    Pad,
    Stack,
    pad,
    stack,
)
from fastcollate._batch.selection import Selection
from strategies import NUMPY_DTYPES, plain, random_ndarray, seeds, shapes
from support import (
    Counts,
    assert_same,
    fetch,
    forbid_calls,
    linux_only,
    modes,
    replaces_mapped_files,
)


@given(seeds, shapes.filter(lambda shape: shape and shape[0]), st.sampled_from(NUMPY_DTYPES))
def test_gather_in_any_layout(kernel, rng, shape, dtype):
    array = random_ndarray(rng, shape, dtype)
    indices = rng.integers(-len(array), len(array), rng.integers(1, 40))
    expected = torch.from_numpy(plain(array)[indices])
    assert_same(ArrayDataset(array, plain(array))[indices.tolist()], [expected, expected])


@pytest.mark.parametrize("row_bytes", [4, 8, 100, 1024, 1025, 600_001])
def test_gather_larger_than_the_cache(kernel, row_bytes):
    rng = np.random.default_rng(0)
    array = rng.integers(0, 256, (30, row_bytes), np.uint8)
    indices = rng.integers(0, 30, (17 << 20) // row_bytes)
    assert_same(ArrayDataset(array)[indices], [torch.from_numpy(array.take(indices, 0))])


@pytest.mark.parametrize("collate", [stack, default_collate, list])
def test_named_arrays_of_every_kind(collate):
    arrays = {
        "tensor": torch.arange(10.0).view(5, 2).bfloat16(),
        "labels": torch.arange(5),
        "ndarray": np.arange(10).reshape(5, 2),
        "scalars": np.arange(5, dtype=np.float32),
        "self": np.array(list("abcde")),
        "conjugate": (torch.arange(5) * 1j).conj().resolve_conj(),
    }
    expected = [{name: array[i] for name, array in arrays.items()} for i in (4, -5, 4)]
    dataset = ArrayDataset(**arrays)
    assert_same(fetch(dataset, [4, -5, 4], collate), collate(expected))
    assert_same(dataset[4], expected[0])


@pytest.mark.parametrize(
    "index",
    [
        slice(1, None, 2),
        range(1, 4, 2),
        torch.tensor([1, -1]),
        np.array([1, 3], "u1"),
        [np.int8(1), torch.tensor(3)],
        torch.tensor([False, True, False, True]),
        [False, True, False, True],
        list(torch.tensor([False, True, False, True])),
        list(np.array([False, True, False, True])),
        torch.tensor([0, 1, 0, 1], dtype=torch.uint8),
    ],
)
def test_ways_to_ask_for_a_batch(index):
    assert ArrayDataset(torch.arange(4))[index][0].tolist() == [1, 3]


def test_gradients_flow_to_the_array():
    weights = torch.ones(3, 2, requires_grad=True)
    ArrayDataset(weights)[[0, 0, 2]][0].sum().backward()
    assert weights.grad[:, 0].tolist() == [2, 0, 1]


def table(first, count=20, dtype=torch.float32):
    labels = torch.arange(first, first + count)
    return TensorDataset(labels[:, None].repeat(1, 3).to(dtype), labels)


class Negated(TensorDataset):
    def __getitem__(self, index):
        return tuple(-field for field in super().__getitem__(index))


class NegatedArrays(ArrayDataset):
    def __getitem__(self, index):
        return tuple(-field for field in super().__getitem__(index))


GATHERED = {
    "plain": table(0),
    "subset": Subset(Subset(table(0), torch.arange(19, 2, -1)), [3, -1, 5, 5, 0, 7]),
    "split": random_split(table(0), [15, 5], torch.Generator().manual_seed(0))[0],
    "concat": ConcatDataset([table(0), table(0, 0), Subset(table(50) + table(90), range(5, 30))]),
    "with an ArrayDataset": table(0) + ArrayDataset(*table(30).tensors),
    "two dtypes": table(0) + table(30, dtype=torch.float64),
}
OTHERS = {
    "override": Negated(*table(0).tensors),
    "override inside": Subset(table(0) + Negated(*table(0).tensors), range(40)),
    "ArrayDataset override": NegatedArrays(*table(0).tensors),
}


@pytest.mark.parametrize("name", GATHERED | OTHERS)
def test_batch_dataset_gathers_tensor_datasets(name, monkeypatch):
    dataset = (GATHERED | OTHERS)[name]
    indices = [*range(len(dataset) - 1, -len(dataset), -3), 0]
    expected = default_collate([dataset[i] for i in indices])
    if name in GATHERED:
        forbid_calls(monkeypatch, TensorDataset.__getitem__)
    assert_same(fetch(BatchDataset(dataset), indices), expected)
    with pytest.raises(IndexError, match="index 1000 "):
        BatchDataset(dataset)[[0, 1000]]


def test_override_is_used_without_a_wrapper_too():
    assert fetch(OTHERS["ArrayDataset override"], [1, 2])[1].tolist() == [-1, -2]


def test_subset_that_points_outside_its_dataset():
    with pytest.raises(IndexError, match="index 99 "):
        BatchDataset(Subset(table(0), [0, 99]))[:]


def test_array_replaced_by_a_shorter_one_is_not_overread():
    dataset = table(0)
    dataset.tensors = dataset.tensors[0], torch.arange(3)
    with pytest.raises(IndexError, match="index 19 "):
        BatchDataset(dataset)[[19]]


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((), {}, "one or more arrays"),
        ((np.ones(2),), {"y": np.ones(2)}, "all named or none"),
        ((), {"x": np.ones(2), "y": torch.ones(3)}, "{'x': 2, 'y': 3}"),
        (([1, 2],), {}, "array 0: expected a tensor or an ndarray, got list"),
        ((np.array(1),), {}, "got a scalar"),
    ],
)
def test_bad_arrays_are_refused(arrays, named, message):
    with pytest.raises(CollateError, match=message):
        ArrayDataset(*arrays, **named)


GRID = np.arange(400 * 300, dtype=np.float32).reshape(400, 300)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    return tmp_path / "grid.npy"


@pytest.mark.parametrize("mode", ["r", "r+", pytest.param("c", marks=linux_only)])
@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[50:][7:300:2, 9:], lambda a: np.asarray(a)[::-1].T]
)
def test_memmap_pickles_as_its_location(path, mode, view):
    dataset = ArrayDataset(x=view(np.load(path, mode)))
    for _ in range(2):
        pickled = pickle.dumps(dataset)
        dataset = pickle.loads(pickled)
        assert len(pickled) < 1000
    assert_same(copy.copy(dataset)[:]["x"], torch.from_numpy(view(GRID).copy()))


def test_unpickling_does_not_empty_a_new_file(tmp_path):
    mapped = np.memmap(tmp_path / "new", np.float32, "w+", shape=GRID.shape)
    mapped[:] = GRID
    assert_same(pickle.loads(pickle.dumps(ArrayDataset(mapped)))[:], [torch.from_numpy(GRID)])


@linux_only
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("change", ["write", "delete", "replace", "copy"])
def test_memmap_that_its_file_no_longer_shows_pickles_its_contents(path, change, is_split):
    mapped = np.load(path, "c" if change == "write" else "r")
    if is_split:  # the kernel then has two mappings for it
        mapped.base.madvise(mmap.MADV_RANDOM, 0, mmap.PAGESIZE)
    assert len(pickle.dumps(ArrayDataset(mapped))) < 1000
    if change == "write":
        mapped[7] = -1
    elif change == "copy":
        mapped = mapped.copy()
        mapped[7] = -1
    else:
        path.unlink()
    if change == "replace":
        np.save(path, -GRID)
    dataset = pickle.loads(pickle.dumps(ArrayDataset(mapped)))
    assert_same(dataset[:], [torch.from_numpy(np.array(mapped))])


@replaces_mapped_files
@pytest.mark.parametrize("has_proc", [pytest.param(True, marks=linux_only), False])
@pytest.mark.parametrize("change", ["rename", "relink"])
def test_memmap_does_not_follow_its_name_to_another_file(path, change, has_proc, monkeypatch):
    if not has_proc:
        monkeypatch.setattr("fastcollate._system.PROC", path.parent)
    (link := path.with_name("latest.npy")).symlink_to(path)
    dataset = ArrayDataset(np.memmap(str(link), np.float32, "r", 128, GRID.shape))
    if change == "rename":
        path.rename(path.with_name("old one.npy"))
        np.save(path, -GRID)
    else:
        np.save(path.with_name("new.npy"), -GRID)
        link.unlink()
        link.symlink_to(path.with_name("new.npy"))
    pickled = pickle.dumps(dataset)
    assert_same(pickle.loads(pickled)[:], [torch.from_numpy(GRID)])
    assert (len(pickled) < 1000) == has_proc


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: np.lib.stride_tricks.sliding_window_view(a.reshape(-1)[:9000], 100)[::-3],
        lambda a: np.broadcast_to(a[7], (500, 300)),
    ],
)
def test_overlapping_view_pickles_no_more_than_its_memory(path, mapped, view):
    pickled = pickle.dumps(ArrayDataset(view(np.load(path, "r" if mapped else None))))
    assert len(pickled) < (1000 if mapped else 37_000)
    assert_same(pickle.loads(pickled)[:], [torch.from_numpy(view(GRID).copy())])


@pytest.mark.parametrize(
    "mask", [[True, False], torch.ones(4, 2, dtype=torch.bool), list(torch.ones(4, 1).bool())]
)
def test_mask_of_another_shape_is_refused(mask):
    with pytest.raises(IndexError, match="expected a mask of length 4"):
        ArrayDataset(torch.arange(4))[mask]


CONVERTING = [
    Stack(dtype=torch.float32),
    Stack(dtype=torch.int64),
    Stack(scale=0.5, mean=(1, 2, 3), std=(2, 4, 8), channel_dim=0),
    Stack(permute=(1, 0), mean=(1, 2, 3), channel_dim=1, dtype=torch.bfloat16),
    Pad(-1, dims=1, multiple_of=8, dtype=torch.int32, with_mask=True),
    Concat(with_offsets=True),
]


@pytest.mark.parametrize("rule", CONVERTING, ids=repr)
@pytest.mark.parametrize(("width", "count"), [(1, 9), (5, 3000), (400, 100), (70_001, 25)])
def test_rule_copies_a_selection_in_one_pass(kernel, rule, width, count, monkeypatch):
    rng = np.random.default_rng(0)
    array = rng.integers(0, 256, (11, 3, width), np.uint8)
    indices = rng.integers(0, 11, count).tolist()
    expected = rule([array[i] for i in indices])
    monkeypatch.setattr(Selection, "__iter__", None)
    counted = Counts()
    assert_same(fetch(ArrayDataset(array), indices, Collate({0: rule})), [expected])
    assert counted.reused + counted.allocated <= 1 + isinstance(rule, Pad)  # and its mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8])
def test_selected_numbers_are_checked_as_single_ones_are(dtype):
    dataset, collate = ArrayDataset(np.array([1, 300], "i2")), Collate({0: Stack(dtype=dtype)})
    if dtype is torch.uint8:
        with pytest.raises(CollateError, match="cannot hold 300"):
            fetch(dataset, [0, 1], collate)
    else:
        assert_same(fetch(dataset, [0, 1], collate), [torch.tensor([1, 300], dtype=dtype)])


def test_object_array_of_token_lists():
    tokens = np.array([[1, 2], [3]], object)
    assert fetch(ArrayDataset(ids=tokens), [1, 0], pad)["ids"].tolist() == [[3, 0], [1, 2]]


@modes("inline", "threads", "split-threads")
@pytest.mark.parametrize("as_rule", [False, True])
def test_collate_function_that_writes_to_its_samples_leaves_the_arrays_alone(mode, as_rule):
    def negate(rows):
        return torch.stack([row.neg_() for row in rows])

    dataset = ArrayDataset(torch.ones(6, 3))
    collate = Collate({0: negate}) if as_rule else lambda samples: [negate(x for (x,) in samples)]
    assert_same(list(DataLoader(dataset, 6, collate_fn=collate, **mode)), [[-torch.ones(6, 3)]])
    assert (dataset.arrays[0] == 1).all()


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "i4", "?"])
@pytest.mark.parametrize(
    "rule", [Stack(dtype=torch.float32), Stack(dtype=torch.int64), Stack(scale=2)]
)
def test_numbers_take_a_cast_that_the_engine_lacks(dtype, rule):
    dataset, collate = ArrayDataset(np.arange(4).astype(dtype)), Collate({0: rule})
    assert_same(fetch(dataset, [3, 0], collate), collate([dataset[3], dataset[0]]))


def test_collate_function_may_write_to_a_sample_under_autograd():
    weight = torch.ones(3, requires_grad=True)
    fetch(ArrayDataset(torch.ones(2, 3)), [0, 1], lambda s: s[0][0].mul_(weight)).sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]
