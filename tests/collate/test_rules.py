"""How `Collate` takes rules to fields; `Concat`, `Keep` and callables."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from fastcollate import (
    ArrayDataset,
    BatchDataset,
    Collate,
    CollateError,
    Concat,
    Keep,
    Packed,
    Pad,
    Stack,
    pad,
)
from strategies import TORCH_DTYPES, Pair, random_tensor, seeds
from support import Counts, Filled, Frozen, Numbered, assert_same, everywhere, fetch, loader, row

BOXES = [torch.empty(0, 4), torch.ones(2, 4)]


@given(seeds, st.lists(st.integers(0, 20), max_size=2), st.sampled_from(TORCH_DTYPES))
def test_concat_in_any_layout(kernel, rng, rest, dtype):
    lengths = rng.choice([0, 1, 7, 200], rng.integers(1, 6)).tolist()
    samples = [random_tensor(rng, [length, *rest], dtype) for length in lengths]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    assert_same(Concat(with_offsets=True)(samples), Packed(torch.cat(samples), offsets))


def test_concat_of_lists_and_mixed_dtypes():
    assert_same(Concat()([[], [[1.5, 2]], [[3, 4]]]), torch.tensor([[1.5, 2], [3, 4]]))
    assert_same(Concat()([np.array([1], "u1"), torch.tensor([300])]), torch.tensor([1, 300]))
    assert Concat()([torch.ones(1, requires_grad=True)]).requires_grad


@pytest.mark.parametrize(
    ("samples", "message"),
    [([np.ones((1, 4)), np.ones((1, 5))], r"sample 1: got shape \(1, 5\)"), ([1], "a dimension")],
)
def test_concat_of_bad_samples(samples, message):
    with pytest.raises(CollateError, match=message):
        Concat()(samples)


@everywhere
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Keep(), BOXES),
        (Concat(), BOXES[1]),
        (Pad(), torch.stack([0 * BOXES[1], BOXES[1]])),
        (len, 2),
    ],
)
def test_boxes_of_which_one_sample_has_none(run, rule, expected):
    batch = run([(7, {"boxes": boxes}) for boxes in BOXES], Collate({(1, "boxes"): rule}))
    assert_same(batch, [torch.tensor([7, 7]), {"boxes": expected}])


@pytest.mark.parametrize(
    ("kind", "key"),
    [(Pair, "left"), (Pair, 0), (Pair, -2), (Frozen, "x"), (lambda *x: list(x), (0,))],
)
def test_field_by_name_or_position(kind, key):
    batch = Collate({key: Pad()})([kind([1], 5), kind([2, 3], 6)])
    assert_same(batch, kind(torch.tensor([[1, 0], [2, 3]]), torch.tensor([5, 6])))


def test_default_is_for_the_other_fields():
    samples = [{"a": 1, "b": {"c": 2, "d": 3}, "e": {"f": 4}}] * 2
    batch = Collate({("b", "c"): sum}, default=Keep())(samples)
    assert batch == {"a": [1, 1], "b": {"c": 4, "d": [3, 3]}, "e": [{"f": 4}] * 2}
    assert Collate(default=Keep())([(1, {"a": 2})]) == [[1], [{"a": 2}]]
    assert Collate(default=Keep())([1, 2]) == Keep()([1, 2]) == [1, 2]


def test_rule_on_a_container_reaches_its_arrays_and_leaves_its_numbers():
    samples = [{"x": {"image": np.ones((1, 2), "u1"), "label": 3, "name": "a"}}]
    rule = Stack(dtype=torch.float32, permute=(1, 0))
    expected = {"x": {"image": torch.ones(1, 2, 1), "label": torch.tensor([3]), "name": ["a"]}}
    assert_same(Collate({"x": rule})(samples), expected)
    assert_same(Collate(default=rule)(samples), expected)


def test_a_collate_is_a_rule_too():
    batch = Collate({"x": Collate({"y": Pad()}, drop_none=True)})([{"x": None}, {"x": {"y": [1]}}])
    assert_same(batch, {"x": {"y": torch.tensor([[1]])}})


def test_error_in_a_callable_keeps_its_type_and_gains_the_field():
    with pytest.raises(ZeroDivisionError, match=r"rule for field \['x'\]"):
        Collate({"x": lambda values: 1 / 0})([{"x": 1}])


@pytest.mark.parametrize(
    ("key", "sample", "message"),
    [
        (
            "lables",
            {"ids": 1, "labels": 2},
            "rule for 'lables', but the fields are ['ids', 'labels']",
        ),
        (2, (1, 2), "rule for 2, but the fields are [0, 1]"),
        ("x", Pair(1, 2), "the fields are ['left', 'right']"),
        (
            ("a", "b"),
            {"a": torch.ones(1)},
            "field ['a']: there is a rule for 'b', but this is a torch.Tensor",
        ),
    ],
)
def test_rule_for_a_field_that_does_not_exist(key, sample, message):
    with pytest.raises(KeyError) as caught:
        Collate({key: Keep()})([sample])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": {"x": Pad}}, r"expected Pad\(\)"),
        ({"fields": {"x": 0}}, "expected a rule"),
        ({"fields": Pad()}, "default="),
        ({"default": "pad"}, "default: expected a rule"),
        ({"fields": {"x": Keep(), ("x", "y"): Pad()}}, "two rules"),
        ({"fields": {("x", "y"): Pad(), "x": Keep()}}, "two rules"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(CollateError, match=message):
        Collate(**arguments)


def test_two_names_for_one_field():
    with pytest.raises(CollateError, match="two entries"):
        Collate({0: Keep(), -1: Keep()})([(1,)])


def test_pickles_and_its_repr_is_its_source():
    source = (
        "Collate({'a': Pad(value=-100, side='left', dtype=torch.int32), (1, 'b'): Concat(), "
        "2: Stack(mean=(0.5,), memory_format=torch.channels_last)}, default=Keep(), drop_none=True)"
    )
    assert repr(pickle.loads(pickle.dumps(eval(source)))) == source


def fill(index, out):
    out[0].copy_(row(index))
    out[1][...] = index


PLAIN = [Numbered()[i] for i in range(10)]
TABLE = torch.stack([data for data, _ in PLAIN]), torch.arange(10)
IN_PLACE = {
    "batch": BatchDataset(PLAIN),
    "row": Filled(PLAIN[0], fill),
    "array": ArrayDataset(*(column.numpy().copy() for column in TABLE)),  # spawn moves tensors
    "tensor": BatchDataset(TensorDataset(*TABLE)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize(
    "collate",
    [
        pad,
        Collate(default=Keep()),
        Collate({(): Keep()}),
        Collate({0: Pad(multiple_of=5, with_mask=True)}, drop_none=True),
        Collate({0: Stack(scale=2), 1: Stack(dtype=torch.float32)}),
        Collate({0: Concat(with_offsets=True), 1: sum}),
    ],
)
def test_same_result_over_the_in_place_datasets(name, collate, workers):
    dataset = IN_PLACE[name]
    expected = [collate([dataset[i] for i in range(start, start + 5)]) for start in (0, 5)]
    assert_same(
        list(loader(dataset, batch_size=5, num_workers=workers, collate_fn=collate)), expected
    )


def test_row_dataset_with_a_list_of_numbers():
    dataset = Filled({"ids": [0, 0]}, lambda index, out: out.update(ids=[index, 7]))
    assert fetch(dataset, [1, 2], pad)["ids"].tolist() == [[1, 7], [2, 7]]


def test_field_that_needs_no_rule_is_still_copied_once():
    samples = [{"image": row(i), "ids": [1] * i} for i in range(6)]
    expected, counted = pad(samples), Counts()
    assert_same(fetch(BatchDataset(samples), range(6), pad), expected)
    assert counted.reused + counted.allocated == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.cuda
def test_every_output_is_pinned(workers):
    rules = {0: Pad(with_mask=True), 1: Concat(with_offsets=True), 2: Stack(dtype=torch.float16)}
    collate = Collate(rules, pin_memory=True)
    ((padded, packed, stacked),) = loader(
        [[row(0)] * 3] * 4, num_workers=workers, collate_fn=collate
    )
    assert all(map(torch.Tensor.is_pinned, [*padded, *packed, stacked]))


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.int64])
@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_concat_along_any_dimension_with_a_cast(dim, dtype):
    block = torch.arange(30.0**3).view(30, 30, 30)
    samples = [block.narrow(dim, 3, length) for length in (4, 0, 20)]
    expected = torch.cat(samples, dim).to(dtype)
    packed = Concat(with_offsets=True, dim=dim, dtype=dtype)(samples)
    assert_same(packed, Packed(expected, torch.tensor([0, 4, 4, 24])))


def test_concat_names_a_dimension_that_does_not_fit():
    with pytest.raises(CollateError, match="rank 1, which have no dim=1"):
        Concat(dim=1)([torch.ones(2)])
    with pytest.raises(CollateError, match="all but dimension 1 to agree"):
        Concat(dim=1)([torch.ones(2, 3), torch.ones(3, 3)])
