"""`TableDataset` over pandas and polars."""

import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch

from fastcollate import CollateError, TableDataset, WindowDataset, pad
from support import assert_same, fetch

pytestmark = pytest.mark.slow


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize("index", [[2, 0, 1], ["x", "y", "z"], [5, 5, 5]])
def test_pandas_rows_are_by_position(pd, index):
    columns = {
        0: np.array([1, 2, 3], ">i2"),
        1: pd.array([1.5, None, 3], "Float32"),
        "count": pd.array([4, 5, 6], "Int64"),
        "flag": pd.array([True, False, True], "boolean"),
        "kind": pd.Categorical(["dog", "cat", "dog"], ["dog", "eel", "cat"]),
        "name": ["a", "é", ""],
        "tokens": [[1], [2, 3], [4, 5, 6]],
        "vector": list(np.eye(3, dtype=np.float32)),
    }
    expected = {
        0: torch.tensor([3, 2], dtype=torch.int16),
        1: torch.tensor([3, np.nan]),
        "count": torch.tensor([6, 5]),
        "flag": torch.tensor([True, False]),
        "kind": torch.tensor([0, 2]),
        "name": ["", "é"],
        "tokens": torch.tensor([[4, 5, 6], [2, 3, 0]]),
        "vector": torch.eye(3)[[2, 1]],
    }
    dataset = TableDataset(pd.DataFrame(columns, index))
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert_same(fetch(each, [2, 1], pad), expected)


def test_pandas_matrix_is_the_frames_own(pd):
    frame = pd.DataFrame(np.random.default_rng(0).random((2000, 30), np.float32))
    frame["label"] = np.arange(2000)
    frame, order = frame.sample(frac=1, random_state=0), list(range(1999, 0, -2))
    batch = fetch(TableDataset(frame, {"x": frame.columns[:30], "y": "label"}), order)
    rows = frame.iloc[order]
    assert_same(batch["x"], torch.tensor(rows[list(range(30))].to_numpy()).contiguous())
    assert_same(batch["y"], torch.tensor(rows["label"].to_numpy()))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("Int64", 1), ("boolean", True), ("category", "a"), ("category", 1), (object, 1)],
)
def test_pandas_null_names_its_column_and_position(pd, dtype, value):
    frame = pd.DataFrame({"bad": pd.Series([value, None], [9, 8], dtype)})
    with pytest.raises(CollateError, match="column 'bad', row 1: got a null"):
        TableDataset(frame)


@pytest.mark.parametrize(("dtype", "value"), [("string", "a"), (object, "a"), (object, Path("a"))])
def test_pandas_missing_text_or_path_is_none(pd, dtype, value):
    frame = pd.DataFrame({"x": pd.Series([np.nan, value, None], dtype=dtype)})
    assert list(TableDataset(frame)[:]["x"]) == [None, value, None]


@pytest.mark.parametrize(
    "labels",
    [[7, 0, 7], np.int8([-1, 5, 5]), [0.5, None, 2.0], [True, True, True], [Decimal("0.07")] * 3],
)
def test_categories_that_are_numbers_give_the_numbers_as_parquet_does(pd, labels, tmp_path):
    plain = pd.DataFrame({"label": labels})
    plain.astype("category").to_parquet(tmp_path / "frame.parquet")
    for source in (plain.astype("category"), tmp_path / "frame.parquet"):
        assert_same(TableDataset(source)[:], TableDataset(plain)[:])


def test_shards_of_frames_may_differ_in_index_and_categories(pd, tmp_path):
    pd.DataFrame({"x": [1], "s": pd.Categorical(["a"])}, ["p"]).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"s": ["b"], "x": [2]}).to_parquet(tmp_path / "1.parquet")
    for source in (tmp_path, [tmp_path / "0.parquet", tmp_path / "1.parquet"]):
        assert_same(TableDataset(source)[:], {"x": torch.tensor([1, 2]), "s": ["a", "b"]})


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_as_series_are_matched_by_name(library):
    make = pytest.importorskip(library).DataFrame
    a, b, c = np.arange(12.0).reshape(3, 4)
    frames = [make({"a": a, "b": b, "c": c}), make({"c": c, "a": a, "b": b})]
    windows = {"all": range(4), "one": ("b", range(4)), "two": (["c", "a"], range(4))}
    sample = {"all": np.stack([a, b, c], 1), "one": b, "two": np.stack([c, a], 1)}
    dataset = WindowDataset(frames, windows)
    assert_same([dataset[0], dataset[1]], [sample, sample])
    assert_same(WindowDataset(frames[1], {"two": windows["two"]})[0]["two"], sample["two"])
    frames.append(make({"a": a, "b": b, "d": c}))
    with pytest.raises(CollateError, match=r"series 2: expected the columns \['a', 'b', 'c'\]"):
        WindowDataset(frames, {"all": 0})
    with pytest.raises(CollateError, match="series 2: there is no column 'c'"):
        WindowDataset(frames, {"x": ("c", 0)})


def test_parquet_of_a_frame_gives_what_the_frame_gives(pd, tmp_path):
    frame = pd.DataFrame(
        {"x": [1.0, None, 2], "kind": pd.Categorical(["b", "a", "b"])}, ["p", "q", "r"]
    )
    frame.to_parquet(tmp_path / "frame.parquet")
    batch = TableDataset(tmp_path / "frame.parquet")[:]
    assert_same(batch, {"x": TableDataset(frame)[:]["x"], "kind": ["b", "a", "b"]})


def test_windows_over_a_frame(pd):
    frame = pd.DataFrame({"load": np.arange(5.0), "day": list("abcde")}, index=[4, 3, 2, 1, 0])
    assert WindowDataset(frame, {"x": ("load", range(2))})[3]["x"].tolist() == [3, 4]


def test_polars():
    pl = pytest.importorskip("polars")
    schema = {
        "x": pl.Float32,
        "name": pl.String,
        "kind": pl.Enum(["dog", "eel", "cat"]),
        "tokens": pl.List(pl.Int32),
        "pair": pl.Array(pl.Int8, 2),
    }
    rows = [
        (1.0, "a long name, past twelve bytes", "cat", [1], [1, 2]),
        (None, "b", "dog", [2, 3], [3, 4]),
    ]
    frame = pl.concat([pl.DataFrame([row], schema, orient="row") for row in rows], rechunk=False)
    expected = {
        "x": torch.tensor([np.nan, 1]),
        "name": ["b", rows[0][1]],
        "kind": torch.tensor([0, 2]),
        "tokens": torch.tensor([[2, 3], [1, 0]], dtype=torch.int32),
        "pair": torch.tensor([[3, 4], [1, 2]], dtype=torch.int8),
    }
    assert_same(fetch(TableDataset(frame), [1, 0], pad), expected)


def test_slices_of_a_polars_frame_agree_on_the_codes():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"kind": list("xyzzyx")}, {"kind": pl.Categorical})
    first, second = (TableDataset(part)[:]["kind"].tolist() for part in (frame[:3], frame[3:]))
    assert first == second[::-1] == frame["kind"].to_physical().to_list()[:3]
