import array

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from fastcollate import Collate, CollateError, Pad, Padded, pad, stack
from strategies import NUMPY_DTYPES, plain, random_ndarray, seeds
from support import Counts, assert_same, everywhere


def with_numpy(arrays, box, value, side):
    def widths(array):
        margins = [size - own for size, own in zip(box, array.shape, strict=True)]
        return [(n, 0) if side == "left" else (0, n) for n in margins]

    padded = [np.pad(plain(array), widths(array), constant_values=value) for array in arrays]
    return torch.from_numpy(np.stack(padded))


@given(seeds, st.integers(1, 4), st.sampled_from(NUMPY_DTYPES), st.sampled_from(["left", "right"]))
def test_any_layout_and_any_ragged_dimensions(kernel, rng, rank, dtype, side):
    largest = [9000, 150, 30, 9][rank - 1]
    dims = sorted(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist())
    shapes = np.tile(rng.integers(1, largest, rank), (rng.integers(1, 6), 1))
    shapes[:, dims] = rng.integers(0, largest, (len(shapes), len(dims))) * (rng.random() < 0.95)
    samples = [random_ndarray(rng, shape, dtype) for shape in shapes.tolist()]
    multiple = int(rng.choice([1, 8]))
    box = shapes.max(0)
    box[dims] += -box[dims] % multiple

    rule = Pad(1, side=side, dims=dims, multiple_of=multiple, with_mask=True)
    ones = [np.ones(shape[dims], bool) for shape in shapes]
    lengths = torch.from_numpy(shapes[:, dims].copy()).squeeze(1)
    expected = with_numpy(samples, box, 1, side), with_numpy(ones, box[dims], 0, side), lengths
    assert_same(Collate(default=rule, threads=3)(samples), Padded(*expected))


@pytest.mark.parametrize("side", ["left", "right"])
def test_batch_larger_than_the_cache_shows_no_earlier_bytes(kernel, side):
    samples = [torch.rand(length, 81) + 1 for length in range(0, 3000, 150)]
    turn = (lambda tensor: tensor.flip(-2)) if side == "left" else torch.clone
    expected = turn(pad_sequence(list(map(turn, samples)), True, -3.5))
    stack([torch.full(expected.shape, 9.0)])
    counted = Counts()
    assert_same(Pad(-3.5, side=side)(samples), expected)
    assert counted.reused == 1


@everywhere
def test_pad_gives_a_matrix_for_each_list(run):
    samples = [
        {
            "input_ids": [1, 2, 3],
            "labels": [4],
            "y": 1,
            "w": 0.5,
            "name": "a",
            "t": torch.tensor(1),
        },
        {"input_ids": [5], "labels": [], "y": 2, "w": 1.5, "name": "b", "t": torch.tensor(2)},
    ]
    expected = stack([s | {"input_ids": 0, "labels": 0} for s in samples])
    expected.update(input_ids=torch.tensor([[1, 2, 3], [5, 0, 0]]), labels=torch.tensor([[4], [0]]))
    assert_same(run(samples, pad), expected)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([[1], [2.5, 3]], [[1, 0], [2.5, 3]]),
        ([[True], [False, True]], [[True, False], [False, True]]),
        ([[True], [2, np.bool_(True)]], [[1, 0], [2, 1]]),
        ([[np.int32(-1)], [np.float32(2), 3]], [[-1, 0], [2.0, 3]]),
        ([[], [[1, 2]]], [[[0, 0]], [[1, 2]]]),
        ([[[1], [2, 3]], [[], [], [4]]], [[[1, 0], [2, 3], [0, 0]], [[0, 0], [0, 0], [4, 0]]]),
        ([[], torch.ones(1, 2)], [[[0.0, 0]], [[1, 1]]]),
        ([torch.tensor([1]), [2.5, 3]], [[1, 0], [2.5, 3]]),
        ([torch.ones(1, 2), torch.ones(2, 1)], [[[1.0, 1], [0, 0]], [[1, 0], [1, 0]]]),
        ([torch.tensor([1], dtype=torch.uint8), np.array([300, 2])], [[1, 0], [300, 2]]),
        ([torch.tensor([1j]).conj(), torch.ones(2)], [[-1j + 0, 0], [1, 1]]),
    ],
)
def test_dtype_and_shape_are_what_torch_would_make(reader, samples, expected):
    torch.testing.assert_close(pad(samples), torch.tensor(expected), rtol=0, atol=0)


def test_all_lists_empty():
    assert_same(pad([[], []]), torch.empty(2, 0, dtype=torch.int64))
    assert_same(Pad(7, length=2)([[], []]), torch.full((2, 2), 7))


def test_records_are_not_taken_for_lists_of_numbers():
    assert_same(pad([(1, 2), (3, 4)]), stack([(1, 2), (3, 4)]))
    assert_same(
        pad([[[1, 2], 7], [[3], 8]]), [torch.tensor([[1, 2], [3, 0]]), torch.tensor([7, 8])]
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_mask_follows_inner_lists_of_differing_length(side):
    samples = [[[1], [2, 3]], [[4, 5, 6]]]
    data, mask, lengths = Pad(-1, dims=(0, 1), side=side, with_mask=True)(samples)
    assert torch.equal(mask, data != -1)
    assert data[mask].tolist() == [1, 2, 3, 4, 5, 6]
    assert data[0, 0].tolist() == ([-1, -1, 1] if side == "left" else [1, -1, -1])
    assert lengths.tolist() == [[2, 2], [1, 3]]


def test_rank_of_the_mask_comes_from_the_arguments():
    equal = [torch.ones(3, 4, 5)] * 2
    assert Pad(with_mask=True)(equal).mask.shape == (2, 3)
    assert Pad(dims=-1, with_mask=True)(equal).mask.shape == (2, 5)
    assert Pad(dims=(2, 1), length=(8, 6), with_mask=True)(equal).mask.shape == (2, 6, 8)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-100, torch.int8),
        (2**63 - 1, torch.int64),
        (2**64 - 1, torch.uint64),
        (2.0, torch.int32),
        (float("-inf"), torch.float16),
        (float("nan"), torch.float64),
        (0.1, torch.bfloat16),
        (1j, torch.complex64),
        (True, torch.bool),
        (np.float32(3), torch.float8_e5m2),
    ],
)
def test_fill_values_and_casts(value, dtype):
    expected = torch.tensor(
        [[1, float(value) if dtype.is_floating_point else value], [0, 1]], dtype=dtype
    )
    for samples in ([[1], [0, 1]], [torch.tensor([1.0]), torch.tensor([0.0, 1])]):
        assert_same(Pad(value, dtype=dtype)(samples), expected)


def test_integers_past_int64_where_the_dtype_holds_them():
    assert Pad(dtype=torch.uint64)([[2**64 - 1], []]).tolist() == [[2**64 - 1], [0]]


def test_gradients_flow():
    short, long = torch.ones(1, requires_grad=True), torch.ones(2, requires_grad=True)
    data, mask, _ = Pad(5, side="left", with_mask=True)([short, long])
    assert (data.tolist(), mask.tolist()) == ([[5, 1], [1, 1]], [[False, True], [True, True]])
    (data * torch.tensor([2, 3])).sum().backward()
    assert (short.grad.tolist(), long.grad.tolist()) == ([3], [2, 3])


def test_ragged_batches_reuse_buffers_in_flat_memory():
    rng, source = np.random.default_rng(0), np.ones((3000, 20), np.float32)
    counted, held = Counts(), []
    for _ in range(1000):
        batch = pad([source[:n] for n in rng.integers(200, 3000, rng.integers(4, 64))])
        held.append(counted.bytes_in_use + counted.bytes_idle)
    del batch
    assert counted.reused > 950
    assert max(held) < 5 * 64 * source.nbytes


@everywhere
@pytest.mark.parametrize(
    ("rule", "samples", "message"),
    [
        (Pad(length=2), [[1], [1, 2, 3]], "sample 1, .*at most length=2 in dimension 0, got 3"),
        (Pad(-1), [np.ones(1, "u1")], "torch.uint8 cannot hold the fill value -1"),
        (Pad(0.5), [[1]], "torch.int64 cannot hold the fill value 0.5"),
        (Pad(dtype=torch.int16), [[1], [2, 40000]], "sample 1, .*torch.int16 cannot hold 40000"),
        (Pad(dtype=torch.int16), [[0.5], [40000]], "sample 1, .*torch.int16 cannot hold 40000"),
        (Pad(dtype=torch.float16), [[70000]], "torch.float16 cannot hold 70000"),
        (Pad(), [[1], [2**63]], "sample 1, .*torch.int64 cannot hold 9223372036854775808"),
        (Pad(), [np.ones(2), np.ones((2, 1))], r"sample 1, .*expected rank 1 .* shape \(2, 1\)"),
        (Pad(), [[1], [[1]]], "sample 1, .*ranks differ"),
        (Pad(), [[[1]], [1]], "sample 1, .*expected lists of rank 2"),
        (Pad(), [[1], [1, "a"]], "sample 1, .*expected a number, got str"),
        (Pad(), [[1], None], "sample 1, .*got None"),
        (Pad(), ["a"], "expected an array or a list of numbers"),
        (Pad(), [1], "cannot pad"),
        (Pad(dims=2), [np.ones((2, 2))], "cannot pad dims"),
        (Pad(dims=(1, -1)), [np.ones((2, 2))], "cannot pad dims"),
        (Pad(dims=0), [np.ones((1, 2)), np.ones((1, 3))], "(?s)sample 1, .*each ragged dimension"),
        (Pad(with_mask=True), [np.ones((1, 2)), np.ones((1, 3))], "each ragged dimension"),
        (Pad(with_mask=True), [[[1], [2, 3]]], "each ragged dimension"),
        (Pad(length=2**60), [[1]], "not enough memory"),
        (Pad(multiple_of=2**62), [[1]], "not enough memory"),
    ],
)
def test_bad_samples(run, rule, samples, message):
    with pytest.raises(CollateError, match=message) as caught:
        run([{"x": sample} for sample in samples], Collate({"x": rule}))
    assert "field ['x']" in str(caught.value)


def test_list_that_contains_itself():
    sample = []
    sample += [sample] * 50
    with pytest.raises(RecursionError, match="contains itself"):
        pad([sample])


@pytest.mark.parametrize(
    "arguments",
    [
        {"value": "0"},
        {"value": 256, "dtype": torch.uint8},
        {"value": 1e6, "dtype": torch.float16},
        {"value": float("nan"), "dtype": torch.int64},
        {"side": "both"},
        {"multiple_of": 0},
        {"length": -1},
        {"length": 10, "multiple_of": 8},
        {"length": (1, 2)},
        {"dims": (0, 0)},
        {"dims": ()},
        {"dtype": np.int32},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(CollateError, match=f"^{next(iter(arguments))}: "):
        Pad(**arguments)


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda n: range(n), torch.int64),
        (lambda n: array.array("h", range(n)), torch.int16),
        (lambda n: list(torch.arange(n, dtype=torch.int32)), torch.int32),
        (lambda n: [np.array(i, "f2") for i in range(n)], torch.float16),
        (lambda n: list(np.arange(n, dtype="u1")), torch.uint8),
        (lambda n: list(np.arange(n, dtype="f8")), torch.float64),
    ],
)
@pytest.mark.parametrize("lengths", [(3, 2), (2, 2)])
def test_other_sequences_of_numbers(convert, dtype, lengths):
    expected = pad_sequence([torch.arange(n).to(dtype) for n in lengths], batch_first=True)
    assert_same(pad([convert(n) for n in lengths]), expected)
    assert_same(pad([{"x": convert(n)} for n in lengths]), {"x": expected})


def test_list_of_tuples_is_a_matrix():
    expected = torch.tensor([[[1, 2], [3, 4]], [[5, 6], [0, 0]]])
    assert_same(pad([{"x": [(1, 2), (3, 4)]}, {"x": [(5, 6)]}])["x"], expected)


def test_empty_lists_take_rank_and_dtype_from_the_arguments():
    assert_same(Pad(0.5, dims=(0, 1), length=(1, 2))([[], []]), torch.full((2, 1, 2), 0.5))


def test_empty_vector_goes_with_any_rank():
    expected = torch.tensor([[[0.0, 0]], [[1, 1]]])
    assert_same(pad([torch.tensor([]), torch.ones(1, 2)]), expected)


def test_lengths_are_in_the_order_of_dims():
    assert Pad(dims=(1, 0), with_mask=True)([torch.ones(2, 3)]).lengths.tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("collate", "samples", "message"),
    [
        (pad, [{"x": ["a"]}, {"x": ["b", "c"]}], "list of str cannot be padded"),
        (pad, [{"x": []}, {"x": [torch.ones(2)]}], "join them into one"),
        (Pad(dtype=torch.uint8), [[1.0], [300.0]], "sample 1.* cannot hold 300"),
        (Pad(dtype=torch.int64), [[float("nan")]], "cannot hold nan"),
        (pad, [Image.new("RGB", (2, 2)), Image.new("L", (2, 2))], r"convert\('RGB'\)"),
    ],
)
def test_advice_fits_what_the_field_holds(collate, samples, message):
    with pytest.raises(CollateError, match=message):
        collate(samples)


@pytest.mark.parametrize("form", ["array", "list", "grad"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("permute", [None, (2, 0, 1)])
@pytest.mark.parametrize("multiple_of", [1, 4])
def test_conversion_applies_to_the_samples_and_not_to_the_padding(
    kernel, form, side, permute, multiple_of
):
    rng = np.random.default_rng(0)
    images = [
        torch.from_numpy(rng.integers(0, 256, (h, w, 3), np.uint8))
        for h, w in [(5, 70), (90, 2), (0, 4)]
    ]
    mean, std = torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 3, 5])
    done = [((image * 0.5 - mean) / std).permute(permute or (0, 1, 2)) for image in images]
    options = {"side": side, "dims": (0, 1, 2), "multiple_of": multiple_of, "with_mask": True}
    rule = Pad(
        -7,
        permute=permute,
        scale=0.5,
        mean=mean,
        std=std,
        channel_dim=0 if permute else -1,
        **options,
    )
    if form == "list":
        images, done = [image.tolist() for image in images[:2]], done[:2]
    elif form == "grad":
        images = [image.float().requires_grad_() for image in images]
    batch = rule(images)
    assert_same(batch._replace(data=batch.data.detach()), Pad(-7, **options)(done))


def test_padding_inside_uneven_lists_is_not_normalised():
    batch = Pad(-1, scale=2, permute=(1, 0))([[[1, 2], [3]], [[4]]])
    assert batch.tolist() == [[[2, 6], [4, -1]], [[8, -1], [-1, -1]]]
