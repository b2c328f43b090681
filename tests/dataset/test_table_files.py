"""`TableDataset` over Parquet, Arrow and CSV files, against pyarrow's own readers."""

import gzip
import pickle

import numpy as np
import pytest
import torch

from fastcollate import CollateError, TableDataset
from support import assert_same

pa = pytest.importorskip("pyarrow")
arrow_dataset = pytest.importorskip("pyarrow.dataset")
csv = pytest.importorskip("pyarrow.csv")
parquet = pytest.importorskip("pyarrow.parquet")

every_format = pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows", "csv"])


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    elif path.suffix == ".csv":
        csv.write_csv(table, path)
    else:
        opener = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
        with opener(str(path), table.schema) as file:
            file.write_table(table)
    return path


def shards(folder, suffix, *tables):
    return [write(table, folder / f"part-{n}.{suffix}") for n, table in enumerate(tables)]


def read(*arguments):
    return TableDataset(*arguments)[:]


REQUIRED = pa.schema([pa.field("x", pa.float64(), nullable=False), ("y", pa.int64())])
ODD_SHARDS = {
    "order": (pa.table({"y": [3], "x": [2.5]}), 2.5),
    "all null": (pa.table({"x": [None], "y": [3]}), np.nan),
    "integer": (pa.table({"x": [2], "y": [3]}), 2),
    "narrower": (pa.table({"x": np.float32([2.5]), "y": np.int8([3])}), 2.5),
    "required": (pa.table({"x": [2.5], "y": [3]}, REQUIRED), 2.5),
    "coded": (pa.table({"x": [2.5], "y": pa.array([3]).dictionary_encode()}), 2.5),
}


@every_format
@pytest.mark.parametrize("difference", ODD_SHARDS)
@pytest.mark.parametrize("step", [1, -1])
def test_shards_are_unified_whichever_comes_first(tmp_path, suffix, difference, step):
    odd, x = ODD_SHARDS[difference]
    paths = shards(tmp_path, suffix, *[pa.table({"x": [0.5], "y": [1]}), odd][::step])
    for source in (paths, tmp_path):
        batch = read(source)
        assert sorted(batch) == ["x", "y"]
        assert_same(batch["x"], torch.tensor([0.5, x][::step], dtype=torch.float64))
        assert_same(batch["y"], torch.tensor([1, 3][::step]))


@every_format
def test_first_file_gives_the_default_columns(tmp_path, suffix):
    shards(tmp_path, suffix, pa.table({"x": [1]}), pa.table({"x": [2], "late": [0.5]}))
    assert_same(read(tmp_path), {"x": torch.tensor([1, 2])})
    assert_same(read(tmp_path, ["late"])["late"], torch.tensor([np.nan, 0.5], dtype=torch.float64))


@every_format
def test_types_that_cannot_be_unified_name_the_column_and_files(tmp_path, suffix):
    shards(tmp_path, suffix, pa.table({"x": [1], "y": [1]}), pa.table({"x": ["a"], "y": [2]}))
    with pytest.raises(CollateError, match=r"'x', which is int64 in .*part-0.* string in .*part-1"):
        TableDataset(tmp_path)
    assert read(tmp_path, ["y"])["y"].tolist() == [1, 2]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_extension_type_in_several_files(tmp_path, suffix):
    class Unhashable(pa.ExtensionType):
        __hash__ = None

        def __init__(self):
            super().__init__(pa.int64(), "tests.unhashable")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls()

    column = pa.ExtensionArray.from_storage(Unhashable(), pa.array([7]))
    pa.register_extension_type(column.type)
    try:
        shards(tmp_path, suffix, *[pa.table({"x": column})] * 2)
        assert read(tmp_path)["x"].tolist() == [7, 7]
    finally:
        pa.unregister_extension_type("tests.unhashable")


def test_formats_may_be_mixed(tmp_path):
    suffixes = ["parquet", "csv", "arrow", "parquet"]
    paths = [write(pa.table({"x": [n]}), tmp_path / f"{n}.{s}") for n, s in enumerate(suffixes)]
    assert read(paths[::-1])["x"].tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("form", ["parquet", "arrow", "csv"])
def test_hive_partitions_give_the_columns_that_pyarrow_gives(tmp_path, form):
    table = pa.table({"x": [0.5, 1.5, 2.5], "label": [3, 7, 7], "site": ["a b/c", "é", None]})
    root = tmp_path / "run=1" / "data"  # a folder above the table is no partition
    options = {"format": form, "partitioning": ["label", "site"], "partitioning_flavor": "hive"}
    arrow_dataset.write_dataset(table, root, **options)
    (root / "_SUCCESS").touch()
    expected = arrow_dataset.dataset(root, format=form, partitioning="hive").to_table()
    files = sorted(root.rglob("part-*"))
    for source in (root, files, root / "**" / "part-*", sorted(root.glob("label=*"))):
        assert_same(read(source), read(expected))
    assert_same(read(files[1:]), read(expected[1:]))
    assert_same(read(files, ["label"]), read(expected, ["label"]))
    assert list(read(root / "label=7")) == ["x", "site"]
    assert list(read(files[0])) == ["x"]


def test_files_own_column_comes_before_its_partition(tmp_path):
    write(pa.table({"label": [5]}), tmp_path / "label=old" / "0.parquet")
    assert_same(read(tmp_path), {"label": torch.tensor([5])})


@every_format
def test_ways_to_name_files(tmp_path, suffix, monkeypatch):
    paths = shards(tmp_path / "data", suffix, *(pa.table({"x": [n]}) for n in range(3)))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    unordered = reversed(paths), set(paths), (tmp_path / "data").glob("part-*")
    for source in ("~/data", "data/", "~/*/part-?.*", "**", [paths[0], "*/*-[12].*"], *unordered):
        assert read(source)["x"].tolist() == [0, 1, 2]
    odd = write(pa.table({"x": [9]}), tmp_path / f"[a].{suffix}")
    assert read(odd)["x"].tolist() == [9]


def test_folder_of_arrow_files_stays_mapped(tmp_path):
    shards(tmp_path, "arrow", *[pa.table({"x": np.arange(50_000)})] * 2)
    pickled = pickle.dumps(TableDataset(tmp_path))
    assert len(pickled) < 3000
    assert pickle.loads(pickled)[[50_003]]["x"].tolist() == [3]


def test_missing_files_are_named(tmp_path):
    for source in (tmp_path, tmp_path / "*.parquet", tmp_path / "absent.parquet"):
        with pytest.raises(FileNotFoundError, match="found no file at"):
            TableDataset(source)
    with pytest.raises(CollateError, match="expected some paths, got none"):
        TableDataset(tmp_path.glob("*.parquet"))


TEXT = '\ufeffpath,label,score\r\n"a,\n.jpg",1,0.5\r\nNA,2,\r\n,3,2\r\n'


@pytest.mark.parametrize("name", ["t.csv", "T.CSV", "t.csv.gz", "t.tsv"])
def test_text_files(tmp_path, name):
    text = TEXT.replace(",", "\t").replace("a\t", "a,") if name.endswith("tsv") else TEXT
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(text.encode()))
    scores = torch.tensor([0.5, np.nan, 2], dtype=torch.float64)
    expected = {"path": ["a,\n.jpg", "NA", ""], "label": torch.tensor([1, 2, 3]), "score": scores}
    assert_same(read(tmp_path / name), expected)


def test_csv_column_is_typed_by_all_its_rows(tmp_path):
    (tmp_path / "t.csv").write_text("x\n" + "1000000\n" * 200_000 + "0.5\n")
    assert TableDataset(tmp_path / "t.csv")[-1] == {"x": 0.5}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", b"a;b\n1;2\n", "its columns are separated by ';'"),
        ("t.csv", b"a,b\ncaf\xe9,2\n", "column 'a' is not UTF-8"),
        ("t.csv", b"a,b\n1\n", "cannot be read as a CSV file.*Expected 2 columns"),
        ("t.csv", b"a,a\n1,2\n", "its first line repeats a name"),
        ("t.txt", b"a,b\n1,2\n", "t.txt is not a whole Parquet or Arrow file, nor named .csv"),
    ],
)
def test_text_that_would_be_misread_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CollateError, match=message):
        TableDataset(tmp_path / name)
