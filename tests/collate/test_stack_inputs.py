"""Inputs that people bring. Each gives the same result with and without workers."""

import collections
import copy
import dataclasses
import datetime
import enum
import io
import pathlib
import pickle
import types
import uuid

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from fastcollate import ArrayDataset, Collate, Stack, pad, stack
from strategies import TORCH_DTYPES, Pair, plain
from support import Frozen, Plain, assert_same, everywhere, rows

Z = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)

AS_IN_TORCH = {
    "uint8 then int64": [torch.tensor([1], dtype=torch.uint8), torch.tensor([300])],
    "float32 then float64": [torch.ones(1), torch.tensor([0.1], dtype=torch.float64)],
    "int64 then float32": [torch.tensor([1]), torch.tensor([0.5])],
    "ndarrays of two dtypes": [np.array([1], np.uint8), np.array([300])],
    "ndarray then list": [np.array([1, 2]), [3, 4]],
    "ndarray then tensor": [np.array([1, 2]), torch.tensor([3, 4])],
    "conjugate": [Z, Z.conj()],
    "negative bit": [Z.imag, Z.conj().imag],
    "negative bit on contiguous integers": [torch.arange(3), torch._neg_view(torch.arange(3))],
    "expanded": [torch.arange(3).expand(2, 3)] * 2,
    "0-d": [torch.tensor(1.5), torch.tensor(2.5)],
    "0-d ndarray": [np.array(1), np.array(2)],
    "zero-size": [torch.empty(0, 4)] * 3,
    "every dtype": [[torch.ones(2).to(dtype) for dtype in TORCH_DTYPES]] * 2,
    "frozen parameter": [torch.nn.Parameter(torch.ones(2), requires_grad=False)] * 2,
    "masked array": [np.ma.masked_array([1, 2], [0, 0])] * 2,
    "tuple": [(1, "a"), (2, "b")],
    "tuple then list": [(1, 2), [3, 4]],
    "float": [1.5, 2],
    "int then float": [1, 2.5],
    "bool": [True, False],
    "bool then int": [True, 2],
    "int then NumPy int": [1, np.int32(2)],
    "NumPy scalars": [[kind(1) for kind in (np.bool_, np.float16, np.uint32, np.complex64)]] * 2,
    "strings": ["a", "b"],
    "NumPy strings": [np.str_("a"), np.str_("b")],
    "named tuple": [Pair(1, {"a": b"x"}), Pair(2, {"a": b"y"})],
    "keys in another order": [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
    "dict then OrderedDict": [{"a": 1}, collections.OrderedDict(a=2)],
    "defaultdict": [collections.defaultdict(int, a=1), collections.defaultdict(int)],
    "range": [range(2), range(2, 4)],
    "torch.Size": [torch.Size([1, 2]), torch.Size([3, 4])],
    "empty containers": [({}, [], ())] * 2,
}


@everywhere
@pytest.mark.parametrize("case", AS_IN_TORCH)
def test_gives_what_torch_gives_in_the_main_process(run, reader, case):
    samples = AS_IN_TORCH[case]
    assert_same(run(samples), default_collate(samples))


@everywhere
@pytest.mark.parametrize(
    "array",
    [GRID[::-1], np.flip(GRID, 1), GRID.astype(">f4"), GRID.astype(">i2"), GRID.astype(">c8")],
)
def test_arrays_that_torch_refuses(run, array):
    assert_same(run([array, array]), default_collate([plain(array)] * 2))
    wider = np.ones(array.shape, np.complex128)
    assert_same(run([array, wider]), default_collate([plain(array), wider]))


@everywhere
def test_read_only_memmap_gives_no_warning(run, tmp_path):
    GRID.tofile(tmp_path / "grid")
    mapped = np.memmap(tmp_path / "grid", np.float32, "r", shape=GRID.shape)
    assert_same(run([mapped[0], mapped[2]]), torch.from_numpy(GRID[::2].copy()))
    assert run([mapped[0], np.ones(4)]).dtype == torch.float64


@everywhere
@pytest.mark.parametrize("kind", [np.uint64, np.ulonglong])
def test_uint64_scalars(run, kind):
    batch = run([kind(1), kind(2**64 - 1)])
    assert (batch.dtype, batch.tolist()) == (torch.uint64, [1, 2**64 - 1])


@everywhere
@pytest.mark.parametrize("dtype", ["U", "S", "O"])
def test_string_arrays_give_a_list(run, dtype):
    arrays = [np.array(["a", "bc"], dtype), np.array(["d"], dtype)]
    assert_same(run([(array,) for array in arrays]), [arrays])


@dataclasses.dataclass(kw_only=True)
class Checked:
    x: object
    name: object
    double: object = dataclasses.field(init=False)

    def __post_init__(self):
        assert isinstance(self.x, int)
        self.double = 2 * self.x


@everywhere
@pytest.mark.parametrize("kind", [Plain, Frozen])
def test_dataclass_keeps_its_class(run, kind):
    samples = [kind(1, "a"), kind(2, "b")]
    assert_same(run(samples), kind(torch.tensor([1, 2]), ["a", "b"]))
    assert samples[0] == kind(1, "a")


def test_dataclass_is_not_initialised_again():
    batch = stack([Checked(x=1, name="a"), Checked(x=2, name="b")])
    assert batch.double.tolist() == [2, 4]


def test_read_only_mapping_keeps_its_class():
    samples = [types.MappingProxyType({"a": 1})] * 2
    assert_same(stack(samples), default_collate(samples))


@pytest.mark.parametrize("wrap", [tuple, iter, collections.deque, torch.stack, np.stack])
def test_samples_may_be_any_iterable(wrap):
    assert_same(stack(wrap(rows())), torch.stack(rows()))


def test_inference_tensors(reader):
    with torch.inference_mode():
        samples = rows()
    assert_same(stack(samples), torch.stack(samples))


@everywhere
def test_batch_is_an_ordinary_tensor(run, reader):
    batch, expected = run(rows()), torch.stack(rows())
    assert batch._base is None
    assert batch.untyped_storage().nbytes() == expected.nbytes
    assert_same(copy.deepcopy(batch.detach_()), expected)
    assert_same(pickle.loads(pickle.dumps(batch)), expected)
    file = io.BytesIO()
    torch.save(batch, file)
    assert file.tell() < expected.nbytes + 4096
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)
    assert batch.add_(1).share_memory_().is_shared()
    assert_same(batch, expected + 1)


@everywhere
def test_drop_none(run):
    assert_same(run([None, 1, None, 2], Collate(drop_none=True)), torch.tensor([1, 2]))
    assert run([None, None], Collate(drop_none=True)) is None


def test_collate_pickles_and_shows_its_arguments():
    collate = pickle.loads(pickle.dumps(Collate(pin_memory=False, threads=2)))
    assert repr(collate) == "Collate(pin_memory=False, threads=2)"
    assert pickle.loads(pickle.dumps(stack)) is stack


@pytest.mark.parametrize("other", ["f4", "f8"])
def test_array_flipped_on_an_axis_of_size_one(other):
    samples = [GRID[..., None][..., ::-1], np.ones((3, 4, 1), other)]
    assert_same(stack(samples), default_collate([sample.copy() for sample in samples]))


class Split(enum.Enum):
    TRAIN, TEST = 1, 2


LISTED = [
    [pathlib.Path("a.png"), pathlib.PurePosixPath("b.png")],
    [datetime.datetime(2020, 1, 2), datetime.date(2020, 1, 3)],
    [datetime.time(1), datetime.timedelta(2)],
    [np.datetime64("2020"), np.datetime64("2021")],
    [np.timedelta64(1, "s"), np.timedelta64(2, "s")],
    [np.array(["2020"], "M8[Y]")] * 2,
    [Split.TRAIN, Split.TEST],
    [uuid.UUID(int=1), None],
    [None, "a"],
    [None, None],
]


@pytest.mark.parametrize("collate", [stack, pad])
@pytest.mark.parametrize("values", LISTED, ids=repr)
def test_values_that_no_tensor_holds_come_back_as_a_list(values, collate):
    assert_same(collate([(1, value) for value in values]), [torch.tensor([1, 1]), values])


@pytest.mark.parametrize(
    "collate", [stack, pad, Stack(scale=1), lambda grids: ArrayDataset(np.ma.stack(grids))[:]]
)
def test_masked_values_give_a_warning(collate):
    grid = np.ma.masked_greater(np.array([1, 9.97e36], np.float32), 1e30)
    with pytest.warns(UserWarning, match="masked elements"):
        collate([np.ma.array(grid.filled(0)), grid])


@pytest.mark.parametrize("collate", [stack, pad])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_key_that_the_first_sample_lacks_gives_a_warning(kind, collate):
    samples = [{"x": kind(a=1)}, {"x": kind(a=2, negative=3)}]
    with pytest.warns(UserWarning, match=r"keys \['negative'\] of field \['x'\]"):
        assert_same(collate(samples), default_collate(samples))


class ItemsAreAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MirrorsItems(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class WrapsADict(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    x = property(lambda self: self.inner["x"])

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@everywhere
@pytest.mark.parametrize("kind", [ItemsAreAttributes, MirrorsItems, WrapsADict])
def test_attribute_of_a_mapping_is_the_batch_and_the_samples_stay(run, kind):
    samples = [kind(x=1), kind(x=2)]
    batch = run(samples)
    assert (type(batch), batch.x.tolist(), batch["x"].tolist()) == (kind, [1, 2], [1, 2])
    assert samples[0].x == samples[0]["x"] == 1
