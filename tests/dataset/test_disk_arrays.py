"""`ArrayDataset` and `WindowDataset` over arrays of h5py and zarr, against the same in memory."""

import contextlib
import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import fastcollate
from fastcollate import ArrayDataset, Collate, CollateError, Stack, WindowDataset
from support import assert_same, fetch, linux_only, modes

STEPS = np.random.default_rng(0).random((300, 3), np.float32)
LABELS = np.arange(300, dtype=np.int16)
ORDER = [299, 4, 5, 4, 0, 17, 170, 6]
WINDOWS = {"past": range(-4, 0), "every other": range(0, 6, 2), "some": [3, -1], "now": 0}


class Counting:
    """An array of some other library, which records the rows that are read from it."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.rows = array, array.shape, array.dtype, []

    def __getitem__(self, index):
        self.rows += np.ravel(np.arange(len(self.array))[index]).tolist()
        return self.array[index]

    def __array__(self, dtype=None, copy=None):
        return self[:]


STORES = ["hdf5", "hdf5 compressed", "hdf5 being written", "zarr", "zarr zipped"]


@pytest.fixture
def store(tmp_path):
    """Returns a function that puts arrays in a kind of store, and returns its group of them."""
    with contextlib.ExitStack() as opened:

        def put(kind, **arrays):
            path = tmp_path / kind
            if kind.startswith("hdf5"):
                h5py = pytest.importorskip("h5py")
                file = opened.enter_context(h5py.File(path, "w"))
                for name, array in arrays.items():
                    chunks = {"chunks": (16, *array.shape[1:]), "compression": "gzip"}
                    file.create_dataset(name, data=array, **({} if kind == "hdf5" else chunks))
                if kind == "hdf5 being written":
                    return file
                file.close()
                return opened.enter_context(h5py.File(path, "r"))
            zarr = pytest.importorskip("zarr", "3")
            place = zarr.storage.ZipStore(path, mode="w") if kind == "zarr zipped" else path
            for name, array in arrays.items():
                zarr.create_array(place, name=name, data=array, chunks=(64, *array.shape[1:]))
            if kind == "zarr zipped":
                place.close()
                opened.callback((place := zarr.storage.ZipStore(path, mode="r")).close)
            return zarr.open_group(place, mode="r")

        yield put


def datasets(group):
    windows = {"x": range(-2, 2), "channels": (["y", "y"], [0, 5])}
    return ArrayDataset(x=group["x"], y=group["y"], z=LABELS), WindowDataset(group, windows)


IN_MEMORY = datasets({"x": STEPS, "y": LABELS})


def test_only_a_batchs_rows_are_read_and_each_of_them_once():
    rows, steps = Counting(STEPS), Counting(STEPS)
    arrays, windows = ArrayDataset(rows), WindowDataset(steps, {"x": range(3)})
    assert rows.rows == steps.rows == []
    assert_same(fetch(arrays, ORDER), [torch.tensor(STEPS[ORDER])])
    assert_same(fetch(windows, [50, 1, 0])["x"][0], torch.tensor(STEPS[50:53]))
    assert (rows.rows, steps.rows) == (sorted(set(ORDER)), [0, 1, 2, 3, 50, 51, 52])


@pytest.mark.parametrize("edges", ["drop", "clamp"])
@pytest.mark.parametrize("form", ["one", "episodes", "list", "mixed", "big-endian"])
def test_windows_are_those_of_the_series_in_memory(form, edges):
    lengths = [100, 0, 3, 197]
    series = np.split(STEPS, np.cumsum(lengths)[:-1])
    source, options, plain = {
        "one": (Counting(STEPS), {}, STEPS),
        "episodes": (Counting(STEPS), {"lengths": lengths}, series),
        "list": (list(map(Counting, series)), {}, series),
        "mixed": ([*series[:3], Counting(series[3])], {}, series),
        "big-endian": (Counting(STEPS.astype(">f4")), {}, STEPS),
    }[form]
    dataset = WindowDataset(source, WINDOWS, stride=2, edges=edges, **options)
    expected = WindowDataset(plain, WINDOWS, stride=2, edges=edges)
    assert_same([dataset[::-3], dataset[7]], [expected[::-3], expected[7]])


@pytest.mark.parametrize("collate", [default_collate, Collate(default=Stack(dtype=torch.float64))])
def test_inside_subset_and_concatenation(collate):
    def joined(convert):
        parts = [ArrayDataset(convert(STEPS[:99]), LABELS[:99]), ArrayDataset(STEPS, LABELS)]
        return fastcollate.BatchDataset(Subset(ConcatDataset(parts), range(300)[::-1]))

    assert_same(fetch(joined(Counting), ORDER, collate), fetch(joined(np.array), ORDER, collate))


@pytest.mark.parametrize("kind", STORES)
def test_samples_batches_and_copies(store, kind):
    order = [row for row in ORDER if row < 290]
    for dataset, expected in zip(datasets(store(kind, x=STEPS, y=LABELS)), IN_MEMORY, strict=True):
        pickled = pickle.dumps(dataset)
        assert len(pickled) < STEPS.nbytes + 1500
        for each in (dataset, copy.copy(dataset), pickle.loads(pickled)):
            assert_same(each[order], expected[order])
        assert_same(dataset[-1], expected[-1])


@pytest.mark.parametrize("kind", ["hdf5", "hdf5 compressed"])
@pytest.mark.parametrize(("run", "gap"), [(1, 2), (9, 1), (9, 30)])
def test_many_hdf5_rows_whether_scattered_or_in_runs(store, kind, run, gap):
    numbers = np.arange(4000, dtype=">i4")
    rows = np.flatnonzero(numbers % (run + gap) < run)[::-1].tolist()
    dataset = ArrayDataset(store(kind, x=numbers)["x"])
    assert_same(dataset[rows], [torch.tensor(rows, dtype=torch.int32)])


class Batches(torch.utils.data.Dataset):
    """Gives whole batches of several datasets, so that one set of workers reads them all."""

    def __init__(self, members):
        self.members = members

    def __getitem__(self, job):
        return self.members[job[0]][job[1]]


@pytest.mark.parametrize(
    "context",
    [pytest.param("fork", marks=linux_only), pytest.param("spawn", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("library", ["hdf5", "zarr"])
def test_workers_read_what_the_parent_has_read_from(store, library, context):
    groups = [store(kind, x=STEPS, y=LABELS) for kind in STORES if kind.startswith(library)]
    ours = [dataset for group in groups for dataset in datasets(group)]
    for dataset in ours:
        dataset[:9]
    rows = np.random.default_rng(0).integers(0, 290, (6, 30)).tolist()
    jobs = [(number, each) for each in rows for number in range(len(ours))]
    options = {"num_workers": 2, "multiprocessing_context": context}
    batches = list(fastcollate.DataLoader(Batches(ours), None, sampler=jobs, **options))
    assert_same(batches, [IN_MEMORY[number % 2][each] for number, each in jobs])


@modes("threads", "split", "split-threads")
def test_other_ways_of_loading(store, mode):
    arrays, _ = datasets(store("hdf5 compressed", x=STEPS, y=LABELS))
    assert_same(
        list(fastcollate.DataLoader(arrays, 64, **mode)), list(DataLoader(IN_MEMORY[0], 64))
    )


@linux_only
def test_late_writes_are_in_the_file_before_a_fork(store, tmp_path):
    dataset = ArrayDataset(array := store("hdf5 being written", x=STEPS)["x"])
    array[:] = -STEPS
    assert_same(list(DataLoader(dataset, 300, num_workers=1)), [[-torch.tensor(STEPS)]])
    (tmp_path / "copy").write_bytes((tmp_path / "hdf5 being written").read_bytes())
    with sys.modules["h5py"].File(tmp_path / "copy") as file:
        assert_same(file["x"][:], -STEPS)


def test_hdf5_text_and_ragged_rows(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["text"] = ["a", "bc", ""]
        ragged = file.create_dataset("tokens", (3,), h5py.vlen_dtype(np.int32))
        ragged[0], ragged[1], ragged[2] = [1, 2], [3], [4, 5]
        batch = fetch(ArrayDataset(text=file["text"], tokens=ragged), [1, 0, 2], fastcollate.pad)
    assert (batch["text"], batch["tokens"].tolist()) == (
        [b"bc", b"a", b""],
        [[3, 0], [1, 2], [4, 5]],
    )


def test_closed_hdf5_file_is_named(store):
    file = store("hdf5", x=STEPS)
    dataset = ArrayDataset(array := file["x"])
    file.close()
    for use in (lambda: dataset[:2], lambda: pickle.dumps(dataset), lambda: ArrayDataset(array)):
        with pytest.raises(CollateError, match="closed"):
            use()


@linux_only
def test_hdf5_file_is_followed_when_renamed_and_refused_when_deleted(store, tmp_path):
    dataset = ArrayDataset(store("hdf5", x=STEPS)["x"])
    (tmp_path / "hdf5").rename(tmp_path / "old")
    (tmp_path / "hdf5").touch()
    assert_same(pickle.loads(pickle.dumps(dataset))[:], [torch.tensor(STEPS)])
    (tmp_path / "old").unlink()
    with pytest.raises(CollateError, match="deleted or replaced"):
        pickle.dumps(dataset)


@linux_only
def test_forked_workers_do_not_share_a_file_objects_position(store, tmp_path):
    store("hdf5", x=STEPS)
    with open(tmp_path / "hdf5", "rb") as stream, sys.modules["h5py"].File(stream) as file:
        dataset = ArrayDataset(file["x"])
        assert_same(dataset[:], [torch.tensor(STEPS)])
        with pytest.raises(CollateError, match=r"cannot share an HDF5 file .* 'fileobj'"):
            list(fastcollate.DataLoader(dataset, 300, num_workers=1))
