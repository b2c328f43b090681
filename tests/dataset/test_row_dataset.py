import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from fastcollate import BatchDataset, CollateError, DataLoader, pad, stack
from support import WIDTH, Counts, Filled, assert_same, fetch, modes, row


def sample(i):
    return {
        "x": row(i),
        "more": (np.full(3, i, "f4"), i / 2, np.int16(i)),
        "label": i,
        "odd": i % 2 == 1,
    }


def fill_sample(index, out):
    torch.add(row(0), index, out=out["x"])
    for view, value in zip(out["more"], sample(index)["more"], strict=True):
        assert type(view) is np.ndarray
        view[...] = value
    out["label"] = index
    out["odd"] = index % 2


@pytest.mark.parametrize("options", [{}, {"zero": True}, {"check": True}])
@pytest.mark.parametrize("collate", [stack, default_collate, list])
def test_rows_mirror_the_example(collate, options):
    dataset = Filled(sample(0), fill_sample, **options)
    assert_same(fetch(dataset, [3, -1, 3], collate), collate([sample(i) for i in (3, 9, 3)]))
    assert_same(dataset[-2], sample(8))


def test_readinto_writes_straight_into_the_batch(tmp_path):
    table = np.arange(10 * WIDTH, dtype=np.int32).reshape(10, -1)
    table.tofile(tmp_path / "rows")
    addresses = []
    with open(tmp_path / "rows", "rb", buffering=0) as file:

        def fill(index, out):
            addresses.append(out.ctypes.data)
            file.seek(index * out.nbytes)
            file.readinto(out)

        batch = Filled(table[0], fill)[[5, 2, 7]]
    assert_same(batch, torch.from_numpy(table[[5, 2, 7]]))
    assert addresses == [line.data_ptr() for line in batch]


def test_h5py_reads_straight_into_the_batch(tmp_path):
    table = np.arange(10 * WIDTH, dtype=np.int32).reshape(10, -1)
    with pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w") as file:
        stored = file.create_dataset("rows", data=table)
        batch = Filled(table[0], lambda index, out: stored.read_direct(out, index))[[5, 2, 7]]
    assert_same(batch, torch.from_numpy(table[[5, 2, 7]]))


def test_zeroed_rows_hide_the_earlier_batch():
    assert Filled(row(0), lambda index, out: out.fill_(7))[:].all()
    counted = Counts()
    assert Filled(row(0), lambda index, out: out[:1].fill_(1), zero=True)[:].sum() == 10
    assert counted.reused == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16])
def test_check_names_a_field_that_is_written_only_in_part(dtype):
    def fill(index, out):
        out["a"][...] = 1
        out["b"][: 99 if index == 4 else 100] = 1

    dataset = Filled(
        {"a": 0, "b": torch.zeros(100, dtype=dtype), "c": np.ones(0)}, fill, check=True
    )
    assert dataset[:4]["b"].all()
    with pytest.raises(CollateError, match=r"index 4, field \['b'\]: fill left 1 of 100"):
        dataset[:]


def test_check_accepts_random_bytes():
    generator = torch.Generator().manual_seed(0)
    like = torch.empty(200_000, dtype=torch.uint8)
    dataset = Filled(like, lambda index, out: out.random_(generator=generator), check=True)
    assert dataset[:].shape == (10, 200_000)


def test_assigned_value_must_have_the_fields_shape():
    with pytest.raises(
        CollateError, match=r"(?s)\['x'\]: expected shape \(2,\), got \(\).*index 3"
    ):
        Filled({"x": np.ones(2)}, lambda index, out: out.update(x=1))[[3]]


def test_batch_dataset_lends_its_threads():
    dataset = BatchDataset(Filled(sample(0), fill_sample), threads=3)
    assert_same(dataset[:], stack([sample(i) for i in range(10)]))


def test_error_gains_the_index_and_frees_the_buffer():
    counted = Counts()
    with pytest.raises(ZeroDivisionError, match="index 5 of Filled"):
        Filled(row(0), lambda index, out: 1 / (index - 5))[:]
    assert counted.bytes_in_use == 0


@pytest.mark.parametrize(
    ("like", "options", "message"),
    [
        ({"name": "a"}, {}, r"field \['name'\]: expected a numeric"),
        (np.ones(2, ">f4"), {}, "byte order"),
        (1, {"zero": True, "check": True}, "zero=True"),
    ],
)
def test_bad_arguments(like, options, message):
    with pytest.raises(CollateError, match=message):
        Filled(like, None, **options)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda i, out: torch.neg(torch.ones(3), out=out["x"]), "resized"),
        (lambda i, out: out["x"].set_(torch.ones(2)), "moved"),
        (lambda i, out: {"x": torch.ones(2), "y": i}, "returned a sample"),
        (lambda i, out: out.update(label=i), r"fields to \['x', 'y', 'label'\]"),
        (lambda i, out: out.update(y=None), "expected numbers, got None"),
        (lambda i, out: out.update(y=1.5), "uint8 cannot hold 1.5"),
        (lambda i, out: out.update(y=np.int64(300)), "uint8 cannot hold 300"),
        (lambda i, out: out.update(x=[1j, 1]), "complex"),
    ],
)
def test_fill_that_would_lose_data_is_refused(fill, message):
    with pytest.raises(CollateError, match=message):
        Filled({"x": torch.ones(2), "y": np.uint8(0)}, fill)[[0, 1]]


def fill_row(index, out):
    out[0].copy_(row(index, 20_000))
    out[1][...] = index


ROWS = Filled((row(0, 20_000), 0), fill_row)
AROUND = {
    "bare": ROWS,
    "subset": Subset(ROWS, range(9, -1, -1)),
    "concat": BatchDataset(ConcatDataset([Subset(ROWS, [1, 2, 3]), Subset(ROWS, range(7))])),
}


@modes("inline", "threads", "split", "split-threads")
@pytest.mark.parametrize("name", AROUND)
def test_rows_are_written_in_place_through_any_wrapper(name, mode):
    expected = [default_collate([AROUND[name][i] for i in range(at, at + 5)]) for at in (0, 5)]
    counted = Counts()
    assert_same(list(DataLoader(AROUND[name], 5, **mode)), expected)
    assert counted.reused + counted.allocated == 2


@pytest.mark.parametrize("collate", [stack, list])
@pytest.mark.parametrize("indices", [[0, 11, 1, 21], [11, 0, 21, 12], [21, 0, 11, 1]])
def test_concatenation_with_other_kinds_of_dataset(indices, collate):
    wider = Filled((row(0, 20_000).long(), 0.0), fill_row)
    mixed = ConcatDataset([ROWS, [(row(-i, 20_000), i) for i in range(10)], wider])
    assert_same(fetch(BatchDataset(mixed), indices, collate), fetch(mixed, indices, collate))


def test_empty_list_in_the_example_has_a_row_for_each_sample():
    dataset = Filled({"x": row(0), "none": []}, lambda index, out: out["x"].fill_(index))
    assert_same(fetch(dataset, [1, 2, 3], pad), pad([dataset[i] for i in (1, 2, 3)]))
