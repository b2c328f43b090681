import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, random_split

from fastcollate import ArrayDataset, BatchDataset, CollateError, stack
from fastcollate._collate.prefilled import Prefilled
from strategies import NUMPY_DTYPES, plain, random_ndarray, seeds, shapes
from support import assert_same, linux_only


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
    assert_same(collate(dataset.__getitems__([4, -5, 4])), collate(expected))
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
def test_batch_dataset_gathers_tensor_datasets(name):
    dataset = (GATHERED | OTHERS)[name]
    indices = [*range(len(dataset) - 1, -len(dataset), -3), 0]
    samples = BatchDataset(dataset).__getitems__(indices)
    assert isinstance(samples, Prefilled) == (name in GATHERED)
    assert_same(stack(samples), default_collate([dataset[i] for i in indices]))
    with pytest.raises(IndexError, match="index 1000 "):
        BatchDataset(dataset)[[0, 1000]]


def test_override_is_used_without_a_wrapper_too():
    assert stack(OTHERS["ArrayDataset override"].__getitems__([1, 2]))[1].tolist() == [-1, -2]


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
@pytest.mark.parametrize("change", ["write", "delete", "replace", "copy"])
def test_memmap_that_its_file_no_longer_shows_pickles_its_contents(path, change):
    mapped = np.load(path, "c" if change == "write" else "r")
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
