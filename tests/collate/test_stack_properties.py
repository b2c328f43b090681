import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from fastcollate import Collate, stack
from strategies import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    plain,
    random_ndarray,
    random_tensor,
    sample_makers,
    seeds,
    shapes,
)
from support import Counts, assert_same

counts = st.integers(1, 5)


@given(seeds, shapes, st.sampled_from(NUMPY_DTYPES), counts)
def test_ndarrays_in_any_layout(kernel, rng, shape, dtype, count):
    samples = [random_ndarray(rng, shape, dtype) for _ in range(count)]
    assert_same(Collate(threads=3)(samples), default_collate([plain(a) for a in samples]))


@given(seeds, shapes, st.sampled_from(TORCH_DTYPES), counts)
def test_tensors_in_any_layout(kernel, rng, shape, dtype, count):
    samples = [random_tensor(rng, shape, dtype) for _ in range(count)]
    assert_same(Collate(threads=3)(samples), default_collate(samples))


@given(seeds, sample_makers, counts)
def test_any_structure(reader, rng, make, count):
    samples = [make(rng) for _ in range(count)]
    assert_same(stack(samples), default_collate(samples))


@given(
    seeds, st.lists(st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "f8", "c8"]), min_size=1)
)
def test_mixed_dtypes_are_promoted(rng, codes):
    samples = [rng.integers(0, 100, (2, 3)).astype(code) for code in codes]
    assert_same(stack(samples), default_collate(samples))


@pytest.mark.parametrize("shape", [(3, 301, 217), (1001,), (1, 2_000_003)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_batches_larger_than_the_cache(kernel, shape, dtype):
    rng = np.random.default_rng(0)
    kinds = [random_ndarray(rng, shape, dtype) for _ in range(4)]
    kinds += [plain(kinds[0])]
    samples = kinds * (1 + (17 << 20) // (5 * kinds[0].nbytes))
    expected = torch.from_numpy(np.stack([plain(a) for a in kinds] * (len(samples) // 5)))
    assert_same(Collate(threads=3)(samples), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
def test_image_views(kernel, channels, dtype):
    hwc = np.random.default_rng(0).integers(0, 100, (67, 131, channels)).astype(dtype)
    chw = hwc.transpose(2, 0, 1)
    views = [chw, chw[::-1], chw[..., ::-1], hwc[:, ::-1], hwc[..., ::-1], hwc[3:50, 5:99]]
    for view in [*views, chw.copy().transpose(1, 2, 0), np.asfortranarray(hwc)]:
        assert_same(stack([view, view]), torch.from_numpy(np.array([view, view], order="C")))


def test_two_huge_samples_are_split_between_threads():
    samples = [torch.arange(3_000_001), -torch.arange(3_000_001)]
    counted = Counts()
    assert_same(Collate(threads=7)(samples), torch.stack(samples))
    assert counted.allocated == 1
