"""Arrays in every layout, and samples of every structure."""

import collections
import math

import numpy as np
import torch
from hypothesis import strategies as st

NUMPY_DTYPES = ["?", "u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
TORCH_DTYPES = [torch.from_numpy(np.empty(0, code)).dtype for code in NUMPY_DTYPES] + [
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]
Pair = collections.namedtuple("Pair", ["left", "right"])

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
sizes = st.sampled_from([0, 1, 1, 2, 3, 3, 4, 5, 17, 64, 70, 300, 5000])
shapes = st.lists(sizes, max_size=4).filter(lambda s: math.prod(max(n, 1) for n in s) < 60_000)


def _layout(rng, shape):
    """The shape of a larger array, and the order and slices that cut `shape` out of it."""
    order = rng.permutation(len(shape)) if rng.random() < 0.6 else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, 3], len(shape))
    starts = rng.choice([0, 0, 0, 1], len(shape))
    full = [int(a + n * s) for a, n, s in zip(starts, shape, steps, strict=True)]
    slices = [slice(int(a), None, int(s)) for a, s in zip(starts, steps, strict=True)]
    for axis in range(len(shape)):
        if shape[axis] and rng.random() < 0.1:  # to be broadcast
            full[axis], slices[axis] = 1, slice(None)
    return [full[axis] for axis in order], np.argsort(order).tolist(), (*slices, ...)


def _random_bytes(rng, count, boolean):
    return rng.integers(0, 2 if boolean else 256, count, np.uint8)


def random_ndarray(rng, shape, dtype):
    """Permuted, stepped, flipped, broadcast, byte-swapped and misaligned, each by chance."""
    dtype = np.dtype(dtype).newbyteorder(rng.choice(["=", "=", "S"]))
    full, order, slices = _layout(rng, shape)
    offset = int(rng.choice([0, 0, 1, 3, 16]))
    memory = _random_bytes(rng, math.prod(full) * dtype.itemsize + offset, dtype.kind == "b")
    array = np.ndarray(full, dtype, memory, offset).transpose(order)[slices]
    flips = [slice(None, None, rng.choice([1, 1, -1])) for _ in shape]
    return np.broadcast_to(array[(*flips, ...)], shape)


def random_tensor(rng, shape, dtype):
    full, order, slices = _layout(rng, shape)
    offset = int(rng.choice([1, 2, 16]))
    memory = _random_bytes(rng, (math.prod(full) + offset) * dtype.itemsize, dtype == torch.bool)
    flat = torch.from_numpy(memory).view(dtype)[offset:]
    return flat.view(full).permute(order)[slices].expand(shape)


def plain(array):
    """A copy that torch accepts."""
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _array_maker(shape, code):
    return lambda rng: plain(random_ndarray(rng, shape, code))


def _tensor_maker(shape, dtype):
    return lambda rng: random_tensor(rng, shape, dtype)


def _container_maker(kind, makers):
    if kind in (dict, collections.OrderedDict, collections.UserDict):
        return lambda rng: kind({f"k{i}": make(rng) for i, make in enumerate(makers)})
    if kind is Pair:
        return lambda rng: Pair([make(rng) for make in makers], 1)
    return lambda rng: kind([make(rng) for make in makers])


_small_shapes = st.lists(st.integers(0, 4), max_size=3)
_leaves = st.one_of(
    st.builds(_array_maker, _small_shapes, st.sampled_from(NUMPY_DTYPES)),
    st.builds(_tensor_maker, _small_shapes, st.sampled_from(TORCH_DTYPES)),
    st.sampled_from(
        [
            lambda rng: int(rng.integers(-(2**63), 2**63 - 1)),
            lambda rng: rng.random(),
            lambda rng: bool(rng.integers(2)),
            lambda rng: [True, 7, 2.5][rng.integers(3)],
            lambda rng: np.float32(rng.random()),
            lambda rng: np.int16(rng.integers(100)),
            lambda rng: [np.float64, np.int32, np.float32][rng.integers(3)](rng.integers(9)),
            lambda rng: str(rng.random()),
            lambda rng: rng.bytes(3),
        ]
    ),
)
_kinds = [dict, list, tuple, Pair, collections.OrderedDict, collections.UserDict, collections.deque]
sample_makers = st.recursive(
    _leaves,
    lambda inner: st.builds(_container_maker, st.sampled_from(_kinds), st.lists(inner, max_size=3)),
    max_leaves=8,
)
