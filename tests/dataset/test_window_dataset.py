import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, default_collate

import fastcollate
from fastcollate import Collate, CollateError, Stack, WindowDataset
from support import assert_same, fetch, linux_only, modes


def reference(series, windows, stride=1, edges="drop"):
    """Every sample, by loops."""
    every = np.concatenate([np.ravel(offsets) for offsets in windows.values()])
    samples = []
    for steps in series:
        places = range(len(steps))
        if edges == "drop":
            places = range(-every.min(), len(steps) - every.max())
        for place in places[::stride]:
            sample = {}
            for field, offsets in windows.items():
                wanted = place + np.array(offsets)
                sample[field] = steps[wanted.clip(0, len(steps) - 1)]
                if edges == "clamp":
                    sample[f"{field}_mask"] = (wanted >= 0) & (wanted < len(steps))
            samples.append(sample)
    return samples


def numbered(lengths, shape=(), dtype=np.float32):
    steps = np.arange(sum(lengths) * int(np.prod(shape)), dtype=dtype).reshape(-1, *shape)
    return steps, np.split(steps, np.cumsum(lengths)[:-1])


OFFSETS = st.one_of(
    st.integers(-4, 4),
    st.lists(st.integers(-4, 4), min_size=1, max_size=4),
    st.builds(range, st.integers(-4, 0), st.integers(1, 5), st.integers(1, 3)),
)


@given(
    st.lists(st.integers(0, 14), min_size=1, max_size=4).filter(any),
    st.dictionaries(st.sampled_from("abc"), OFFSETS, min_size=1),
    st.integers(1, 3),
    st.sampled_from(["drop", "clamp"]),
    st.sampled_from([(), (3,), (2, 2)]),
    st.sampled_from(["list", "episodes", "tensors", "strided"]),
)
def test_samples_and_batches_are_those_of_loops(lengths, windows, stride, edges, shape, form):
    steps, series = numbered(lengths, shape)
    source, options = {
        "list": (series, {}),
        "episodes": (steps, {"lengths": lengths}),
        "tensors": ([torch.tensor(each) for each in series], {}),
        "strided": ([each.repeat(n + 1, 0)[:: n + 1] for n, each in enumerate(series)], {}),
    }[form]
    dataset = WindowDataset(source, windows, stride=stride, edges=edges, **options)
    expected = reference(series, windows, stride, edges)
    assert len(dataset) == len(expected)
    if expected:
        order = np.random.default_rng(0).permutation(len(expected)).tolist()
        batch = default_collate([expected[index] for index in order])
        assert_same(fetch(dataset, order), batch)
        assert_same(fetch(dataset, order, default_collate), batch)
        assert_same(default_collate([dataset[index] for index in order]), batch)
        if form != "tensors":
            assert_same(dataset[-1], expected[-1])


@modes()
def test_every_way_of_loading(mode):
    _, series = numbered([40, 3, 25], (7,))
    windows = {"x": range(-5, 0), "y": [0, 2]}
    dataset = WindowDataset(series, windows)
    batches = list(fastcollate.DataLoader(dataset, 8, **mode))
    assert_same(batches, list(torch.utils.data.DataLoader(reference(series, windows), 8)))


def test_named_columns_of_episodes():
    columns = {"state": np.arange(18.0).reshape(9, 2), "action": torch.arange(9), "text": None}
    windows = {"state": [-1, 0], "plan": ("action", range(3))}
    batch = WindowDataset(columns, windows, lengths=[4, 5], edges="clamp")[[3, 4]]
    assert batch["state"][:, :, 0].tolist() == [[4, 6], [8, 8]]
    assert batch["state_mask"].tolist() == [[True, True], [False, True]]
    assert batch["plan"].tolist() == [[3, 3, 3], [4, 5, 6]]
    assert batch["plan_mask"].tolist() == [[True, False, False], [True] * 3]


def test_token_file_is_cast_in_the_copy_and_pickles_as_its_location(tmp_path):
    tokens = np.arange(60_000, dtype=np.uint16)
    tokens.tofile(tmp_path / "tokens")
    mapped = np.memmap(tmp_path / "tokens", np.uint16, "r")
    pickled = pickle.dumps(WindowDataset(mapped, {"x": range(8), "y": range(1, 9)}, stride=8))
    assert len(pickled) < 2000
    batch = fetch(pickle.loads(pickled), [7000, 2], Collate(default=Stack(dtype=torch.int64)))
    x = torch.tensor([[56_000], [16]]) + torch.arange(8)
    assert_same(batch, {"x": x, "y": x + 1})
    assert fastcollate.stats()["fallbacks"] == {}


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_list_of_columns_gives_a_channel_for_each(convert):
    _, series = numbered([9, 6], (3,))
    episodes = [{name: convert(each[:, "abc".index(name)]) for name in "cab"} for each in series]
    expected = default_collate(reference([each[:, [2, 0]] for each in series], {"x": [-1, 1]}))
    columns = {name: [episode[name] for episode in episodes] for name in "abc"}
    for source in (episodes, columns):
        assert_same(WindowDataset(source, {"x": (["c", "a"], [-1, 1])})[:], expected)


def test_memmaps_stay_in_their_files_as_channels_and_in_a_copy(tmp_path):
    np.save(tmp_path / "steps.npy", np.arange(50_000))
    mapped = np.load(tmp_path / "steps.npy", "r")
    columns = {"up": mapped, "down": mapped[::-1]}
    dataset = WindowDataset(columns, {"x": (["up", "down"], range(2)), "up": 0})
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 3000
    for each in (pickle.loads(pickled), copy.copy(dataset)):
        assert_same(each[1], {"x": np.array([[1, 49_998], [2, 49_997]]), "up": mapped[1]})


@linux_only
@pytest.mark.parametrize("mode", ["r", "c"])
def test_pickling_memmaps_does_not_list_all_mappings_for_each(tmp_path, mode, monkeypatch):
    if not list(Path("/proc/self/map_files").glob("*")):
        pytest.skip("this kernel has no link for each mapping")
    np.save(tmp_path / "steps.npy", np.arange(5000))
    dataset = WindowDataset([np.load(tmp_path / "steps.npy", mode) for _ in range(9)], {"x": 0})
    listings = []
    monkeypatch.setattr("fastcollate._system.read", lambda path: listings.append(path) or "")
    assert (len(pickle.dumps(dataset)) < 5000, listings) == (True, [])


def test_samples_are_copies():
    steps = np.arange(9)
    dataset = WindowDataset(steps, {"x": range(3), "y": range(1, 4)})
    for sample in (dataset[0], fetch(dataset, [0], list)[0]):
        sample["x"][:] = -1
        assert sample["y"].tolist() == [1, 2, 3]
    assert steps.tolist() == list(range(9))


def test_inside_subset_and_concatenation():
    parts = [WindowDataset(np.arange(n, 2 * n), {"x": range(3)}) for n in (10, 20)]
    dataset, order = Subset(ConcatDataset(parts), range(25, 0, -2)), [12, 0, 3, 9]
    expected = default_collate([dataset[index] for index in order])
    assert_same(fetch(fastcollate.BatchDataset(dataset), order), expected)


def test_index_takes_no_memory_for_a_window():
    steps = np.broadcast_to(np.float32(1), 10**10)
    tracemalloc.start()
    dataset = WindowDataset(steps, {"x": range(4)}, lengths=[10**9] * 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(dataset), dataset[-1]["x"].tolist()) == (10**10 - 30, [1] * 4)
    assert peak < 100_000


def test_tensor_whose_data_has_moved_is_followed():
    steps = torch.arange(50_000)
    dataset = WindowDataset(steps, {"x": range(2)})
    steps.share_memory_().neg_()
    assert dataset[[5]]["x"].tolist() == [[-5, -6]]


STEPS = np.arange(10)


@pytest.mark.parametrize(
    ("source", "windows", "options", "message"),
    [
        (STEPS, {"x": []}, {}, r"windows\['x'\]: the window is empty"),
        (STEPS, {"x": range(3, 1)}, {}, "the window is empty"),
        (STEPS, {"x": [0.5]}, {}, "expected an integer"),
        (STEPS, {}, {}, "expected a dict of offsets"),
        (STEPS, {"x": 0}, {"lengths": [4, 5]}, "add up to 9, but the source has 10"),
        (STEPS, {"x": 0}, {"lengths": [11, -1]}, "none below 0"),
        (STEPS, {"x": 0}, {"stride": 0}, "stride"),
        (STEPS, {"x": 0}, {"edges": "wrap"}, "'drop' or 'clamp'"),
        (STEPS, {"x": 0, "x_mask": 0}, {"edges": "clamp"}, "name of the mask"),
        (STEPS, {"x": ("a", [0])}, {}, "no named columns"),
        ({"a": STEPS}, {"x": ("b", [0])}, {}, r"no column 'b'. The columns are \['a'\]"),
        ({"a": STEPS, "b": STEPS[1:]}, {"a": 0, "b": 0}, {}, "columns of one length"),
        ([STEPS, STEPS * 1.0], {"x": 0}, {}, "series 1 has .* float64"),
        (STEPS, {"x": (["a"], [0])}, {}, "no named columns"),
        ({"a": STEPS}, {"x": ([], [0])}, {}, "at least one column"),
        ({"a": STEPS}, {"x": (["a", "b"], [0])}, {}, "no column 'b'"),
        ({"a": STEPS, "b": STEPS[1:]}, {"x": (["a", "b"], 0)}, {}, "columns of one length"),
        ({"a": STEPS[:, None]}, {"x": (["a"], 0)}, {}, "expected a number in each step"),
        ([{"a": STEPS}, {"b": STEPS}], {"a": 0}, {}, "series 1: there is no column 'a'"),
        ([], {"x": 0}, {}, "at least one series"),
        (STEPS.astype(str), {"x": 0}, {}, "expected plain numbers"),
    ],
)
def test_bad_arguments(source, windows, options, message):
    with pytest.raises(CollateError, match=message):
        WindowDataset(source, windows, **options)


def test_index_out_of_range():
    dataset = WindowDataset(STEPS, {"x": range(4)})
    for index in (7, -8, [0, 7]):
        with pytest.raises(IndexError, match="out of range for a dataset of 7"):
            dataset[index]


def test_value_that_the_dtype_cannot_hold():
    dataset = WindowDataset(np.array([1, 2, 40_000], np.uint16), {"x": range(2)})
    narrow = Collate(default=Stack(dtype=torch.int16))
    assert fetch(dataset, [0], narrow)["x"].tolist() == [[1, 2]]
    with pytest.raises(CollateError, match=r"sample 1, field \['x'\].*int16 cannot hold 40000"):
        fetch(dataset, [0, 1], narrow)
