"""Compares a loader with its optimized form."""

import torch

import fastcollate
from support import assert_same


def epochs(loader, count=2):
    """The batches from one seed, and the random state after each."""
    torch.manual_seed(7)
    if loader.generator is not None:
        loader.generator.manual_seed(8)
    return [(batch, torch.get_rng_state()) for _ in range(count) for batch in loader]


def assert_equivalent(loader, compare=assert_same, native=True):
    """`native`: no fast path may be lost. Returns the optimized loader."""
    fast = fastcollate.optimize(loader)
    expected, before = epochs(loader), fastcollate.stats()["fallbacks"]
    actual = epochs(fast)
    assert len(actual) == len(expected) > 0
    for (ours, our_state), (theirs, their_state) in zip(actual, expected, strict=True):
        compare(ours, theirs)
        assert torch.equal(our_state, their_state)
    assert not native or fastcollate.stats()["fallbacks"] == before
    return fast
