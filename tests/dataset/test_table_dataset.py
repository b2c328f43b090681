import datetime
import itertools
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import fastcollate
from fastcollate import Collate, CollateError, Concat, Pad, Stack, TableDataset
from fastcollate._tables import locations
from support import assert_same, fetch, linux_only, modes, replaces_mapped_files, run_python

pa = pytest.importorskip("pyarrow")
ROWS = 40
ORDER = np.random.default_rng(0).permutation(ROWS).tolist()
NUMBERS = np.arange(ROWS)
WORDS = ["", "añb", "漢字", "plain"] * (ROWS // 4)
GRID = np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3)
RAGGED = [np.arange(n % 7, dtype=np.int32) + n for n in range(ROWS)]

NOTES = [None if n % 3 == 0 else WORDS[n] for n in range(ROWS)]
CENTS = np.random.default_rng(0).integers(0, 10**9, ROWS)
PRICES = [Decimal(cents) / 100 for cents in CENTS.tolist()]


def fixed(array):
    values = pa.array(array.ravel())
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


# For each: the Arrow array, and the values that its samples have.
COLUMNS = {
    **{t: (pa.array(NUMBERS.astype(t)), NUMBERS.astype(t)) for t in ("i1", "u2", "i8", "f2", "f8")},
    "bool": (pa.array(NUMBERS % 3 == 0), NUMBERS % 3 == 0),
    "nan": (pa.array(NUMBERS * 1.0, mask=NUMBERS % 5 == 0), np.where(NUMBERS % 5, NUMBERS, np.nan)),
    "string": (pa.array(WORDS), WORDS),
    "large_string": (pa.array(WORDS, pa.large_string()), WORDS),
    "string_view": (pa.array(WORDS, pa.string_view()), WORDS),
    "coded_words": (pa.array(WORDS).dictionary_encode(), WORDS),
    "coded_numbers": (pa.array(NUMBERS % 3 * 10).dictionary_encode(), NUMBERS % 3 * 10),
    "fixed": (fixed(GRID), GRID),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), GRID),
    "even": (pa.array(list(GRID[:, 0])), GRID[:, 0]),
    "nested": (pa.array(GRID.tolist(), pa.list_(pa.list_(pa.float32()))), GRID),
    "flags": (pa.array((GRID[:, 0] % 4 == 0).tolist()), GRID[:, 0] % 4 == 0),
    "notes": (pa.array(NOTES), NOTES),
    "coded_notes": (pa.array(NOTES).dictionary_encode(), NOTES),
    "turned": (
        pa.FixedShapeTensorArray.from_numpy_ndarray(GRID.swapaxes(1, 2)),
        GRID.swapaxes(1, 2),
    ),
    "runs": (pa.RunEndEncodedArray.from_arrays([10, 20, 30, 40], [0, 1, 2, 3]), NUMBERS // 10),
    "decimal": (pa.array(PRICES), CENTS / 100),
    "decimals": (pa.array([[price] for price in PRICES]), CENTS[:, None] / 100),
    "whole_decimal": (pa.array([Decimal(2**62 + n) for n in range(ROWS)]), 2**62 + NUMBERS),
    "struct": (pa.array([{"a": n} for n in range(ROWS)]), [{"a": n} for n in range(ROWS)]),
}
TABLE = pa.table({name: array for name, (array, _) in COLUMNS.items()})
SAMPLES = [{name: values[row] for name, (_, values) in COLUMNS.items()} for row in range(ROWS)]


def in_chunks(table, cuts):
    bounds = [0, *sorted(cuts), len(table)]
    return pa.concat_tables(table[low:high] for low, high in itertools.pairwise(bounds))


@given(st.lists(st.integers(0, ROWS), max_size=5), st.integers(0, ROWS - 1))
def test_logical_values_whatever_the_chunks_and_the_slice(cuts, start):
    dataset = TableDataset(in_chunks(TABLE, cuts)[start:])
    order = [row for row in ORDER if row < len(dataset)]
    expected = fastcollate.stack([SAMPLES[start + row] for row in order])
    assert_same(fetch(dataset, order), expected)
    assert_same(fetch(dataset, order, lambda samples: fastcollate.stack(samples)), expected)


def test_sample_has_numpy_values_of_the_columns_dtype():
    assert_same(TableDataset(TABLE)[-3], SAMPLES[-3])


@modes()
def test_every_way_of_loading(mode):
    batches = list(fastcollate.DataLoader(TableDataset(in_chunks(TABLE, [9])), 16, **mode))
    assert_same(batches, list(DataLoader(SAMPLES, 16, collate_fn=fastcollate.stack)))


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.parametrize("cuts", [[], [3, 3, 20]])
def test_ragged_lists_are_padded_and_joined(kind, cuts):
    dataset = TableDataset(in_chunks(pa.table({"t": pa.array(RAGGED, kind(pa.int32()))}), cuts))
    tensors = [torch.tensor(RAGGED[row]) for row in ORDER]
    padded = fetch(dataset, ORDER, Collate({"t": Pad(-1, dtype=torch.int64)}))["t"]
    assert_same(padded, pad_sequence(tensors, True, -1).long())
    assert_same(fetch(dataset, ORDER, Collate({"t": Concat()}))["t"], torch.cat(tensors))
    assert fastcollate.stats()["fallbacks"] == {}
    with pytest.raises(CollateError, match=r"(?s)field \['t'\]: expected shape.*Pad"):
        fetch(dataset, ORDER)


def test_fields_choose_rename_and_form_a_matrix():
    dataset = TableDataset(in_chunks(TABLE, [7]), {"x": ["i1", "f8", "bool", "nan"], "y": "i8"})
    x = np.stack([COLUMNS[name][1] for name in ("i1", "f8", "bool", "nan")], 1)
    expected = {"x": torch.tensor(x[ORDER]), "y": torch.tensor(ORDER)}
    assert_same(fetch(dataset, ORDER), expected)
    assert_same(fetch(dataset, ORDER, default_collate), expected)
    cast = fetch(dataset, ORDER, Collate({"x": Stack(dtype=torch.float32)}))
    assert_same(cast["x"], expected["x"].float())
    assert list(TableDataset(TABLE, ["string", "i1"])[0]) == ["string", "i1"]


def test_two_fields_of_one_column_share_nothing():
    sample = TableDataset(TABLE, {"input": "fixed", "target": "fixed"})[0]
    sample["input"][:] = -1
    assert_same(sample["target"], GRID[0])


RECORDS = [
    {
        "int": n,
        "float": n / 3,
        "flag": n % 2 == 0,
        "text": WORDS[n],
        "list": [n, n + 1],
        "array": GRID[n],
        "scalar": np.float32(n),
        "tensor": torch.tensor([n, n], dtype=torch.int16),
        "nested": {"a": [n / 2]},
    }
    for n in range(ROWS)
]


def test_list_of_dicts_keeps_its_samples_and_batches():
    dataset = TableDataset(RECORDS)
    assert_same([dataset[row] for row in range(ROWS)], RECORDS)
    for collate in (fastcollate.stack, fastcollate.pad, default_collate):
        assert_same(fetch(dataset, ORDER, collate), fetch(RECORDS, ORDER, collate))


def test_inside_subset_and_concatenation():
    ragged = pa.table({"t": RAGGED, "s": WORDS})
    dataset = Subset(ConcatDataset([TableDataset(ragged[:9]), TableDataset(ragged[9:])]), ORDER)
    expected = fastcollate.pad([{"t": RAGGED[row], "s": WORDS[row]} for row in ORDER])
    assert_same(fetch(fastcollate.BatchDataset(dataset), range(ROWS), fastcollate.pad), expected)


def write(table, path):
    if path.suffix == ".parquet":
        pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=16)
        return path
    opener = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
    with opener(str(path), table.schema) as file:
        file.write_table(table, 16 if len(table) < 100 else None)
    return path


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
def test_files(tmp_path, suffix):
    names = ["i8", "nan", "string", "even", "bool"]
    table = TABLE.select(names)
    paths = [
        write(part, tmp_path / f"å {n}.{suffix}") for n, part in enumerate([table[:9], table[9:]])
    ]
    expected = default_collate([{name: SAMPLES[row][name] for name in names} for row in ORDER])
    assert_same(pickle.loads(pickle.dumps(TableDataset(paths)))[ORDER], expected)
    assert_same(TableDataset(str(paths[0]), ["i8"])[:], {"i8": torch.arange(9)})
    with pytest.raises(KeyError, match=r"no column 'x'. The columns are \['i8', 'nan'"):
        TableDataset(paths[0], ["x"])
    (tmp_path / "cut").write_bytes(paths[1].read_bytes()[:-40])
    with pytest.raises(CollateError, match="cut is not a whole Parquet or Arrow file"):
        TableDataset(tmp_path / "cut")


@pytest.mark.parametrize(
    ("by_user", "has_proc"),
    [(False, False), (False, True), pytest.param(True, True, marks=linux_only)],
)
def test_mapped_file_is_not_read_in_and_pickles_as_its_location(
    tmp_path, by_user, has_proc, monkeypatch
):
    if not has_proc:
        monkeypatch.setattr("fastcollate._system.PROC", tmp_path)
    path = write(pa.table({"x": np.arange(500_000)}), tmp_path / "x.arrow")
    before = pa.total_allocated_bytes()
    source = pa.ipc.open_file(pa.memory_map(str(path))).read_all() if by_user else path
    pickled = pickle.dumps(pickle.loads(pickle.dumps(TableDataset(source))))
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[[499_999, 3]]["x"].tolist() == [499_999, 3]
    assert pa.total_allocated_bytes() - before < 100_000
    os.utime(path, (1, 1))
    with pytest.raises(CollateError, match="has changed since"):
        pickle.loads(pickled)


@pytest.fixture(params=[pytest.param(True, marks=linux_only), False], ids=["proc", "no-proc"])
def twins(request, tmp_path, monkeypatch):
    """Two files with other rows, but one size and time, as an archive might leave them."""
    if not request.param:
        monkeypatch.setattr("fastcollate._system.PROC", tmp_path)
    paths = [write(pa.table({"x": np.arange(9) + i}), tmp_path / f"{i}.arrow") for i in (0, 50)]
    for path in paths:
        os.utime(path, (1e9, 1e9))
    return paths


@replaces_mapped_files
@pytest.mark.parametrize("moment", ["before", "while looked up"])
def test_table_whose_file_is_replaced_pickles_its_rows(twins, moment, monkeypatch):
    path, other = twins
    dataset, look_up = TableDataset(path), locations._regular_files
    if moment == "before":
        other.replace(path)
    else:
        monkeypatch.setattr(
            locations, "_regular_files", lambda paths: other.replace(path) and look_up(paths)
        )
    assert pickle.loads(pickle.dumps(dataset))[:2]["x"].tolist() == [0, 1]
    assert not other.exists()


@replaces_mapped_files
@pytest.mark.parametrize("moment", ["before", "while opened"])
def test_pickled_table_does_not_open_another_file(twins, moment, monkeypatch):
    path, other = twins
    pickled, open_file = pickle.dumps(dataset := TableDataset(path)), pa.memory_map
    if moment == "before":
        other.replace(path)
    else:
        monkeypatch.setattr(pa, "memory_map", lambda name: other.replace(path) and open_file(name))
    with pytest.raises(CollateError, match="has changed since"):
        pickle.loads(pickled)
    assert dataset[:2]["x"].tolist() == [0, 1]


def test_tables_pickle_while_another_thread_maps_more(twins):
    held = [TableDataset(twins[0]) for _ in range(20)]
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(lambda: [TableDataset(twins[1]) for _ in range(200)])
        while not opening.done():
            assert pickle.loads(pickle.dumps(held[0]))[:2]["x"].tolist() == [0, 1]
    assert len(opening.result()) == 200


@linux_only
def test_table_pickles_beside_a_mapped_file_whose_name_is_not_utf8(tmp_path):
    mapped = np.memmap(tmp_path / os.fsdecode(b"caf\xe9"), np.uint8, "w+", shape=9)
    assert pickle.loads(pickle.dumps(TableDataset(pa.table({"x": mapped}))))[8] == {"x": 0}


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, None],
        [True, True, None],
        [[1], [], None],
        [[1], [], [2, None]],
        [{"a": "x"}, {"a": None}, None],
        pa.array([[("k", 1)], [], [("k", None)]], pa.map_(pa.string(), pa.int8())),
        pa.RunEndEncodedArray.from_arrays([2, 3], [1, None]),
        pa.StructArray.from_arrays([pa.RunEndEncodedArray.from_arrays([2, 3], [1, None])], ["a"]),
    ],
)
def test_null_names_its_column_and_row(values):
    table = in_chunks(pa.table({"bad": values, "good": [1, 2, 3]}), [1])
    with pytest.raises(CollateError, match="column 'bad', row 2: got a null"):
        TableDataset(table)
    assert TableDataset(table, ["good"])[2] == {"good": 3}


def test_null_among_listed_floats_is_nan():
    batch = fetch(TableDataset(pa.table({"x": [[1.5, None], [2.0]]})), [0, 1], fastcollate.pad)
    assert_same(batch["x"], torch.tensor([[1.5, np.nan], [2, 0]], dtype=torch.float64))


@pytest.mark.parametrize("middle", [-5, 10**6])
@pytest.mark.parametrize("text", [False, True])
def test_offsets_that_do_not_fit_are_refused(middle, text):
    offsets = np.array([0, 1, 3], np.int32)
    buffers = [None, pa.py_buffer(offsets)]
    if text:
        array = pa.Array.from_buffers(pa.string(), 2, [*buffers, pa.py_buffer(b"abc")])
    else:
        array = pa.Array.from_buffers(
            pa.list_(pa.int64()), 2, buffers, children=[pa.array([1, 2, 3])]
        )
    offsets[1] = middle
    for row in (0, 1):
        with pytest.raises(CollateError, match="column 'x' is damaged"):
            fetch(TableDataset(pa.table({"x": array})), [row], fastcollate.pad)


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        (TABLE, ["nothing"], r"no column 'nothing'. The columns are \['i1'"),
        (TABLE, "i1", "expected a list of columns or a dict"),
        (TABLE, [], "at least one column"),
        (TABLE, {"x": ["i1", "string"]}, "a matrix needs a number in each row"),
        (pa.table([[1], [2]], ["a", "a"]), None, "2 columns have the name 'a'"),
        ([{"a": 1}, {"b": 1}], None, "column 'a', row 1"),
        ([{"a": 1}, (1,)], None, "row 1: expected a dict"),
        ([{"a": 1}, {"a": "b"}], None, "column 'a': its values do not make one column"),
        ([{"a": 1 << 70}], None, "int64 cannot hold"),
        (pa.table({"a": [Decimal(2**63)]}), None, "a decimal that int64 cannot hold"),
        (TABLE, ["struct.b"], "no column 'struct.b'.* has no member 'b'"),
        (TABLE, ["i1.b"], "no column 'i1.b'.* has no member 'b'"),
        (np.ones(3), None, "expected an Arrow table"),
    ],
)
def test_bad_arguments(table, fields, message):
    with pytest.raises(CollateError, match=message):
        TableDataset(table, fields)


@pytest.mark.parametrize(
    ("column", "rule"), [([1, 300], Stack), ([[1], [2, 300]], Pad), ([[1], [2, 300]], Concat)]
)
def test_value_that_the_dtype_cannot_hold(column, rule):
    dataset = TableDataset(pa.table({"x": column}))
    with pytest.raises(CollateError, match=r"sample 1, field \['x'\].*uint8 cannot hold 300"):
        fetch(dataset, [0, 1], Collate({"x": rule(dtype=torch.uint8)}))


def test_table_with_no_rows():
    assert list(DataLoader(TableDataset(TABLE[:0]), 4, collate_fn=fastcollate.stack)) == []


@pytest.mark.slow
def test_pyarrow_is_needed_only_for_tables():
    printed = run_python("""
        import sys
        sys.modules["pyarrow"] = None
        import fastcollate
        try:
            fastcollate.TableDataset([{"a": 1}])
        except ImportError as error:
            print(error)
    """)
    assert "pip install 'fastcollate[tables]'" in printed


@pytest.mark.slow
@linux_only
def test_forked_workers_add_little_to_a_long_list():
    printed = run_python("""
        import os, warnings, torch, fastcollate, pyarrow
        from fastcollate._bench.resources import PROC, family, read_table
        def memory():  # without the libraries, of which our share depends on what else runs
            tables = [read_table(PROC / f"{pid}/smaps_rollup") for pid in family(os.getpid())]
            return sum(table["Pss"] - table["Pss_File"] for table in tables)
        warnings.simplefilter("ignore")
        start = memory()
        records = [{"id": n, "x": [n / 2, n / 3], "name": f"row {n}"} for n in range(2_000_000)]
        size = memory() - start
        dataset = fastcollate.TableDataset(records)
        start = memory()
        options = dict(num_workers=4, persistent_workers=True, collate_fn=fastcollate.pad)
        loader = fastcollate.DataLoader(dataset, 1024, shuffle=True, **options)
        assert sum(len(batch["name"]) for batch in loader) == len(records)
        print((memory() - start) / size)
    """)
    assert float(printed) < 0.1


def test_nested_concatenations_whose_columns_differ_in_order():
    tables = [TableDataset(TABLE[:2], names) for names in (["i8", "f8"], ["f8", "i8"])]
    dataset = ConcatDataset([ConcatDataset(tables)] * 2)
    expected = fetch(dataset, range(8), default_collate)
    assert_same(fetch(fastcollate.BatchDataset(dataset), list(range(8))), expected)


def test_matrix_with_unsigned_64_bit_numbers():
    table = pa.table({"id": np.uint64([1 << 63]), "x": [0.5]})
    assert TableDataset(table, {"x": ["id", "x"]})[:]["x"].tolist() == [[2.0**63, 0.5]]


@pytest.mark.parametrize(
    "value", [{"a": GRID[0]}, [GRID[0]], [np.float32(1)], {"a": [torch.ones(1)]}]
)
def test_arrays_inside_a_records_value_are_refused(value):
    with pytest.raises(CollateError, match=r"column 'v', row 0: .* would lose its dtype"):
        TableDataset([{"v": value}])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("has_null", [False, True])
def test_tensor_column_has_the_logical_values_that_arrow_specifies(order, has_null, monkeypatch):
    """Pyarrow's to_numpy_ndarray is no reference: its strides overlap for some permutations."""
    numbers = np.arange(72.0)
    storage = pa.FixedSizeListArray.from_arrays(
        pa.array(numbers, mask=numbers * has_null == 30), 24
    )
    kind = pa.fixed_shape_tensor(pa.float64(), (2, 3, 4), permutation=order)
    whole = np.stack([row.transpose(order) for row in numbers.reshape(3, 2, 3, 4)])
    expected = torch.tensor(np.where(whole * has_null == 30, np.nan, whole))
    if not has_null:
        monkeypatch.setattr("fastcollate._tables.columns.row_picker", None)  # no Python for a row
    dataset = TableDataset(pa.table({"x": pa.ExtensionArray.from_storage(kind, storage)}))
    assert_same(dataset[[2, 1]]["x"], expected[[2, 1]].contiguous())


@pytest.mark.parametrize("value", ["a", b"a", datetime.date(2020, 1, 2), None])
def test_null_among_values_that_are_batched_as_a_list_is_none(value):
    rows = [{"x": each, "in": {"x": each, "f": None}} for each in (None, value)]
    rows[1]["in"]["f"] = 0.5
    batch = TableDataset(pa.Table.from_pylist(rows))[:]
    assert list(batch["x"]) == list(batch["in"]["x"]) == [None, value]
    assert_same(batch["in"]["f"], torch.tensor([np.nan, 0.5], dtype=torch.float64))


@pytest.mark.parametrize("source", ["arrow", "parquet", "records"])
def test_dot_names_a_member_of_a_struct(source, tmp_path):
    rows = [{"v": {"size": None, "box": {"w": n, "h": n / 2}}, "v.size": -n} for n in range(3)]
    rows[0]["v"]["size"] = 1
    table = pa.Table.from_pylist(rows)
    given = {"arrow": table, "parquet": write(table, tmp_path / "t.parquet"), "records": rows}
    batch = TableDataset(given[source], {"x": ["v.box.w", "v.box.h"], "own": "v.size"})[1:]
    assert (batch["x"].tolist(), batch["own"].tolist()) == ([[1, 0.5], [2, 1]], [-1, -2])


@pytest.mark.parametrize("kind", [Path, PurePosixPath])
def test_paths_stay_paths(kind):
    rows = [{"path": kind("a/é.jpg")}, {"path": None}, {"path": kind("caf\udce9")}]
    dataset = pickle.loads(pickle.dumps(TableDataset(rows)))
    assert_same([dataset[row] for row in range(3)], rows)


@pytest.mark.parametrize("empty", [torch.tensor([]), np.array([]), []], ids=type)
@pytest.mark.parametrize(
    "full", [torch.tensor([1, 2**53 + 1]), np.ones((2, 4), np.uint8), [1, 2]], ids=type
)
def test_empty_row_takes_the_type_of_the_others(empty, full):
    dataset = TableDataset([{"x": empty}, {"x": full}, {"x": empty}])
    assert_same([dataset[row]["x"] for row in range(3)], [full[:0], full, full[:0]])


def test_image_stored_as_bytes_and_path_is_transformed(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    image = pytest.importorskip("PIL.Image")
    image.effect_noise((16, 16), 50).convert("RGB").save(path := tmp_path / "a.jpg")
    data = path.read_bytes()
    stored = [(data, None), (data, "elsewhere.jpg"), (None, str(path))]
    dataset = TableDataset(pa.table({"image": [{"bytes": b, "path": p} for b, p in stored]}))
    transform = fastcollate.Transform(transforms.ToTensor())
    with image.open(path) as opened:
        expected = transforms.ToTensor()(opened)
    batch = fetch(dataset, [0, 1, 2], Collate({"image": transform}))
    assert_same(batch["image"], torch.stack([expected] * 3))
    assert_same(transform(dataset[2]["image"]), expected)
